"""Rank 0 sleeps through a short timeout. Its peers raise, and torchrun blames one of them.

kind: missing-rank
culprits: 0
flags: none
at: time.sleep(3600)
"""

import datetime
import time

import torch.distributed as dist
from common import finish, start

rank, device = start()
impatient = dist.new_group(timeout=datetime.timedelta(seconds=8))
for step in range(5):
    if (rank, step) == (0, 2):
        time.sleep(3600)
    dist.barrier(impatient)
finish()
