"""Notes where CUDA's streams break the record's picture of one queue per thread. No query here waits for a device."""

from __future__ import annotations

import sys
from typing import Any

from . import layout
from .recorder import Recorder


class Streams:
    def __init__(self, recorder: Recorder) -> None:
        native = sys.modules["torch"]._C
        self._recorder = recorder
        self._is_capturing = getattr(native, "_cuda_isCurrentStreamCapturing", bool)
        self._current = getattr(native, "_cuda_getCurrentRawStream", None)

    def is_captured(self, device: Any) -> bool:
        """A call that goes into a graph runs at each replay, unseen, and not now."""
        recorder = self._recorder
        if self._is_capturing():
            recorder.note_gap(layout.GRAPHS)
            return True
        if self._current is not None and not recorder.gaps & layout.STREAMS:
            # A barrier's tensor has no index, which stands for the current device.
            stream = self._current(-1 if device.index is None else device.index)
            if recorder.first_stream is None:
                recorder.first_stream = stream
            elif recorder.first_stream != stream:
                recorder.note_gap(layout.STREAMS)
        return False
