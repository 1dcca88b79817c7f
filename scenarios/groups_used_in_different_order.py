"""Rank 3 uses two groups in the opposite order. All stacks are alike.

kind: group-order
culprits: 3
at: dist.all_reduce(torch.ones(4, device=device), group=group)
"""

import torch
import torch.distributed as dist
from common import finish, start

rank, device = start()
groups = [dist.new_group(), dist.new_group()]
for step in range(4):
    for group in reversed(groups) if (rank, step) == (3, 2) else groups:
        dist.all_reduce(torch.ones(4, device=device), group=group)
finish()
