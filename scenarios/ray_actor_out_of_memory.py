"""One actor keeps loading data while the other waits, until Ray kills it for lack of memory. Start it with `python`.

It allocates nothing itself. The tests make its node report that memory is short.

needs: ray
"""

import time

import ray
import torch
import torch.distributed as dist
from ray_common import create


@ray.remote
class Worker:
    def train(self, address, rank):
        dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
        dist.all_reduce(torch.ones(4))
        if rank == 1:
            print("loading", flush=True)
            time.sleep(3600)
        dist.all_reduce(torch.ones(4))


ray.init()
workers, address = create(Worker, 2)
ray.get([worker.train.remote(address, rank) for rank, worker in enumerate(workers)])
