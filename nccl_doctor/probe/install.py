"""Puts the probe in torch, in two stages: when torch.distributed is imported, and when a world is joined."""

from __future__ import annotations

import os
import sys
from typing import Any

from . import calls, ranks, training, waits
from . import recorder as probe
from .creation import Creation
from .guard import hide_from_dynamo, safely


def install(c10d: Any) -> None:
    """Runs halfway through `import torch`, so it touches nothing of torch but this module."""
    hooked = False

    def become_rank() -> probe.Recorder:
        nonlocal hooked
        torch = sys.modules["torch"]
        if not hooked:
            hooked = True
            safely(hide_from_dynamo, torch)
            safely(calls.install, torch, creation.adopt)
            safely(waits.install, torch.distributed)
            safely(training.install, torch)
            safely(_start_recorder_quietly, torch)
        return ranks.become_rank()

    creation = Creation(c10d, become_rank)
    ranks.prepare()
    creation.install()


def _start_recorder_quietly(torch: Any) -> None:
    """NCCL's dumps need the buffer size under its old name too, and gloo's recorder would warn of that."""
    old, new = "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"
    if old in os.environ and os.environ[old] == os.environ.get(new):
        os.unsetenv(old)
        try:
            torch._C._distributed_c10d._dump_fr_trace_json(False, False)
        finally:
            os.putenv(old, os.environ[old])
