"""Rank 1's last batch is longer. Gloo aborts whichever rank receives too many bytes.

kind: collective-mismatch
culprits: 1
says: different shape
at: dist.all_reduce(scores)
"""

import torch
import torch.distributed as dist
from common import finish, start

rank, device = start()
for step in range(4):
    scores = torch.ones(4096 if (rank, step) == (1, 3) else 1024, device=device)
    dist.all_reduce(scores)
finish()
