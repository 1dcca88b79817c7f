"""Rank 2 is killed, as by the out-of-memory killer.

kind: rank-died
culprits: 2
says: SIGKILL
at: dist.all_reduce(torch.ones(4, device=device))
"""

import os
import signal

import torch
import torch.distributed as dist
from common import finish, start

rank, device = start()
for step in range(5):
    dist.all_reduce(torch.ones(4, device=device))
    if (rank, step) == (2, 2):
        os.kill(os.getpid(), signal.SIGKILL)
finish()
