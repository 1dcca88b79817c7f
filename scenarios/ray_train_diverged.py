"""Under Ray Train, rank 0 alone reduces a metric. Start it with `python`.

With --report, rank 0 alone calls ray.train.report instead. With --raise or --return, rank 1 leaves the loop early.

needs: ray
"""

import os
import sys

import ray.train
import ray.train.torch
import torch
import torch.distributed as dist


def train(config):
    rank = ray.train.get_context().get_world_rank()
    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 1))
    for step in range(4):
        loss = model(torch.ones(2, 8)).sum()
        loss.backward()
        if step == 2 and config["fault"] == "--raise" and rank == 1:
            raise ValueError("bad batch")
        if step == 2 and config["fault"] == "--return" and rank == 1:
            return
        if step == 2 and not config["fault"] and rank == 0:
            dist.all_reduce(loss.detach())
        dist.barrier()
        if config["fault"] != "--report":
            ray.train.report({"step": step})
    if rank == 0 and config["fault"] == "--report":
        ray.train.report({"loss": loss.item()})
    dist.barrier()


ray.train.torch.TorchTrainer(
    train,
    train_loop_config={"fault": "".join(sys.argv[1:])},
    scaling_config=ray.train.ScalingConfig(num_workers=2, placement_strategy="SPREAD"),
    run_config=ray.train.RunConfig(storage_path=os.path.abspath("results")),
).fit()
print("done")
