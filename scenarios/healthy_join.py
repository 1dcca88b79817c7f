"""Uneven inputs, handled by join(). Rank 2 is also slow on one of its extra batches.

kind: healthy
slow: 2
"""

import torch
from common import finish, pause, start
from torch.nn.parallel import DistributedDataParallel

rank, device = start()
model = DistributedDataParallel(torch.nn.Linear(8, 2).to(device))
with model.join():
    for step in range(8 if rank == 2 else 4):
        if step == 6:
            pause()
        model(torch.randn(4, 8, device=device)).sum().backward()
finish()
