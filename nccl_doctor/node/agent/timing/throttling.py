"""Asks nvidia-smi now and then which GPUs are throttled, while the ranks wait for their GPUs."""

from __future__ import annotations

import time
from collections.abc import Collection

from ...machine import nvidia_smi
from ..machine_watch import Source

EVERY = 300.0
CONFIRM_AFTER = 3.0  # A GPU counts as throttled if two readings in a row say so.
GROWTH = 1.1


class Throttling:
    def __init__(self) -> None:
        self._source = Source(nvidia_smi.read)
        self._asked_at = -EVERY
        self._step = 0.0

    def update(self, step: float) -> None:
        """`step` is the time that a step takes now. A change in that is a reason to look."""
        passed = time.monotonic() - self._asked_at
        readings = self._throttled()
        is_new = bool(readings) and bool(readings[-1]) and (len(readings) < 2 or readings[0] != readings[1])
        has_changed = not self._step / GROWTH < step < self._step * GROWTH
        if passed >= EVERY or (passed >= CONFIRM_AFTER and (is_new or has_changed)):
            self._asked_at, self._step = time.monotonic(), step
            self._source.want(quiet=0.0)

    def of(self, names: Collection[str]) -> str:
        """What throttles the GPU that has one of these UUIDs or bus ids, or an empty string."""
        readings = self._throttled()
        causes = [next((reading[name] for name in names if name in reading), "") for reading in readings]
        return causes[-1] if len(causes) == 2 and all(causes) else ""

    def _throttled(self) -> list[dict[str, str]]:
        """For each of the last two readings, what throttles each GPU, by its UUID and by its bus id."""
        readings = [reading for reading in (self._source.first, *self._source.recent) if reading is not None]
        return [
            {
                name: gpu["throttled"]
                for gpu in reading.value.get("gpus", ())
                if gpu.get("throttled")
                for name in (gpu["uuid"], gpu["bus"])
                if name
            }
            for reading in readings[-2:]
        ]
