"""Rank 1 raises. Its peers raise too, or are stopped by torchrun.

kind: rank-died
culprits: 1
says: IndexError
at: label = classes[7 if (rank, step) == (1, 2) else 0]
"""

import torch
import torch.distributed as dist
from common import finish, start

rank, device = start()
classes = ["cat", "dog"]
for step in range(5):
    label = classes[7 if (rank, step) == (1, 2) else 0]
    dist.all_reduce(torch.ones(4, device=device))
finish()
