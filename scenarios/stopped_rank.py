"""Rank 1 is stopped by a signal.

kind: rank-frozen
culprits: 1
at: os.kill(os.getpid(), signal.SIGSTOP)
"""

import os
import signal

import torch
import torch.distributed as dist
from common import finish, start

rank, device = start()
for step in range(5):
    if (rank, step) == (1, 2):
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.all_reduce(torch.ones(4, device=device))
finish()
