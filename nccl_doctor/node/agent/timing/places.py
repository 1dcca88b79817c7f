"""Decides from a sample's source line whether the rank was working or waiting."""

from __future__ import annotations

import re
from typing import NamedTuple

from ...probe import layout
from ...source_lines import Sources
from ..frames import source_path
from ..probe_reader import Probed
from .idle_gpu import Line, stays_idle

_WAITS = re.compile(r"wait_tensor|\.wait\(\)|\bdist\._\w+\(|_rebuild_buckets\(")
# Reading a tensor on the host, and copying one from pageable memory, wait until the stream has caught up.
_SYNCS = re.compile(
    r"\.(item|cpu|tolist|numpy|nonzero|cuda|to|copy_)\(|synchronize\(|\b(float|int|bool)\(|[eE]mpty_?[cC]ache\(|"
    r"tensor\(.*device=|^(if|while|assert) .*(torch\.|\.any\(\)|\.all\(\))"
)
_SLEEPS = re.compile(r"\bsleep\(")
_WAITS_FOR_WORKERS = re.compile(r"/(multiprocessing/\w+|selectors|threading|queue)\.py$")


class Place(NamedTuple):
    activity: int
    line: Line | None = None
    """The innermost line of the user's."""
    stack: tuple[Line, ...] = ()
    """All the user's lines, outermost first, with the paths at which the agent can read them."""
    is_sync: bool = False
    """The host waits for its GPU. The activity is then `layout.CALL`, as it is for any other wait."""
    is_for_workers: bool = False
    """A DataLoader waits for its worker processes."""


class Places:
    """The places of one process."""

    def __init__(self, process: Probed, sources: Sources) -> None:
        self._process = process
        self._sources = sources
        self._known: dict[tuple[int, bool], Place] = {}

    def get(self, number: int, has_gpu: bool) -> Place | None:
        raw = self._process.values["place"].get(number)
        if raw is not None and (number, has_gpu) not in self._known:
            self._known[number, has_gpu] = self._describe(raw[0], raw[1], raw[2], has_gpu)
        return self._known.get((number, has_gpu))

    def finds_gpu_idle(self, place: Place, sync: Place) -> bool:
        """A module's or an optimizer's earlier launches are not in the user's source, so it cannot tell for those."""
        if place.activity in (layout.FORWARD, layout.BACKWARD, layout.OPTIMIZER):
            return False
        return stays_idle(self._sources, sync.stack, place.stack)

    def shown(self, line: Line) -> Line:
        file = self._path(line)
        return self._process.cell_names.get(file, file), line[1], line[2]

    def _path(self, line: Line) -> str:
        return source_path(line[0], line[2], self._process.hello["cwd"], self._process.pickled)

    def _describe(self, activity: int, top: Line | None, own: list[Line], has_gpu: bool) -> Place:
        line = self.shown(own[0]) if own else None
        stack = tuple((self._path(frame), frame[1], frame[2]) for frame in reversed(own))
        if top is None or activity in (layout.GC, layout.CALL, layout.COMPILE):
            return Place(activity, line, stack)
        if activity == layout.LOADER:
            return Place(activity, line, stack, is_for_workers=bool(_WAITS_FOR_WORKERS.search(top[0])))
        text = self._sources.text(self._path(top), top[1])
        reads_device = (_SYNCS.search(text) and not _SLEEPS.search(text)) or top[0].endswith("torch/_tensor_str.py")
        if has_gpu and reads_device:
            return Place(layout.CALL, line, stack, is_sync=True)
        return Place(layout.CALL if _WAITS.search(text) else activity, line, stack)
