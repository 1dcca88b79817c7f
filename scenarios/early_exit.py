"""Rank 3 decides alone that training has converged, and exits with status 0.

kind: rank-died
culprits: 3
at: sys.exit(0)
"""

import sys

import torch
import torch.distributed as dist
from common import finish, start

rank, device = start()
for step in range(5):
    if (rank, step) == (3, 2):
        sys.exit(0)
    dist.all_reduce(torch.ones(4, device=device))
finish()
