"""The probe's one thread. While a rank is quiet, it publishes what only that process can know."""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
import time
from typing import Any

from . import layout
from .guard import safely
from .paths import describe_error, stack_of
from .recorder import Recorder

INTERVAL = 0.25
# Status-only dumps. Unlike a full dump they make no CUDA call, so they cannot freeze the rank.
DUMPS = {"nccl": "_dump_nccl_trace_json", "gloo": "_dump_fr_trace_json"}


class Poller:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._published = ""

    def start(self) -> None:
        # The thread inherits the mask, so every signal stays with the job's own threads.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            threading.Thread(target=self._run, name="nccl-doctor", daemon=True).start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run(self) -> None:
        ring = self._recorder.ring
        assert ring is not None
        previous: dict[int, int] = {}
        while True:
            time.sleep(INTERVAL)
            marks = ring.marks.copy()
            if any(previous.get(thread) == mark for thread, mark in marks.items()):
                safely(self._publish, ring.calls)
                layout.CLOCK.pack_into(ring.memory, layout.POLLED_AT, time.monotonic())
            previous = marks

    def _publish(self, calls: int) -> None:
        status = {
            "calls": calls,
            "counters": safely(self._counters) or [],
            "stacks": {
                str(thread): stack_of(frame)
                for thread, frame in sys._current_frames().items()
                if thread != threading.get_ident()
            },
            "handling": safely(_exception_in_flight),
        }
        text = json.dumps(status)
        if text != self._published:
            path = self._recorder.stem + layout.STATUS
            with open(path + ".new", "w") as file:
                file.write(text)
            os.replace(path + ".new", path)
            self._published = text

    def _counters(self) -> list[dict[str, Any]]:
        native = sys.modules["torch"]._C._distributed_c10d
        backends = {b for group in list(self._recorder.groups.values()) for b in group.values()}
        statuses = {
            name: json.loads(getattr(native, dump)(False, False)).get("pg_status", {})
            for name, dump in DUMPS.items()
            if hasattr(native, dump) and any(backend.name == name for backend in backends)
        }
        counters = []
        for backend in sorted(backends, key=lambda backend: (backend.group, backend.name)):
            status = statuses.get(backend.name, {}).get(str(backend.recorder_id))
            if status is not None:
                counters.append(
                    {
                        "group": backend.group,
                        "backend": backend.name,
                        "enqueued": int(status["last_enqueued_collective"]),
                        "completed": int(status["last_completed_collective"]),
                    }
                )
        return counters


def _exception_in_flight() -> list[dict[str, Any]] | None:
    found: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)  # Python 3.10 and later.
    error = found[1] if isinstance(found, tuple) else found
    return None if error is None else describe_error(error)
