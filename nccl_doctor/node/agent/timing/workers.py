"""Finds the line at which a DataLoader's workers spend their time. The rank's own stack only shows it waiting."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future

from ...probe.origins import FORKED_AT, LIBRARY, USER, origin
from .. import procs
from ..probe_reader import Probed
from ..sampling import Sampler
from ..spy import RawStack
from .idle_gpu import Line
from .places import Places
from .slices import Slice

MIN_SHARE = 0.08  # A rank that waits for its workers for less of its time is not worth the samples.
MAX_ROUNDS, MAX_WORKERS, ENOUGH = 5, 4, 5
RENEW_AFTER = 600.0


class Workers:
    def __init__(self, process: Probed, places: Places, sampler: Sampler) -> None:
        self._process = process
        self._places = places
        self._sampler = sampler
        self._pending: list[Future[list[RawStack]]] = []
        self._lines: Counter[Line] = Counter()
        self._rounds = 0
        self._began = self._share = 0.0

    @property
    def line(self) -> Line | None:
        return max(self._lines, key=self._lines.__getitem__, default=None)

    def update(self, slices: Sequence[Slice]) -> None:
        if not all(future.done() for future in self._pending):
            return
        stacks = [stack for future in self._pending if future.exception() is None for stack in future.result()]
        self._pending = []
        self._lines.update(line for stack in stacks if (line := self._fetching_at(stack)))
        waited = sum(weight for one in slices for (_, place), weight in one.weights.items() if place.is_for_workers)
        share = waited / sum(one.seconds for one in slices) if slices else 0.0
        if share < MIN_SHARE:
            return
        if time.monotonic() - self._began > RENEW_AFTER or share > 2 * self._share:
            self._rounds, self._began, self._share = 0, time.monotonic(), share
            self._lines = Counter(dict.fromkeys([self.line] if self.line else [], 0))
        if self._rounds < MAX_ROUNDS and sum(self._lines.values()) < ENOUGH:
            self._rounds += 1
            tree = procs.Tree()
            # Workers start after the rank's other children, and a process in state D cannot be read.
            children = [pid for pid in tree.descendants(self._process.pid) if tree.stats[pid].state != "D"]
            youngest = sorted(children, key=lambda pid: tree.stats[pid].age)[:MAX_WORKERS]
            self._pending = [self._sampler.try_spy(pid) for pid in youngest]

    def _fetching_at(self, stack: RawStack) -> Line | None:
        hello = self._process.hello
        innermost: dict[str, Line] = {}
        for file, line, function in stack.frames:
            if file.endswith("utils/data/_utils/fetch.py"):
                found = innermost.get(USER) or innermost.get(LIBRARY)
                return found and self._places.shown(found)
            if function == FORKED_AT:
                break
            innermost.setdefault(origin(file, hello["stdlib"], hello["runtime_dirs"]), (file, line, function))
        return None
