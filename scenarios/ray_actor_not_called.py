"""The driver leaves one actor out of the third step. With --init it leaves it out of init_process_group instead.

--threaded and --async make the actors of those kinds. Start it with `python`.

needs: ray
"""

import sys

import ray
from ray_common import create


class Worker:
    def join(self, address, rank, size):
        import torch.distributed as dist

        dist.init_process_group("gloo", init_method=address, rank=rank, world_size=size)

    def step(self):
        import torch

        torch.distributed.all_reduce(torch.ones(4))


class AsyncWorker(Worker):
    async def step(self):
        super().step()


ray.init()
options = {"max_concurrency": 4} if "--threaded" in sys.argv else {}
workers, address = create(ray.remote(AsyncWorker if "--async" in sys.argv else Worker), 2, **options)
joining = workers[:-1] if "--init" in sys.argv else workers
ray.get([worker.join.remote(address, rank, len(workers)) for rank, worker in enumerate(joining)])
for step in range(5):
    chosen = workers[:-1] if step == 2 and "--fixed" not in sys.argv else workers
    ray.get([worker.step.remote() for worker in chosen])
print("done")
