"""Rank 2 has more batches, and the others exit. On gloo it is rank 2 that raises.

kind: uneven-steps
culprits: 2
at: model(torch.randn(4, 8, device=device)).sum().backward()
"""

import torch
import torch.distributed as dist
from common import start
from torch.nn.parallel import DistributedDataParallel

rank, device = start()
model = DistributedDataParallel(torch.nn.Linear(8, 2).to(device))

for _ in range(8 if rank == 2 else 4):
    model(torch.randn(4, 8, device=device)).sum().backward()

dist.destroy_process_group()
