"""Reduces a sample of the main thread to a *place*: what it is doing, its innermost line, and the user's lines."""

from __future__ import annotations

import threading
from types import FrameType

from . import all_threads, layout
from .origins import LIBRARY, USER, origin
from .recorder import Recorder

MAX_PLACES, MAX_LINES = 4000, 12

_FILES = (
    ("torch/distributed/distributed_c10d.py", layout.CALL),
    ("torch/distributed/_functional_collectives.py", layout.CALL),
    ("torch/futures/", layout.CALL),
    ("torch/_dynamo/convert_frame.py", layout.COMPILE),
    ("torch/_inductor/compile_fx.py", layout.COMPILE),
    ("torch/_inductor/runtime/benchmarking.py", layout.COMPILE),
    ("/triton/compiler/", layout.COMPILE),
    ("torch/serialization.py", layout.CHECKPOINT),
    ("torch/distributed/checkpoint/", layout.CHECKPOINT),
    ("/safetensors/", layout.CHECKPOINT),
    ("torch/utils/data/", layout.LOADER),
    ("torch/nn/modules/module.py", layout.FORWARD),
    ("torch/optim/optimizer.py", layout.OPTIMIZER),
)
_SAVES = frozenset(("save_checkpoint", "_save_checkpoint", "save_pretrained", "save_state"))
_PROBE = __file__.rpartition("/")[0] + "/"


class Places:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._files: dict[str, tuple[int, str]] = {}
        self._numbers = recorder.journal.known("place")

    def number(self, segment: int, is_collecting: bool) -> int:
        """The place where the main thread is now, or 0 if it is in a wait that the clock measures."""
        activity = layout.GC if is_collecting else layout.SEGMENT_ACTIVITIES.get(segment, layout.CODE)
        key = self._key(self._tops(segment), activity)
        if key is None:
            return 0
        if key not in self._numbers and len(self._numbers) >= MAX_PLACES:
            key = (key[0], None, ())
        return self._numbers.get(key) or self._recorder.journal.number("place", key, key)

    def _tops(self, segment: int) -> list[FrameType]:
        """On a GPU, the hooks of a backward pass run on autograd's thread, which continues the main one's stack."""
        frames = all_threads.frames()
        tops = [frames[all_threads.main_ident()]]
        if segment == layout.IN_BACKWARD:
            started = threading._active  # type: ignore[attr-defined]
            for ident, frame in frames.items():
                if ident not in started or isinstance(started[ident], threading._DummyThread):
                    return [frame, *tops]
        return tops

    def _key(self, tops: list[FrameType], activity: int) -> tuple[int, object, object] | None:
        top = tops[0]
        if top.f_code.co_name == "wait" and top.f_code.co_filename.startswith(_PROBE):
            return None
        if top.f_code.co_filename.endswith("torch/_ops.py"):  # Its caller's line says which operator this is.
            top = top.f_back or top
        own: list[FrameType] = []
        library = None
        frame: FrameType | None
        for frame in tops:
            while frame is not None:
                code = frame.f_code
                doing, whose = self._files.get(code.co_filename) or self._classify(code.co_filename)
                activity = min(activity, layout.CHECKPOINT if code.co_name in _SAVES else doing)
                if whose == USER:
                    own.append(frame)
                elif library is None and whose == LIBRARY:
                    library = frame
                frame = frame.f_back
        return activity, _line(top), tuple(map(_line, own[:MAX_LINES] or ([library] if library else [])))

    def _classify(self, file: str) -> tuple[int, str]:
        paths = self._recorder.paths
        doing = next((activity for part, activity in _FILES if part in file), layout.CODE)
        found = layout.CALL if file == _PROBE + "kernels.py" else doing, origin(file, paths.stdlib, paths.runtime_dirs)
        if len(self._files) < MAX_PLACES:
            self._files[file] = found
        return found


def _line(frame: FrameType) -> tuple[str, int, str]:
    return frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name
