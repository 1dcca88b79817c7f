"""Three long-lived actors make one world after another, with other peers and ranks, and Ray kills them at the end.

The job has a runtime_env of its own, a method raises an exception that the driver expects, and the actors are idle for
a while. None of that is a fault. Start it with `python`.

needs: ray
"""

import os
import time

import ray
import torch
import torch.distributed as dist
from ray_common import create


def set_up_worker():
    os.environ["SET_UP"] = "by the hook"


@ray.remote
class Worker:
    def join(self, address, rank):
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2)

    def step(self):
        total = torch.ones(1)
        dist.all_reduce(total)
        return total.item()

    def leave(self):
        dist.destroy_process_group()

    def describe(self):
        return os.environ["SET_UP"], os.environ["PYTHONPATH"].split(os.pathsep)[-1]

    def fail(self):
        raise KeyError("expected")


@ray.remote
class Counter:
    async def one(self):
        return 1

    def two(self):
        return 2

    async def more(self):
        yield 3
        yield 4


ray.init(runtime_env={"worker_process_setup_hook": set_up_worker, "env_vars": {"PYTHONPATH": "/of-job"}})
(first, second, third), address = create(Worker, 3, runtime_env={"env_vars": {"PYTHONPATH": "/of-actor"}})
print(*ray.get([worker.describe.remote() for worker in (first, second, third)])[-1])
counter = Counter.remote()
assert ray.get([counter.one.remote(), counter.two.remote(), *counter.more.remote()]) == [1, 2, 3, 4]
for steps, pair in ((3, (first, second)), (2, (second, third))):
    ray.get([worker.join.remote(address, rank) for rank, worker in enumerate(pair)])
    for _ in range(steps):
        assert ray.get([worker.step.remote() for worker in pair]) == [2.0, 2.0]
    if first in pair:
        ray.get([worker.leave.remote() for worker in pair])
print("idle", flush=True)
while not os.path.exists(os.environ.get("SCENARIO_RESUME", os.curdir)):
    time.sleep(0.1)
assert ray.get([worker.step.remote() for worker in pair]) == [2.0, 2.0]
try:
    ray.get(third.fail.remote())
except KeyError:
    ray.kill(second)
print("done")
