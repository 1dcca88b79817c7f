"""The probe's state in one process."""

from __future__ import annotations

import glob
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from . import layout, node
from .guard import safely
from .journal import Journal
from .paths import Paths, describe_error
from .ring import Record, Ring
from .trail import Trail


class ThreadState(threading.local):
    """What one thread is in the middle of."""

    def __init__(self) -> None:
        ident = threading.get_ident()
        thread = threading._active.get(ident)  # type: ignore[attr-defined]
        # Autograd's and gloo's threads are not Python's own. They work for the main thread.
        self.native = thread is None or isinstance(thread, threading._DummyThread)
        self.id = layout.MAIN_THREAD if self.native or thread is threading.main_thread() else ident
        self.latest: Record | None = None
        self.batch: list[Record] | None = None


class Recorder:
    def __init__(self, local: str) -> None:
        self.local = local
        self.stem = os.path.join(local, f"{os.getpid()}-{time.monotonic_ns()}-{safely(_born) or 0}")
        self.journal = Journal(self.stem)
        self.paths = Paths(self.journal, _runtime_dirs())
        self.lock = threading.RLock()
        self.thread = ThreadState()
        self.ring: Ring | None = None  # Only a process that joins a world has one.
        self.trail: Trail | None = None
        self.when_quiet: Callable[[], None] | None = None  # For the probe's thread to call.
        self.poller: threading.Thread | None = None
        self.groups: dict[str, Any] = {}
        self.works: weakref.WeakKeyDictionary[Any, list[Record]] = weakref.WeakKeyDictionary()
        self.steps = 0
        self.backward: list[Record] | None = None  # The all_reduce calls of the running backward pass.
        self.loaders: dict[int, int] = {}
        self.journal.write(
            "hello",
            pid=os.getpid(),
            parent=os.getppid(),
            main_thread=threading.main_thread().ident,
            cwd=os.getcwd(),
            stdlib=self.paths.stdlib,
            runtime_dirs=self.paths.runtime_dirs,
            environment={name: os.environ[name] for name in node.IDENTITY if name in os.environ},
        )

    def begin(self, record: Record) -> Record:
        """Stamp a call with its circumstances and write it, before torch acts on it."""
        assert self.ring is not None
        thread = self.thread
        record.thread = thread.id
        record.step = self.steps
        error = sys.exc_info()[1]
        with self.lock:
            record.path = self.paths.number(sys._getframe(1), _main_frame if thread.native else None)
            if error is not None:
                record.handling = self.number_error(error)
            self.ring.add(record)
            if record.kind is not None and self.trail is not None:
                safely(self.trail.visit, record.kind, record.path, self.steps, record.signature, thread.id)
        return record

    def milestone(self, name: str) -> None:
        """Note a part of a training step that is no call: see `model.Turn`."""
        if self.trail is not None and not self.thread.id:
            with self.lock:
                self.trail.visit(name, self.paths.number(sys._getframe(1)), self.steps)

    def settle(self, record: Record, state: int, error: BaseException | None = None) -> None:
        """Note that the host is done with a call or with a wait for it."""
        assert self.ring is not None
        with self.lock:
            record.state = state
            record.ended_at = time.monotonic()
            if error is not None:
                record.failure = self.number_error(error)
            self.ring.write(record)
            self.ring.mark(self.thread.id)

    def set_wait(self, records: list[Record], wait: int) -> None:
        assert self.ring is not None
        with self.lock:
            for record in records:
                record.wait = wait
                if wait in (layout.BLOCKED, layout.ASKED) and not record.waited_at:
                    record.waited_at = self.ring.calls + 1
                    record.thread = self.thread.id
                self.ring.write(record)
            if wait in (layout.BLOCKED, layout.POLLED):  # The wait may begin long after the call.
                self.ring.mark(self.thread.id)

    def number_error(self, error: BaseException) -> int:
        chain = describe_error(error)
        return self.journal.number("error", repr(chain), chain, 1000)


def _main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def _runtime_dirs() -> list[str]:
    files = (getattr(sys.modules.get(name), "__file__", None) for name in ("torch", "jax"))
    return [os.path.dirname(file) + os.sep for file in (*files, __file__) if file]


def _born() -> int:
    """With the pid, this tells the process from any that has the pid later."""
    with open("/proc/self/stat", "rb") as file:
        return int(file.read().rpartition(b")")[2].split()[19])


current: Recorder | None = None
# `current`, once it has a ring. The hot path reads only this.
active: Recorder | None = None


def start() -> Recorder:
    global current
    if current is None:
        current = Recorder(node.local_directory())
    return current


def start_unless_worker() -> Recorder | None:
    """A rank's children (loader and compile workers) are left alone unless they join a world themselves."""
    local = glob.escape(node.local_directory())
    if current is None and glob.glob(os.path.join(local, f"{os.getppid()}-*{layout.RING}")):
        return None
    return start()


def forget() -> None:
    """After a fork: the files belong to the parent."""
    global current, active
    current = active = None
