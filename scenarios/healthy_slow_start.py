"""Rank 1 takes long to prepare its data before it joins.

kind: healthy
slow: 1
"""

import os

import torch
import torch.distributed as dist
from common import finish, pause, start

if os.environ["RANK"] == "1":
    pause()
rank, device = start()
dist.all_reduce(torch.ones(4, device=device))
finish()
