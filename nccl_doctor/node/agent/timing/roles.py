"""Describes what a rank does in every step, so that it is compared only with ranks that do the same."""

from __future__ import annotations

import os
import zlib
from collections import Counter

from ..probe_reader import Probed

REGULAR = 0.7  # An event is part of the role if this share of the steps has it.


def describe(process: Probed, steps: int) -> tuple[int, list[int]]:
    """A checksum of the rank's regular events with their lines, and the ranks with which it regularly has p2p ops."""
    visits: Counter[int] = Counter()
    for _, event, *_, count, _ in process.read_transitions():
        visits[event] += count
    events, peers = set(), set()
    for number, (name, signature, path) in enumerate(process.stops, 1):
        call = process.values["signature"].get(signature, {})
        if call.get("name") in ("send", "recv") and visits[number] >= min(steps, 10) * REGULAR:
            peers.add(call["peer"])
        if visits[number] >= REGULAR * steps:
            lines = tuple((os.path.basename(file), line) for file, line, _ in process.values["path"].get(path, ()))
            size = process.groups.get(call.get("group", 0), {}).get("size", 0)
            events.add((name or call.get("name", ""), size, lines))
    return zlib.crc32(ascii(sorted(events)).encode()), sorted(peers - {None})
