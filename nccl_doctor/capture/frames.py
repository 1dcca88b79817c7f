"""Numbers a snapshot's frames, adding what only the job's own node can read: their source."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..masking import masked
from ..probe.origins import FORKED_AT, RUNTIME, USER, origin
from ..sources import Sources
from . import callers

RawFrame = Sequence[Any]  # file, line, function


class Interpreter(NamedTuple):
    """Where a process's Python keeps what is not the user's."""

    cwd: str
    stdlib: str
    runtime_dirs: Sequence[str]


class FrameTable:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._positions: dict[tuple[str, int, str], int] = {}
        self.frames: list[tuple[Any, ...]] = []

    def add(self, frames: Iterable[RawFrame], interpreter: Interpreter) -> list[int]:
        positions = []
        for file, line, function in frames:
            if "/_nccl_doctor_probe/" in file:
                continue
            if function == FORKED_AT and file.startswith(interpreter.stdlib):
                break
            if not file.startswith("<"):
                file = os.path.normpath(os.path.join(interpreter.cwd, file))
            key = (file, line, function)
            if key not in self._positions:
                self._positions[key] = len(self.frames)
                self.frames.append(self._describe(file, line, function, interpreter))
            positions.append(self._positions[key])
        return positions

    def may_call(self, positions: list[int]) -> bool:
        """Whether the user's code in this stack has a call of torch.distributed in it."""
        frames = (self.frames[position] for position in positions)
        return any(callers.may_call(file, line, name) for file, line, name, whose, *_ in frames if whose == USER)

    def _describe(self, file: str, line: int, function: str, interpreter: Interpreter) -> tuple[Any, ...]:
        """A `rundir.StoredFrame`."""
        whose = origin(file, interpreter.stdlib, interpreter.runtime_dirs)
        sources, text = self._sources, masked(self._sources.text(file, line))
        if whose == RUNTIME:
            return file, line, function, whose, text, None
        loops = sources.loops(file, line)
        loop = masked(sources.text(file, loops[-1])) if loops else ""
        return file, line, function, whose, text, loops, loop, sources.handler(file, line)
