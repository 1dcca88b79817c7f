"""Reads other threads' frames and exceptions in a way that cannot deadlock Python 3.11 and earlier.

In those versions, `sys._current_frames` and `sys._current_exceptions` allocate memory while they hold the runtime's
lock. A garbage collection that starts at that point may release the GIL. A thread that is starting or ending takes the
GIL and that lock in the opposite order, so the two deadlock (CPython gh-106883).
"""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable
from itertools import chain, compress
from operator import methodcaller
from types import FrameType
from typing import Any

_call = methodcaller("__call__")

acting_main = 0
"""The thread that is recorded as the main one in a Ray actor. See `ray_methods`."""


def main_ident() -> int:
    return acting_main or threading.main_thread().ident or 0


def frames() -> dict[int, FrameType]:
    return _without_collection(sys._current_frames)


def exceptions() -> dict[int, Any]:
    return _without_collection(sys._current_exceptions)  # Python 3.10 and later.


def _without_collection(read: Callable[[], dict[int, Any]]) -> dict[int, Any]:
    """Calls `read` with the garbage collector off.

    All the steps run inside one C call, with no bytecode between them. No other thread can therefore run in between, to
    see that the collector is off or to change the setting itself.
    """
    results: list[Any] = []
    restore = compress([gc.enable], results)  # Yields gc.enable only if gc.isenabled returned True.
    try:
        results.extend(map(_call, chain([gc.isenabled, gc.disable, read], restore)))
    except BaseException:
        if len(results) == 2 and results[0]:
            gc.enable()
        raise
    found: dict[int, Any] = results.pop(2)
    return found
