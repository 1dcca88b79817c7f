"""Installs the probe in torch in two stages: when torch.distributed is imported, and at `init_process_group`."""

from __future__ import annotations

import sys
from typing import Any

from . import cuda, groups, kernels, layout, ranks, step_watch, stores, threads, training, variables, waits
from . import recorder as probe
from .creation import Creation
from .guard import hide_from_dynamo, safely


def install(c10d: Any) -> None:
    """This runs in the middle of `import torch`, so it may touch no part of torch other than the module `c10d`."""
    sees_all: bool | None = None

    def become_rank() -> probe.Recorder:
        nonlocal sees_all
        torch = sys.modules["torch"]
        if sees_all is None:
            safely(hide_from_dynamo, torch)
            sees_all = bool(safely(kernels.install, torch, creation.adopt))
            safely(waits.install, torch.distributed)
            safely(stores.install, torch.distributed)
            safely(threads.install)
            safely(training.install, torch)
            safely(cuda.install, torch)
            safely(lambda: variables.settle_torch(torch, groups.torch_version()))
        recorder = ranks.become_rank()
        safely(step_watch.start_clock, recorder)
        if not sees_all:
            recorder.note_gap(layout.UNSEEN_CALLS)
        return recorder

    creation = Creation(c10d, become_rank)
    ranks.prepare()
    creation.install()
