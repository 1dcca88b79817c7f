"""Rank 3 broadcasts where the others all_reduce.

kind: collective-mismatch
culprits: 3
at: dist.broadcast(value, src=0)
"""

import torch
import torch.distributed as dist
from common import finish, start

rank, device = start()
value = torch.ones(16, device=device)
dist.all_reduce(value)
if rank == 3:
    dist.broadcast(value, src=0)
else:
    dist.all_reduce(value)
print(value.sum().item())
finish()
