"""Rank 0 evaluates through the DDP wrapper, whose forward pass broadcasts BatchNorm's buffers.

kind: collective-mismatch
culprits: 0
at: print(model(torch.randn(4, 8, device=device)).mean().item())
"""

import torch
from common import finish, start
from torch.nn.parallel import DistributedDataParallel

rank, device = start()
layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
model = DistributedDataParallel(layers.to(device))

for _ in range(3):
    model(torch.randn(4, 8, device=device)).sum().backward()

if rank == 0:
    with torch.no_grad():
        print(model(torch.randn(4, 8, device=device)).mean().item())
finish()
