"""Under Ray Train, rank 0 alone reduces a metric. Start it with `python`.

With --report, rank 0 alone calls ray.train.report instead. With --raise or --return, rank 1 ends early.

needs: ray
"""

import os
import sys

import ray.train
import ray.train.torch
import torch
import torch.distributed as dist


def goes_on(fault, rank):
    if fault == "--raise" and rank == 1:
        raise ValueError("bad batch")
    return fault != "--return" or rank != 1


def train(config):
    rank, fault = ray.train.get_context().get_world_rank(), config["fault"]
    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 1))
    for step in range(4):
        loss = model(torch.ones(2, 8)).sum()
        loss.backward()
        ray.train.report({"step": step})
    if goes_on(fault, rank):
        evaluate(fault, rank, loss.detach())


def evaluate(fault, rank, loss):
    if rank == 0 and not fault:
        dist.all_reduce(loss)
    if rank == 0 and fault == "--report":
        ray.train.report({"loss": loss.item()})
    dist.barrier()


ray.train.torch.TorchTrainer(
    train,
    train_loop_config={"fault": "".join(sys.argv[1:])},
    scaling_config=ray.train.ScalingConfig(num_workers=2, placement_strategy="SPREAD"),
    run_config=ray.train.RunConfig(storage_path=os.path.abspath("results")),
).fit()
print("done")
