"""Finds what the node agents of a dialer's run directory have written, and the leader has not been sent yet."""

import re
from collections.abc import Callable, Mapping

import msgspec
from msgspec.structs import replace

from ...node.rundir_paths import NodeDir, RunDir
from ...rundir import schema
from ...rundir.schema import Heartbeat
from . import files, messages
from .messages import MAX_FILE, MAX_WARNINGS, Evidence, NodeUpdate

NOT_ASKED_FOR = -1
"""The request number of a snapshot that the leader did not ask for. The leader then trusts only its ended processes."""


class Answers:
    """It lasts for one connection, so that everything is sent again on the next."""

    def __init__(self, run: RunDir, warn: Callable[[str], None]) -> None:
        self._run = run
        self._warn = warn
        self._sent: dict[str, list[files.Stamp]] = {}

    def take(self, numbers: Mapping[int, int]) -> NodeUpdate | None:
        """The news of one node, if any has news. `numbers` maps this directory's request numbers to the leader's."""
        turns = {name: turn for turn, name in enumerate(self._sent)}
        for node in sorted(self._run.node_dirs(), key=lambda node: turns.get(node.path.name, -1)):
            if update := self._news(node, numbers):
                return update
        return None

    def _news(self, node: NodeDir, numbers: Mapping[int, int]) -> NodeUpdate | None:
        name, paths = node.path.name, (node.heartbeat, node.snapshot, node.deaths)
        before, stamps = self._sent.get(name, [None, None, None]), [files.stamp(path) for path in paths]
        if stamps == before or node.origin.exists() or (beat := schema.peek(node.heartbeat, Heartbeat)) is None:
            return None
        # The snapshots are looked at again after the heartbeat, so that they are at least as new as it says.
        stamps[1:] = map(files.stamp, paths[1:])
        self._sent.pop(name, None)
        self._sent[name] = stamps
        evidence = self._evidence(node, numbers, stamps[1] != before[1]) if stamps[1:] != before[1:] else None
        safe_name = re.sub(r"^\W|[^\w.+-]", "_", name)[:100]
        return NodeUpdate(safe_name, replace(beat, answered=numbers.get(beat.answered, 0)), evidence)

    def _evidence(self, node: NodeDir, numbers: Mapping[int, int], with_snapshot: bool) -> Evidence:
        # deaths.json comes first: the agent removes it only after it has written a newer snapshot.
        deaths = files.whole(node.deaths, MAX_FILE)
        snapshot = files.whole(node.snapshot, MAX_FILE - 32) if with_snapshot else b""
        if deaths is None or snapshot is None:
            self._warn(f"a snapshot of this node is larger than {MAX_FILE >> 20} MiB, so the link leaves it out.")
        return Evidence(_renumbered(snapshot or b"", numbers), deaths or b"", files.tail(node.warnings, MAX_WARNINGS))


def _renumbered(snapshot: bytes, numbers: Mapping[int, int]) -> bytes | None:
    fields = messages.parse(snapshot, dict[str, msgspec.Raw])
    if fields is None:
        return None
    ours = messages.parse(bytes(fields.get("request", b"")), int) or 0
    return msgspec.json.encode({**fields, "request": numbers.get(ours, NOT_ASKED_FOR)})
