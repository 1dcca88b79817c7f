"""Records the line at which a callback of Transformers' Trainer asks it to stop, save, evaluate or log.

The Trainer obeys such a request only on the rank that made it. By the time that the job hangs, the callback has
returned, and no stack shows it.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from . import recorder as probe
from .guard import safely

FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")
UNREAD = "?"  # Follows the name of a flag that was given a value of unknown truth.
_UNORDERED = 1  # `Transitions.visit` only counts the events of any thread but the main one.


def install(module: Any) -> None:
    safely(_watch, module)


def _watch(module: Any) -> None:
    original = module.TrainerControl.__setattr__
    # This callback follows the TrainingArguments and the step's number, so it does the same on every rank.
    routine = {getattr(method, "__code__", None) for method in vars(module.DefaultFlowCallback).values()}

    def note(control: Any, name: str, value: Any, caller: FrameType) -> None:
        if name in FLAGS and caller.f_code not in routine and not _truth(vars(control).get(name, False)):
            truth = _truth(value)
            if truth is not False:
                _count(name if truth else name + UNREAD, caller)

    def set_attribute(control: Any, name: str, value: Any) -> None:
        safely(note, control, name, value, sys._getframe().f_back)
        original(control, name, value)

    module.TrainerControl.__setattr__ = set_attribute


def _truth(value: Any) -> bool | None:
    """None for anything but a plain number. Asking a tensor for its truth would synchronise its device."""
    is_plain = type(value) in (bool, int, type(None)) or (type(value).__module__ == "numpy" and value.shape == ())
    return bool(value) if is_plain else None


def _count(flag: str, caller: FrameType) -> None:
    recorder = probe.active
    if recorder is not None and recorder.transitions is not None:
        with recorder.lock:
            if (event := recorder.transitions.event(flag, recorder.paths.number(caller))) is not None:
                recorder.transitions.visit(event, recorder.steps, _UNORDERED)
