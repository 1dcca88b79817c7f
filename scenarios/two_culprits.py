"""Rank 1 waits on a queue while rank 3 spins.

kind: missing-rank
culprits: 1 3
at: queue.Queue().get()
"""

import queue

import torch
import torch.distributed as dist
from common import finish, start

rank, device = start()
for step in range(5):
    if (rank, step) == (1, 2):
        queue.Queue().get()
    while (rank, step) == (3, 2):
        pass
    dist.all_reduce(torch.ones(4, device=device))
finish()
