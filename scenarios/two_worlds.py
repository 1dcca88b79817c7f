"""A trainer's world sends its weights to an inference world, through a group that both made by hand. One inference
rank never returns from generating.

kind: missing-rank
culprits: 1
at: time.sleep(3600)
says: rank 1 of world 2
fixed: --fixed
"""

import datetime
import time

import torch
import torch.distributed as dist
from common import FIXED, finish, start
from torch.distributed import distributed_c10d as c10d

# The first half of the processes train, and the second half generate.
store, process, processes = next(dist.rendezvous("env://"))
size = processes // 2
role = "trainer" if process < size else "engine"
if role == "engine":
    store.wait(["trainer started"])
rank, device = start(store=dist.PrefixStore(role, store), rank=process % size, world_size=size)
store.set("trainer started", "")


def join_weight_group(number):
    """The trainer's rank 0 and every inference rank. torch has no public way to make a group across worlds."""
    backend, own_store = dist.Backend(dist.get_backend()), dist.PrefixStore("weights", store)
    timeout = datetime.timedelta(minutes=10)
    # If the world is bound to a device, torch would try to split the new group off it.
    world = dist.group.WORLD
    bound, world.bound_device_id = world.bound_device_id, None
    group, _ = c10d._new_process_group_helper(
        size + 1, number, [], backend, own_store, group_name="weights", timeout=timeout
    )
    world.bound_device_id = bound
    c10d._world.pg_group_ranks[group] = {member: member for member in range(size + 1)}
    return group


weights = torch.ones(64, device=device)
group = join_weight_group(rank + (role == "engine")) if role == "engine" or rank == 0 else None
for step in range(6):
    if role == "engine" and (rank, step) == (1, 4) and not FIXED:
        time.sleep(3600)
    if group is not None:
        dist.broadcast(weights, 0, group=group)
    loss = weights.sum()
    dist.all_reduce(loss)
    loss.item()
finish()
