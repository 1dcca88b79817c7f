"""On rank 2 the statistics have become float64.

kind: collective-mismatch
culprits: 2
says: different dtype
at: dist.all_reduce(statistics)
"""

import torch
import torch.distributed as dist
from common import finish, start

rank, device = start()
dist.barrier()
statistics = torch.ones(1024, device=device, dtype=torch.float64 if rank == 2 else torch.float32)
dist.all_reduce(statistics)
finish()
