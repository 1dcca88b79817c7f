"""Rank 1 creates one group more than the others, which renames all its later groups.

kind: group-order
culprits: 1
at: logging_group = dist.new_group([1])
"""

import torch
import torch.distributed as dist
from common import finish, start

rank, device = start()
if rank == 1:
    logging_group = dist.new_group([1])
everyone = dist.new_group([0, 1, 2, 3])
dist.all_reduce(torch.ones(4, device=device), group=everyone)
finish()
