"""Asks torch's Flight Recorders which calls have finished. None of the dumps taken here makes a CUDA call."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

from . import layout
from .groups import Backend, Hook
from .recorder import Recorder
from .variables import buffer_size

# Dumping the hook's unfinished entries holds the GIL for a few milliseconds. It is therefore done only once the status
# has been the same for SETTLED readings, and then every REFRESH readings.
SETTLED, REFRESH = 2, 8

_TIMING = ("TORCH_NCCL_ENABLE_TIMING", "TORCH_NCCL_DESYNC_DEBUG")


class _Reading:
    """The latest status of one Flight Recorder, and how many times in a row it has been the same."""

    def __init__(self, text: bytes) -> None:
        self.text = text
        self.groups: dict[str, Any] = json.loads(text).get("pg_status", {})
        self.repeats = 0
        self.unfinished: list[dict[str, Any]] | None = None


class Status:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._readings: dict[str, _Reading] = {}

    def counters(self) -> list[dict[str, Any]]:
        """The fields of a `rundir.schema.StoredCounters` for each backend of each group."""
        groups = list(self._recorder.groups.values())
        backends = {backend for group in groups for backend in group.values() if backend.recorder_id is not None}
        return self._counters(backends)

    def is_in_collective(self) -> bool | None:
        """Whether the GPU is running a collective. Only the `nccl` backend says so, and only if the job times them."""
        if not _is_timed():
            return None
        backends = (backend for group in list(self._recorder.groups.values()) for backend in group.values())
        own = {it for it in backends if it.recorder_id is not None and it.rules.is_nccl and not it.is_hooked}
        found = self._counters(own)
        return any(counters["started"] > counters["completed"] for counters in found) if found else None

    def _counters(self, backends: set[Backend]) -> list[dict[str, Any]]:
        # Do not read the status while a call may be creating a communicator. Torch reads its maps without a lock, and
        # such a call adds to them without holding the GIL.
        with self._recorder.lock:
            if any(record.fields[layout.STATE] == layout.CALLED for record in self._recorder.set_ups):
                return []
            for backend in {backend.name: backend for backend in backends}.values():
                self._read(backend)
            found = [self._of(backend) for backend in sorted(backends, key=lambda it: (it.group, it.name))]
        return [counters for counters in found if counters is not None]

    def _read(self, backend: Backend) -> None:
        native = sys.modules["torch"]._C._distributed_c10d
        if backend.is_hooked:
            text = native._dump_fr_trace_json(False, False, backend.name)
        else:
            text = getattr(native, backend.rules.own_status)(False, False)
        reading = self._readings.get(backend.name)
        if reading is None or reading.text != text:
            reading = self._readings[backend.name] = _Reading(text)
        reading.repeats += 1
        if backend.is_hooked and reading.repeats % REFRESH == SETTLED and reading.unfinished != []:
            reading.unfinished = json.loads(native._dump_fr_trace_json(True, True, backend.name)).get("entries", [])

    def _of(self, backend: Backend) -> dict[str, Any] | None:
        reading = self._readings[backend.name]
        status = reading.groups.get(str(backend.recorder_id))
        if status is None:
            return None
        enqueued, started, completed = (
            int(status.get(f"last_{name}_collective", -1)) for name in ("enqueued", "started", "completed")
        )
        counters = {"group": backend.group, "backend": backend.name, "enqueued": enqueued, "completed": completed}
        if backend.hook is not None and backend.is_hooked:
            return _by_hook(counters, backend.hook, reading.unfinished)
        if backend.rules.is_nccl and (started >= 0 or _is_timed()):
            counters["started"] = started
        return counters


def _is_timed() -> bool:
    return any(os.environ.get(name) == "1" for name in _TIMING)


def _by_hook(counters: dict[str, Any], hook: Hook, unfinished: list[dict[str, Any]] | None) -> dict[str, Any] | None:
    """Converts the hook's numbers, which start at 0, to the probe's, which start at 1. None if the counts disagree."""
    if counters["enqueued"] + 1 != hook.recorded:
        return None
    return {
        **counters,
        "enqueued": hook.recorded,
        "completed": counters["completed"] + 1,
        "unfinished": [entry["op_id"] + 1 for entry in unfinished or () if entry["pg_id"] == hook.id],
        "window": 0 if unfinished is None else buffer_size(),
    }
