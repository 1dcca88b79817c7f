"""Builds a snapshot's table of stack frames, and adds their source lines, which only the job's node can read."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..probe.origins import FORKED_AT, LIBRARY, PICKLED, RUNTIME, USER, origin
from ..redact import masked
from ..source_lines import Sources
from .callers import Callers

RawFrame = Sequence[Any]  # file, line, function

_TIMER_WAITS = "self.finished.wait(self.interval)"


class Interpreter(NamedTuple):
    """The directories of a process's Python, which are needed to tell the user's files from the others."""

    cwd: str
    stdlib: str
    runtime_dirs: Sequence[str]


class FrameTable:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._positions: dict[tuple[str, int, str], int] = {}
        self._callers: dict[str, Callers] = {}
        self.frames: list[tuple[Any, ...]] = []
        self.cell_names: dict[str, str] = {}
        """What to call the temporary file of a notebook's cell."""
        self.pickled: dict[str, str] = {}
        """The file that each pickled function came from."""

    def add(self, frames: Iterable[RawFrame], interpreter: Interpreter) -> list[int]:
        positions = []
        for file, line, function in frames:
            if "/_nccl_doctor_probe/" in file:
                continue
            if function == FORKED_AT and file.startswith(interpreter.stdlib):
                break
            file = source_path(file, function, interpreter.cwd, self.pickled)
            key = (file, line, function)
            if key not in self._positions:
                self._positions[key] = len(self.frames)
                self.frames.append(self._describe(file, line, function, interpreter))
            positions.append(self._positions[key])
        return positions

    def may_call(self, stack: list[int], every_stack: list[list[int]], interpreter: Interpreter) -> bool:
        """Whether the user's code may lead this thread to a call of torch.distributed."""
        cwd, stdlib, runtime_dirs = interpreter
        if cwd not in self._callers:
            self._callers[cwd] = Callers(cwd, lambda file: origin(file, stdlib, runtime_dirs) == USER)
        if any(whose == RUNTIME and text == _TIMER_WAITS for _, _, _, whose, text, *_ in self._at(stack)):
            # A waiting Timer's stack does not show which function it will run.
            files = {file for other in every_stack for file, _, _, whose, *_ in self._at(other) if whose == USER}
            return self._callers[cwd].timer_may_call(files)
        places = ((file, line, name) for file, line, name, whose, *_ in self._at(stack) if whose == USER)
        return self._callers[cwd].may_call(places)

    def _at(self, positions: list[int]) -> list[tuple[Any, ...]]:
        return [self.frames[position] for position in positions]

    def _describe(self, file: str, line: int, function: str, interpreter: Interpreter) -> tuple[Any, ...]:
        """The fields of a `rundir.schema.StoredFrame`."""
        whose = origin(file, interpreter.stdlib, interpreter.runtime_dirs)
        if whose == USER and _is_installed(os.path.dirname(file)):
            whose = LIBRARY
        sources, text = self._sources, masked(self._sources.text(file, line))
        if whose == RUNTIME:
            return file, line, function, whose, text, None
        loops = sources.loops(file, line)
        loop = masked(sources.text(file, loops[-1])) if loops else ""
        branches = [masked(condition) for condition in sources.branches(file, line)]
        around = loops, loop, sources.handler(file, line), branches, sources.polls(file, line)
        return self.cell_names.get(file, file), line, function, whose, text, *around


def source_path(file: str, function: str, cwd: str, pickled: Mapping[str, str]) -> str:
    """Where a frame's source is. `pickled` has the file that each pickled function came from."""
    if file == PICKLED:
        file = pickled.get(function, file)
    return file if file.startswith("<") else os.path.normpath(os.path.join(cwd, file))


@functools.lru_cache(maxsize=1024)
def _is_installed(folder: str) -> bool:
    """Whether the folder is part of a package that pip put somewhere other than site-packages, as with `--target`."""
    parent, name = os.path.split(folder)
    if not name or not os.path.isfile(os.path.join(folder, "__init__.py")):
        return False
    with contextlib.suppress(OSError):
        if any(entry.endswith(".dist-info") and entry.lower().startswith(name.lower()) for entry in os.listdir(parent)):
            return True
    return _is_installed(parent)
