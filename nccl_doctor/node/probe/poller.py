"""The probe's only thread. It runs `step_watch` and, while a rank makes no calls, writes the rank's `.status` file.

That file has what only the process itself can find out: the Flight Recorder's status, the exception that is being
handled, what each thread waits for outside torch.distributed, and the stacks if py-spy is not permitted.
"""

from __future__ import annotations

import itertools
import json
import os
import signal
import threading
import time
import traceback
from typing import Any

from . import all_threads, gil_stacks, layout, local_dir, stores, threads
from .guard import safely, signals_blocked
from .paths import describe_error, stack_of
from .recorder import Recorder
from .status import Status
from .step_watch import StepWatch

INTERVAL = 0.25
MAX_REVIVALS = 3


def start(recorder: Recorder) -> None:
    """Called when a process may become a rank, and again when it has become one."""
    with recorder.lock:
        if recorder.ring is not None:
            safely(gil_stacks.arm, recorder)
        if recorder.poller is None and (recorder.ring is not None or not local_dir.spy_works(recorder.local)):
            recorder.poller = threading.Thread(target=Poller(recorder).run, name="nccl-doctor", daemon=True)
            with signals_blocked():
                recorder.poller.start()


class Poller:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._status = Status(recorder)
        self._steps: StepWatch | None = None
        self._published = ""
        self._agent: int | None = None
        self._revivals = 0
        self._is_exiting = False
        self._marks: dict[int, int] = {}

    def run(self) -> None:
        """Every step is guarded, because an exception that escaped this thread would be printed on the job's stderr."""
        if safely(self._until_joined):
            for round in itertools.count(1):
                safely(self._watch, round)
                if not safely(self._watch_steps):
                    time.sleep(INTERVAL)

    def _watch_steps(self) -> bool:
        """Returns True if that has taken up the time until the next round."""
        recorder = self._recorder
        if self._steps is None and recorder.clock is not None:
            self._steps = StepWatch(recorder, recorder.clock, self._status)
        return self._steps is not None and not self._is_exiting and self._steps.watch(INTERVAL)

    def _until_joined(self) -> bool:
        """Publishes stacks until the process joins a world. Returns False if py-spy turns out to work before that.

        Without py-spy, only this thread can show where a rank is stuck before `init_process_group`.
        """
        recorder = self._recorder
        while True:
            time.sleep(INTERVAL)
            with recorder.lock:
                if recorder.ring is not None:
                    return True
                if local_dir.spy_works(recorder.local):
                    recorder.poller = None
                    return False
            safely(self._publish, 0)

    def _watch(self, round: int) -> None:
        ring = self._recorder.ring
        assert ring is not None
        previous, self._marks = self._marks, ring.marks()
        if any(previous.get(thread) == mark for thread, mark in self._marks.items()):
            if self._recorder.when_quiet is not None:
                safely(self._recorder.when_quiet)
            safely(self._publish, ring.calls)
            layout.CLOCK.pack_into(ring.memory, layout.POLLED_AT, time.monotonic())
        safely(self._note_exit)
        if round % 2 == 0:
            safely(gil_stacks.arm, self._recorder)
        if round % 8 == 0:
            self._revive_agent()

    def _revive_agent(self) -> None:
        """Restarts the node agent if it was killed. Otherwise the launcher would take this node for frozen."""
        if self._revivals <= MAX_REVIVALS and (agent := local_dir.admit_agent(self._recorder.local)) != self._agent:
            self._agent = agent
            self._revivals += 1

    def _note_exit(self) -> None:
        """Python sets this flag once the program has ended, before it waits for threads and runs atexit handlers."""
        if not self._is_exiting and getattr(threading, "_SHUTTING_DOWN", False):
            self._is_exiting = True
            self._recorder.journal.write("exiting")

    def _publish(self, calls: int) -> None:
        recorder, frames = self._recorder, all_threads.frames()
        frames.pop(threading.get_ident(), None)
        safely(recorder.paths.sources.note, (f for top in frames.values() for f, _ in traceback.walk_stack(top)))
        status = {
            "calls": calls,
            "counters": safely(self._status.counters) or [],
            "stacks": {str(thread): stack_of(frame) for thread, frame in frames.items()},
            "names": safely(threads.names) or {},
            "waits": (safely(threads.waits, frames) or []) + stores.waits(recorder),
            "has_alarm": signal.getitimer(signal.ITIMER_REAL)[0] > 0,
            "store_keys": sorted(recorder.store_keys.copy()),
            "handling": safely(_exception_in_flight),
            "polled": time.monotonic() if self._recorder.ring is None else 0.0,
        }
        frames.clear()  # A frame keeps its tensors alive.
        text = json.dumps(status)
        if text != self._published:
            path = self._recorder.stem + layout.STATUS
            with open(path + ".new", "w", opener=local_dir.open_local) as file:
                file.write(text)
            os.replace(path + ".new", path)
            self._published = text


def _exception_in_flight() -> list[dict[str, Any]] | None:
    found: Any = all_threads.exceptions().get(all_threads.main_ident())
    error = found[1] if isinstance(found, tuple) else found
    return None if error is None else describe_error(error)
