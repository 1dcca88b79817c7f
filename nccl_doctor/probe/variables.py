"""Keeps the variables that the launcher set from changing what the job does or prints."""

from __future__ import annotations

import os
import sys
from typing import Any

from . import layout
from .groups import torch_version
from .guard import safely, wrap

_TALKATIVE = ("torch.distributed.fsdp.", "torch.distributed.optim.")


def tame(torch: Any) -> None:
    ours = os.environ.get(layout.DEFAULTS_VARIABLE, "").split(",")
    safely(_start_recorder_quietly, torch)
    if "TORCH_DISTRIBUTED_DEBUG" in ours:
        wrap(torch.distributed, "get_debug_level", _level)
    # An older torch then polls the store unguarded, and may abort a rank that outlives the store's host.
    if "TORCH_NCCL_DUMP_ON_TIMEOUT" in ours and torch_version() < (2, 6):
        os.environ.pop("TORCH_NCCL_DUMP_ON_TIMEOUT", None)


def _level(original: Any) -> Any:
    """At INFO, FSDP1 prints the names of all parameters in every backward pass."""

    def get_debug_level() -> Any:
        level = original()
        is_talkative = sys._getframe(1).f_globals.get("__name__", "").startswith(_TALKATIVE)
        return type(level).OFF if is_talkative and level == type(level).INFO else level

    return get_debug_level


def _start_recorder_quietly(torch: Any) -> None:
    """NCCL's dumps need the buffer size under its old name too, and gloo's recorder would warn of that."""
    old, new = "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"
    if old in os.environ and os.environ[old] == os.environ.get(new):
        os.unsetenv(old)
        try:
            torch._C._distributed_c10d._dump_fr_trace_json(False, False)
        finally:
            os.putenv(old, os.environ[old])
