"""Tracks which CUDA stream each call is on, and which streams have been made to wait for which.

It only observes what Python code does with streams and events. It creates no event, and never waits for a GPU.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any

from . import devices, layout
from .guard import safely
from .journal import Journal
from .ring import Ring

# Torch's stream pools have far fewer. Any further streams get the number 0, which stands for "none".
MAX_STREAMS = 1024

# A vector clock. For each stream, it has the latest wait on that stream which the clock's owner is ordered after.
Clock = dict[int, int]


class Streams:
    """Streams are numbered from 1, and 1 is the default stream.

    Use this class under the recorder's `lock`. Only `current` may be called without it.
    """

    def __init__(self, ring: Ring, journal: Journal, lock: AbstractContextManager[Any]) -> None:
        native = sys.modules["torch"]._C
        self._ring = ring
        self._journal = journal
        self._lock = lock
        self._devices: set[int | None] = {None}
        self.is_capturing = getattr(native, "_cuda_isCurrentStreamCapturing", bool)
        self._handle = getattr(native, "_cuda_getCurrentRawStream", None)
        self._device = getattr(native, "_cuda_getDevice", int)
        self._numbers: dict[Hashable, int] = {}
        self._has_default = False
        self._waits = 0
        self._clocks: dict[int, Clock] = {}
        self._events: weakref.WeakKeyDictionary[Any, Clock] = weakref.WeakKeyDictionary()

    def current(self, device: int | None) -> int:
        """The number of the current stream. `device` is None for the current device, as for a barrier's tensor."""
        if device not in self._devices:
            with self._lock:
                self._devices.add(device)
                safely(devices.note, self._journal, device)
        if self._handle is None:
            return 0
        index = self._device() if device is None else device
        handle = self._handle(index)
        return self._numbers.get((handle, index)) or self._number(handle, index)

    def of(self, stream: Any) -> int:
        handle = getattr(stream, "cuda_stream", None)
        return self._number(stream.native_handle if handle is None else handle, stream.device_index)

    def _number(self, handle: int, device: int) -> int:
        with self._lock:
            if (handle, device) not in self._numbers and len(self._numbers) < MAX_STREAMS:
                number = len(self._numbers) + 2 if handle or self._has_default else layout.DEFAULT_STREAM
                self._has_default |= not handle
                self._numbers[handle, device] = number
            return self._numbers.get((handle, device), 0)

    def await_calls(self, fields: list[memoryview], stream: int) -> None:
        """Records that the stream now waits for these calls."""
        self._waits += 1
        self._clocks.setdefault(stream, {})[stream] = self._waits
        for call in fields:
            call[layout.WAITED_ON], call[layout.WAIT_NUMBER] = stream, self._waits

    def record(self, event: Any, stream: int) -> None:
        if stream in self._clocks or event in self._events:
            self._events[event] = dict(self._clocks.get(stream, ()))

    def await_event(self, event: Any, stream: int) -> None:
        for source, wait in self._events.get(event, {}).items():
            clock = self._clocks.setdefault(stream, {})
            if wait > clock.get(source, 0):
                clock[source] = wait
                self._ring.add_join(source, wait, stream)
