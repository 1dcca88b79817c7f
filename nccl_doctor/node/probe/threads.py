"""Records what a rank's threads wait for outside torch.distributed, and from which line each thread was started."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from . import all_threads, layout
from . import recorder as probe
from .guard import safely, step_aside, wrap

_FUTURE = os.path.join("concurrent", "futures", "_base.py")
_EXECUTOR = os.path.join("concurrent", "futures", "thread.py")
_FILELOCK = f"{os.sep}filelock{os.sep}"
_NEAR_TOP = 4  # How many frames a blocking function can have above it.


def install() -> None:
    wrap(threading.Thread, "start", _start)


def _start(original: Any) -> Any:
    def start(thread: Any) -> Any:
        if probe.active is not None:
            safely(_note_start, probe.active, thread, sys._getframe())
        try:
            return original(thread)
        except BaseException as error:
            step_aside(error)
            raise

    return start


def _note_start(recorder: probe.Recorder, thread: threading.Thread, frame: FrameType) -> None:
    """A thread that runs only torch's code, as async_save's does, has no line of the user's but this one."""
    with recorder.lock:
        recorder.started_at[thread] = recorder.paths.number(frame) or recorder.threads.own.started_at


def names() -> dict[str, str]:
    return {str(_id(thread.ident or 0)): thread.name for thread in _all()}


def waits(frames: dict[int, FrameType]) -> list[dict[str, Any]]:
    """The fields of a `model.OtherWait` for each thread that is in a join, in a future or in a FileLock.

    Only the variables of those functions are read. Reading a frame of the job's own would keep its tensors alive.
    """
    found = []
    for ident, top in frames.items():
        waiting = (safely(_wait_in, frame, frames) for frame in _walk(top, _NEAR_TOP))
        if wait := next(filter(None, waiting), None):
            found.append({"thread": _id(ident), **wait})
    return found


def _wait_in(frame: FrameType, frames: dict[int, FrameType]) -> dict[str, Any] | None:
    file, function = frame.f_code.co_filename, frame.f_code.co_name
    if file == threading.__file__ and function == "join":
        target = _id(frame.f_locals["self"].ident)
        return {"kind": "thread", "target": target, "timed": frame.f_locals["timeout"] is not None}
    if file == threading.__file__ and function == "_shutdown" and frame is frames.get(all_threads.main_ident()):
        others = (thread for thread in _all() if not thread.daemon and thread.ident != all_threads.main_ident())
        return {"kind": "thread", "target": next(others).ident}
    if file.endswith(_FUTURE) and function in ("result", "exception"):
        timed = frame.f_locals["timeout"] is not None
        return {"kind": "future", "target": _runner_of(frame.f_locals["self"], frames), "timed": timed}
    if _FILELOCK in file and "lock_filename" in frame.f_code.co_varnames:
        path = os.path.abspath(frame.f_locals["lock_filename"])
        return {"kind": "lock", "what": path, "timed": frame.f_locals.get("timeout", 0) >= 0}
    return None


def _runner_of(future: object, frames: dict[int, FrameType]) -> int | None:
    """The thread of a ThreadPoolExecutor that is running this future's function."""
    for ident, top in frames.items():
        runs = (f for f in _walk(top, 1000) if f.f_code.co_name == "run" and f.f_code.co_filename.endswith(_EXECUTOR))
        if any(getattr(frame.f_locals["self"], "future", None) is future for frame in runs):
            return ident
    return None


def _walk(frame: FrameType | None, most: int) -> Iterator[FrameType]:
    while frame is not None and most:
        yield frame
        frame, most = frame.f_back, most - 1


def _all() -> list[threading.Thread]:
    """Like `threading.enumerate`, without its lock."""
    return list(threading._active.copy().values())  # type: ignore[attr-defined]


def _id(ident: int) -> int:
    return layout.MAIN_THREAD if ident == all_threads.main_ident() else ident
