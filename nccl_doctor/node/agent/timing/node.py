"""Keeps the windows of a node's ranks up to date, and builds the heartbeat's `rundir.timing.NodeTiming`."""

from __future__ import annotations

import math
import time
from collections.abc import Collection
from typing import Any

from ...probe import backends, layout
from ...source_lines import Sources
from ..probe_reader import Probed
from ..sampling import Sampler
from . import roles
from .idle_gpu import Line
from .places import Places
from .slices import SliceReader
from .throttling import Throttling
from .windows import Fields, Span, Window, latest
from .workers import Workers

READ_EVERY = 1.0
# The short window shows a delay soon. The longer ones show a delay that is small, or that comes only now and then.
SPANS = (Span(5.0, 18), Span(15.0, 54), Span(60.0, 216))
SHORT_RUN = Span(1.5, 9, 6)  # A job that ends before it has filled a window is judged if it has at least this much.
GPU_BOUND = 0.1
_NEVER = (math.inf, 0.0)


class _Rank:
    def __init__(self, process: Probed, sources: Sources, sampler: Sampler) -> None:
        self._places = places = Places(process, sources)
        self.process = process
        self.reader = SliceReader(f"{process.stem}{layout.TIMING}", places)
        self.workers = Workers(process, places, sampler)
        self.windows: list[Fields] = []
        self.latest: Window | None = None
        self.has_gpu = self.is_finished = False
        self.role: tuple[int, list[int]] = (0, [])
        self.fastest = _NEVER
        self._counts = [0] * len(SPANS)  # The reader's count of slices when each window was built.
        self._event = self._role_at = self._refreshed = self._calls = 0

    def read(self) -> None:
        calls = self.process.values["signature"]
        if not self.has_gpu and len(calls) != self._calls:
            self._calls = len(calls)
            self.has_gpu = any(backends.rules(call["backend"]).is_nccl and "dtype" in call for call in calls.values())
        self.is_finished = not self.process.alive
        self.reader.read(self.has_gpu)
        if not self.process.is_over:
            self.workers.update(latest(self.reader.slices, Span(1.5, 4, 1)) if self.has_news else ())

    @property
    def has_news(self) -> bool:
        return self.reader.count != self._refreshed

    def refresh(self) -> None:
        """A longer window is built again only once a third of it is new."""
        reader, self._refreshed = self.reader, self.reader.count
        if reader.event != self._event:
            self._event, self.windows, self.latest, self.fastest, self._role_at = reader.event, [], None, _NEVER, 0
        for level, span in enumerate(SPANS):
            slices = latest(reader.slices, span)
            if not slices and not level and self.process.is_over and latest(reader.slices, SHORT_RUN):
                slices = list(reader.slices)
            new = reader.count - self._counts[level]
            if slices and (level == len(self.windows) or new >= (len(slices) / 3 if level else 1)):
                window, self._counts[level] = Window(slices, self._places), reader.count
                self.windows[level : level + 1] = [window.fields(self.workers.line)]
                self.latest = self.latest if level else window
        if self.latest is not None:
            self.fastest = min(self.fastest, (round(self.latest.step, 6), round(self.latest.busy, 6)))
            steps = self.windows[0].last
            if steps > self._role_at * 1.25:
                self.role, self._role_at = roles.describe(self.process, steps), steps


class NodeTiming:
    def __init__(self, sources: Sources, sampler: Sampler) -> None:
        self._sources = sources
        self._sampler = sampler
        self._ranks: dict[str, _Rank] = {}
        self._seen: set[str] = set()
        self._throttling = Throttling()
        self._read_at = 0.0

    @property
    def has_news(self) -> bool:
        return any(rank.has_news and len(rank.reader.slices) >= SPANS[0].slices for rank in self._ranks.values())

    def poll(self, processes: Collection[Probed]) -> None:
        if time.monotonic() - self._read_at >= READ_EVERY:
            self._read(processes)

    def _read(self, processes: Collection[Probed]) -> None:
        self._read_at = time.monotonic()
        for process in processes:
            if process.join and process.name not in self._seen:
                # A rank that has been restarted takes the place of its last process.
                self._ranks = {
                    name: rank for name, rank in self._ranks.items() if rank.process.alive or not process.alive
                }
                self._ranks[process.name] = _Rank(process, self._sources, self._sampler)
                self._seen.add(process.name)
        for rank in self._ranks.values():
            if not rank.is_finished:
                rank.read()

    def record(self, processes: Collection[Probed]) -> dict[str, Any] | None:
        self._read(processes)
        for rank in self._ranks.values():
            rank.refresh()
        timed = [rank for rank in self._ranks.values() if rank.latest is not None]
        waiting = [
            rank.latest
            for rank in timed
            if rank.latest and rank.latest.synced >= GPU_BOUND and not rank.process.is_over
        ]
        if waiting:
            self._throttling.update(waiting[0].step)
        lines: dict[Line, int] = {}
        ranks = [self._fields(rank, lines) for rank in timed]
        return {"ranks": ranks, "lines": list(lines)} if ranks else None

    def _fields(self, rank: _Rank, lines: dict[Line, int]) -> list[Any]:
        join = rank.process.join or {}
        world = f"{join['size']}/{join['address'].rpartition(':')[2]}"
        windows = [window._replace(spots=[_numbered(spot, lines) for spot in window.spots]) for window in rank.windows]
        throttled = self._throttling.of(rank.process.gpus)
        return [join["rank"], world, *rank.role, rank.has_gpu, rank.fastest, throttled, windows]


def _numbered(spot: list[Any], lines: dict[Line, int]) -> list[Any]:
    activity, line, *rest = spot
    return [activity, None if line is None else lines.setdefault(line, len(lines)), *rest]
