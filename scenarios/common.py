"""What the scenarios share: they run on NCCL where each rank can have a GPU, and on gloo elsewhere."""

import os
import sys
import time

import torch
import torch.distributed as dist

FIXED = "--fixed" in sys.argv
"""Scenarios that have a healthy twin run as that."""

# What mpirun and srun give in place of torchrun's variables.
_VARIABLES = (
    {"RANK": "OMPI_COMM_WORLD_RANK", "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE", "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK"},
    {"RANK": "SLURM_PROCID", "WORLD_SIZE": "SLURM_NTASKS", "LOCAL_RANK": "SLURM_LOCALID"},
)


def start(**options) -> tuple[int, torch.device]:
    """Join the world, and return this process's rank and device."""
    for launcher in _VARIABLES:
        for ours, theirs in launcher.items():
            if theirs in os.environ:
                os.environ.setdefault(ours, os.environ[theirs])
    on_gpus = torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo", **options)
    return dist.get_rank(), device


def finish() -> None:
    dist.barrier()
    dist.destroy_process_group()


def pause() -> None:
    """Slow but healthy work. It takes 45 seconds or, for the tests, until the file SCENARIO_RESUME exists."""
    if "SCENARIO_RESUME" not in os.environ:
        time.sleep(45)
    while not os.path.exists(os.environ.get("SCENARIO_RESUME", os.curdir)):
        time.sleep(0.1)
