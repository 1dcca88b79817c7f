"""Records DataLoader lengths, batches, forward and backward passes, and optimizer steps.

With these, a verdict can say that a rank "skipped backward in step 5", and not only that its calls differ.
"""

from __future__ import annotations

import sys
from functools import partial
from time import monotonic_ns
from types import FrameType
from typing import Any

from . import layout
from . import recorder as probe
from .guard import safely, step_aside, wrap

MAX_LOADERS = 64
_KNOWN_SAMPLERS = ("torch.", "accelerate.", "transformers.", "lightning.", "pytorch_lightning.")


def install(torch: Any) -> None:
    if hasattr(torch.autograd, "_engine_run_backward"):
        wrap(torch.autograd, "_engine_run_backward", partial(_backward, False))
    else:
        wrap(torch.autograd, "backward", partial(_backward, True))
    wrap(torch.utils.data.DataLoader, "__iter__", _iterate)
    safely(lambda: wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", _next_batch))
    # DDP calls this in each forward pass that expects a backward pass. It is native code, so torch.compile never traced
    # it, and wrapping it adds no graph break.
    safely(lambda: wrap(torch.distributed.Reducer, "prepare_for_backward", _after_forward))
    safely(_hook_optimizers, getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling)


def _begin_segment(segment: int) -> None:
    recorder = probe.active
    if recorder is not None and recorder.clock is not None and not recorder.threads.own.id:
        recorder.clock.enter(segment)


def _next_batch(original: Any) -> Any:
    def next_batch(iterator: Any) -> Any:
        safely(_begin_segment, layout.LOADING)
        try:
            batch = original(iterator)
        except BaseException as error:
            safely(_begin_segment, layout.AFTER_UPDATE)
            step_aside(error)
            raise
        if probe.active is not None:
            safely(probe.active.milestone, "batch", layout.AFTER_BATCH)
        return batch

    return next_batch


def _after_forward(original: Any) -> Any:
    def method(*args: Any, **kwargs: Any) -> Any:
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            step_aside(error)
            raise
        if probe.active is not None:
            safely(probe.active.milestone, "forward", layout.AFTER_FORWARD)
        return result

    return method


def _hook_optimizers(is_compiling: Any) -> None:
    def stepped(optimizer: Any, args: Any, kwargs: Any) -> None:
        # torch.compile traces an optimizer's hooks, so do nothing while it compiles.
        if not is_compiling() and probe.active is not None:
            safely(probe.active.milestone, "update", layout.AFTER_UPDATE)

    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(stepped)


def _backward(accumulates: bool, original: Any) -> Any:
    def backward(*args: Any, **kwargs: Any) -> Any:
        recorder = probe.active
        # A nested pass from activation checkpointing is not a training step, and neither is autograd.grad.
        if recorder is None or recorder.backward is not None or not kwargs.get("accumulate_grad", accumulates):
            return original(*args, **kwargs)
        safely(_enter, recorder, sys._getframe())
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            safely(_leave, recorder, error)
            step_aside(error)
            raise
        safely(_leave, recorder, None)
        return result

    return backward


def _enter(recorder: probe.Recorder, frame: FrameType) -> None:
    assert recorder.ring is not None
    safely(recorder.milestone, "backward", layout.IN_BACKWARD)
    recorder.steps += 1
    recorder.backward, recorder.engine_frame = [], frame
    layout.FIELD.pack_into(recorder.ring.memory, layout.STEPS_AT, recorder.steps)
    layout.FIELD.pack_into(recorder.ring.memory, layout.BACKWARDS_AT, 1)


def _leave(recorder: probe.Recorder, error: BaseException | None) -> None:
    assert recorder.ring is not None
    records, recorder.backward, recorder.engine_frame = recorder.backward or [], None, None
    layout.FIELD.pack_into(recorder.ring.memory, layout.BACKWARDS_AT, 0)
    # DDP's reducer waits for its calls in C++, at the end of the pass. How the pass ends is the only sign of that.
    unseen = [record for record in records if record.fields[layout.WAIT] == layout.UNSEEN]
    clock = recorder.clock
    if clock is not None and not recorder.threads.own.id:
        if unseen:  # The pass has had nothing else to do since it handed over its last bucket.
            clock.waited += monotonic_ns() - max(unseen[-1].fields[layout.ENDED_AT], clock.wait_ended, clock.since)
        clock.enter(layout.AFTER_BACKWARD)
    if error is None:
        recorder.set_wait(unseen, layout.ASKED)
    else:
        with recorder.lock:
            recorder.journal.write("raised", error=recorder.number_error(error), calls=recorder.ring.calls)


def _iterate(original: Any) -> Any:
    def iterate(loader: Any) -> Any:
        if probe.active is not None:
            safely(probe.active.milestone, "epoch")
            safely(_note_length, probe.active, loader)
        return original(loader)

    return iterate


def _note_length(recorder: probe.Recorder, loader: Any) -> None:
    # A custom sampler's __len__ could do anything. Torch's own just ask for the dataset's length, as iterating is about
    # to do, and a trainer that wraps a sampler has called len() itself.
    samplers = [sampler for sampler in (loader.sampler, loader.batch_sampler) if sampler is not None]
    samplers += [loader.batch_sampler.sampler] if hasattr(loader.batch_sampler, "sampler") else []
    if loader._dataset_kind or not all(type(s).__module__.startswith(_KNOWN_SAMPLERS) for s in samplers):
        return
    length = len(loader)
    with recorder.lock:
        path = recorder.paths.number(sys._getframe())
        if path in recorder.loaders or len(recorder.loaders) < MAX_LOADERS:
            if recorder.loaders.get(path) != length:
                recorder.journal.write("loader", path=path, batches=length)
            recorder.loaders[path] = length
