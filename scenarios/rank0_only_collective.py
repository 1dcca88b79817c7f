"""Logging code all_reduces the loss, on rank 0 only.

kind: collective-mismatch
culprits: 0
at: dist.all_reduce(loss)
"""

import torch
import torch.distributed as dist
from common import finish, start

rank, device = start()
gradients = torch.ones(64, device=device)

for step in range(6):
    dist.all_reduce(gradients)
    if rank == 0 and step == 3:
        loss = gradients.mean()
        dist.all_reduce(loss)
        print(loss.item())
    dist.barrier()
finish()
