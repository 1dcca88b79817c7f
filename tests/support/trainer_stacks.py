"""Builds the stacks of a job under a trainer, from the names of its files and functions."""

from nccl_doctor.evidence.frames import origin
from nccl_doctor.model import Frame

TRAIN = "train.py:main transformers/trainer.py:train,_inner_training_loop"
EPOCH = f"{TRAIN},_run_epoch"
STEP_END = f"{EPOCH} transformers/trainer_callback.py:on_step_end,call_event train.py:on_step_end"
GATHER = "accelerate/accelerator.py:gather"
FSDP = "torch/distributed/fsdp/_fully_shard/_fsdp_state.py:_pre_forward"


def stack(text):
    """`a.py:f,g b.py:h` is f, which called g, which called h. A relative path with a folder is an installed file."""
    frames = []
    for part in text.split():
        name, functions = part.split(":")
        file = name if name.startswith("/") else f"/env/site-packages/{name}" if "/" in name else f"/job/{name}"
        frames += [Frame(file, len(function), function, origin(file)) for function in functions.split(",")]
    return tuple(reversed(frames))
