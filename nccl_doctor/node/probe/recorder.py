"""The probe's state in one process."""

from __future__ import annotations

import glob
import importlib.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Mapping
from types import FrameType
from typing import Any, TypeVar

from . import all_threads, layout, local_dir
from .guard import is_from_signal_handler, safely
from .journal import Journal
from .layout import ASKED, BLOCKED, ENDED_AT, STATE, STREAM, THREAD, WAIT, WAITED_AT
from .paths import Paths, describe_error
from .ring import Channel, Record, Ring
from .step_clock import StepClock
from .streams import Streams
from .transitions import Event, Transitions

T = TypeVar("T")


class ThreadState:
    """The call or batch that one thread is in the middle of."""

    __slots__ = ("batch", "captured", "id", "is_native", "latest", "method", "started_at")

    def __init__(self, started_at: Mapping[Any, int]) -> None:
        ident = threading.get_ident()
        thread = threading._active.get(ident)  # type: ignore[attr-defined]
        # Python did not start autograd's and gloo's threads. Their calls are attributed to the main thread.
        self.is_native = thread is None or isinstance(thread, threading._DummyThread)
        self.id = layout.MAIN_THREAD if self.is_native or thread is threading.main_thread() else ident
        self.started_at = 0 if self.is_native else started_at.get(thread, 0)  # The path that started the thread.
        # The arguments of the ProcessGroup method that is running, starting with the group.
        self.method: tuple[Any, ...] | None = None
        self.latest: Record | None = None
        self.batch: list[Record] | None = None
        self.captured = 0  # How many calls of the current batch were captured into a CUDA graph.


class _Threads(threading.local):
    def __init__(self, started_at: Mapping[Any, int]) -> None:
        self.own = ThreadState(started_at)


class CallType:
    """What all calls with the same arguments have in common.

    `kind` tells apart different calls made from one line, for `transitions`. It is None for set-up calls.
    """

    __slots__ = ("channel", "events", "kind", "signature")

    def __init__(self, signature: int, channel: Channel | None, kind: Hashable = None) -> None:
        self.signature = signature
        self.channel = channel
        self.kind = kind
        self.events: dict[int, Event | None] = {}  # The event that stands for this call, by path.


class Recorder:
    def __init__(self, local: str) -> None:
        self.local = local
        self.stem = os.path.join(local, f"{os.getpid()}-{time.monotonic_ns()}-{safely(_start_time) or 0}")
        self.journal = Journal(self.stem)
        self.paths = Paths(self.journal, _runtime_dirs())
        self.lock = threading.RLock()
        self.started_at: weakref.WeakKeyDictionary[threading.Thread, int] = weakref.WeakKeyDictionary()
        self.threads = _Threads(self.started_at)
        self.ring: Ring | None = None  # Only a process that joins a world has one.
        self.transitions: Transitions | None = None
        self.clock: StepClock | None = None  # Only a rank of torch has one.
        # The probe's thread calls this while the rank makes no calls.
        self.when_quiet: Callable[[], None] | None = None
        self.poller: threading.Thread | None = None
        self.groups: dict[Hashable, Any] = {}
        self.call_types: dict[Hashable, Any] = {}  # A cache for `calls`, keyed by a call's group and arguments.
        self.works: dict[weakref.ref[Any], list[Record]] = {}
        self.set_ups: list[Record] = []  # Calls that may be creating a communicator.
        self.gaps = 0
        self.streams: Streams | None = None  # Set once the process has an NCCL group.
        self.steps = 0
        self.backward: list[Record] | None = None  # The all_reduce calls of the running backward pass.
        self.engine_frame: FrameType | None = None  # The frame in which a thread waits for autograd's engine.
        self.loaders: dict[int, int] = {}
        self.store_keys: set[str] = set()  # The keys that this rank has set in a store, with `#` for each number.
        self.store_waits: dict[int, str] = {}  # The key that each thread waits for.
        self.journal.write(
            "hello",
            pid=os.getpid(),
            parent=os.getppid(),
            spawner=local_dir.spawner(),
            main_thread=threading.main_thread().ident,
            cwd=os.getcwd(),
            stdlib=self.paths.stdlib,
            runtime_dirs=self.paths.runtime_dirs,
            environment={name: os.environ[name] for name in local_dir.IDENTITY if name in os.environ},
        )

    def guarded(self, function: Callable[..., T], *args: Any) -> T | None:
        """Like `safely`, but a failure is recorded as a gap. Use it where a failure makes the record wrong."""
        try:
            return function(*args)
        except BaseException as error:
            self.absorb(error)
            return None

    def absorb(self, error: BaseException) -> None:
        """Handles an exception as `guarded` does. Code that runs on every call uses this, to save a function call.

        It re-raises the exceptions that belong to the job: KeyboardInterrupt and the like, and those from signal
        handlers.
        """
        safely(self.note_gap, layout.FAULT)
        if not isinstance(error, Exception) or is_from_signal_handler(error):
            raise error

    def note_gap(self, gap: int) -> None:
        assert self.ring is not None
        self.gaps |= gap
        layout.FIELD.pack_into(self.ring.memory, layout.GAPS_AT, self.gaps)

    def begin(
        self, record: Record, call_type: CallType, numel: int, thread: ThreadState, caller: FrameType | None
    ) -> Record:
        """Writes a call's record, with its path, its step and any exception being handled, before torch runs it."""
        ring: Ring = self.ring  # type: ignore[assignment]
        transitions: Transitions = self.transitions  # type: ignore[assignment]
        with self.lock:
            path = self.paths.number(caller, (self.engine_frame or _main_frame()) if thread.is_native else None)
            path = path or thread.started_at
            ring.add(record, call_type.channel, call_type.signature, numel, path, thread.id, self.steps)
            event = call_type.events.get(path) or self._first_from(path, call_type, record)
            if event is not None:
                transitions.visit(event, self.steps, thread.id)
            error = sys.exc_info()[1]
            if error is not None:
                record.fields[layout.HANDLING] = self.number_error(error)
        return record

    def _first_from(self, path: int, call_type: CallType, record: Record) -> Event | None:
        assert self.transitions is not None
        kind, channel = call_type.kind, call_type.channel
        if kind is None or (record.fields[layout.SEQ] == 1 and channel is not None and channel.sets_up):
            self.set_ups = [*(other for other in self.set_ups if other.fields[STATE] == layout.CALLED), record]
        call_type.events[path] = event = (
            None if kind is None else self.transitions.event(kind, path, call_type.signature)
        )
        return event

    def milestone(self, name: str, segment: int | None = None) -> None:
        """Records a part of a training step that is not a call, such as a backward pass. See `model.Transition`.

        `segment` is the one that begins here. See `step_clock`.
        """
        if self.transitions is not None and not self.threads.own.id:
            if segment is not None and self.clock is not None:
                self.clock.enter(segment)
            with self.lock:
                if (event := self.transitions.event(name, self.paths.number(sys._getframe(1)))) is not None:
                    self.transitions.visit(event, self.steps, layout.MAIN_THREAD)

    def settle(self, record: Record, state: int, error: BaseException | None = None) -> None:
        """Records that a call, or a wait for it, has returned or raised."""
        assert self.ring is not None
        with self.lock:
            failure = 0 if error is None else self.number_error(error)
            if record.is_loose:
                self.ring.pin(record)
            fields = record.fields
            fields[ENDED_AT], fields[layout.FAILURE], fields[STATE] = time.monotonic_ns(), failure, state
            self.ring.mark(self.threads.own.id)

    def set_wait(self, records: list[Record], wait: int, stream: int = 0) -> int:
        """Records how these calls are being waited for. Returns the id of the calling thread.

        `stream` is the number of the current stream, if the caller knows it.
        """
        ring: Ring = self.ring  # type: ignore[assignment]
        thread = self.threads.own.id
        for record in records:
            if record.is_loose:
                with self.lock:
                    ring.pin(record)
            fields = record.fields
            if wait >= BLOCKED and not fields[WAITED_AT]:
                fields[WAITED_AT], fields[THREAD] = ring.calls + 1, thread
                if fields[STREAM] and self.streams is not None:
                    with self.lock:
                        self.streams.await_calls([fields], stream or self.streams.current(record.device))
            fields[WAIT] = wait
        if layout.UNSEEN < wait < ASKED:  # The wait may begin long after the call, so it counts as progress of its own.
            ring.mark(thread)
        return thread

    def number_error(self, error: BaseException) -> int:
        chain = describe_error(error)
        return self.journal.number("error", repr(chain), chain, 1000)


def _main_frame() -> FrameType | None:
    return all_threads.frames().get(all_threads.main_ident())


def _runtime_dirs() -> list[str]:
    files = [getattr(sys.modules.get(name), "__file__", None) for name in ("torch", "jax", "ray")]
    if "ray" in sys.modules and "torch" not in sys.modules:  # An actor is recorded before it imports torch.
        files.append(getattr(safely(importlib.util.find_spec, "torch"), "origin", None))
    return [os.path.dirname(file) + os.sep for file in (*files, __file__) if file]


def _start_time() -> int:
    """The process's start time. Together with the pid, it tells this process from a later one with the same pid."""
    with open("/proc/self/stat", "rb") as file:
        return int(file.read().rpartition(b")")[2].split()[19])


current: Recorder | None = None
# The same as `current`, once that has a ring. The code that runs on every call reads only this.
active: Recorder | None = None
_postponed: list[tuple[str, dict[str, object]]] = []


def start() -> Recorder:
    global current
    if current is None:
        current = Recorder(local_dir.local_directory())
        for fact, fields in _postponed:
            current.journal.write(fact, **fields)
    return current


def note_later(fact: str, **fields: object) -> None:
    """Writes a line of the journal if and when this process is recorded."""
    if current is None:
        _postponed.append((fact, fields))
    else:
        current.journal.write(fact, **fields)


def start_unless_worker() -> Recorder | None:
    """Starts recording, unless this process descends from a rank, such as a DataLoader or compile worker.

    Such a process is recorded only if it joins a world itself.
    """
    local = glob.escape(local_dir.local_directory())
    if current is None and (local_dir.spawner() or glob.glob(os.path.join(local, f"{os.getppid()}-*{layout.RING}"))):
        return None
    return start()


def forget() -> None:
    """Called in the child after a fork, since the files belong to the parent."""
    global current, active
    current = active = None
    all_threads.acting_main = 0
    _postponed.clear()
