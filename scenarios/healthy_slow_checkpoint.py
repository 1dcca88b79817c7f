"""Rank 0 saves a checkpoint while the others wait, with an async all_reduce of its own pending.

kind: healthy
slow: 0
"""

import torch
import torch.distributed as dist
from common import finish, pause, start

rank, device = start()
metrics = dist.new_group()
for step in range(4):
    loss = torch.ones(1, device=device)
    work = dist.all_reduce(loss, group=metrics, async_op=True) if rank == 0 and step else None
    if (rank, step) == (0, 2):
        pause()
    dist.barrier()
    (work or dist.all_reduce(loss, group=metrics, async_op=True)).wait()
finish()
