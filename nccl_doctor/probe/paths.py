"""Where in the program a call or an exception comes from."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any

from .journal import MAX_NUMBERED, Journal
from .origins import FORKED_AT, RUNTIME, TELLING, origin

MAX_MESSAGE = 400
MAX_CHAIN = 8
LEFT_OUT, KEPT, PLACE = range(3)


def describe_frames(frames: Iterable[tuple[FrameType, int | None]]) -> list[tuple[str, int, str]]:
    return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in frames]


def stack_of(frame: FrameType) -> list[tuple[str, int, str]]:
    return describe_frames(traceback.walk_stack(frame))


def describe_error(error: BaseException) -> list[dict[str, Any]]:
    """The exception and those that led to it, latest first."""
    chain: list[dict[str, Any]] = []
    link: BaseException | None = error
    while link is not None and len(chain) < MAX_CHAIN:
        frames = describe_frames(traceback.walk_tb(link.__traceback__))[::-1]
        chain.append({"type": type(link).__name__, "message": _message(link), "frames": frames})
        link = link.__cause__ or link.__context__
    return chain


def _message(error: BaseException) -> str:
    # str() of an exception that holds a tensor would read its values, and synchronise its device.
    if all(isinstance(arg, (str, int, float, type(None))) for arg in error.args):
        return str(error)[:MAX_MESSAGE]
    return " ".join(arg for arg in error.args if isinstance(arg, str))[:MAX_MESSAGE]


class Paths:
    """Numbers call paths: the frames of a stack that belong neither to Python nor to torch, and the telling ones."""

    def __init__(self, journal: Journal, runtime_dirs: list[str]) -> None:
        self.stdlib = os.path.dirname(os.__file__) + os.sep
        self.runtime_dirs = runtime_dirs
        self._journal = journal
        self._numbers = journal.known("path")
        self._shown: dict[str, int] = {}
        self._code: dict[int, CodeType] = {}  # Held, so that no other code object takes the same id.

    def number(self, top: FrameType | None, outer: Callable[[], FrameType | None] | None = None) -> int:
        """If these frames hold no place in the program, the path goes on with `outer`'s."""
        shown = self._shown
        frames = []
        key = []
        has_place = False
        frame = top
        while frame is not None:
            code = frame.f_code
            keep = shown.get(code.co_filename)
            if keep is None:
                keep = shown[code.co_filename] = self._classify(code.co_filename)
            if keep:
                frames.append(frame)
                key.append((id(code), frame.f_lasti))
                has_place = has_place or keep == PLACE
            frame = None if not keep and code.co_name == FORKED_AT else frame.f_back
            if frame is None and not has_place and outer is not None:
                frame, outer = outer(), None
        if not has_place:
            return 0
        return self._numbers.get(tuple(key)) or self._add(tuple(key), frames)

    def _classify(self, file: str) -> int:
        if origin(file, self.stdlib, self.runtime_dirs) != RUNTIME:
            return PLACE
        return KEPT if any(part in file for part in TELLING) else LEFT_OUT

    def _add(self, key: tuple[tuple[int, int], ...], frames: list[FrameType]) -> int:
        if len(self._numbers) >= MAX_NUMBERED:
            return 0
        self._code.update((id(frame.f_code), frame.f_code) for frame in frames)
        return self._journal.number("path", key, describe_frames((f, f.f_lineno) for f in frames))
