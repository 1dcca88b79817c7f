"""One collective is called from different lines, and one rank is late for it.

kind: healthy
slow: 3
"""

import torch
import torch.distributed as dist
from common import finish, pause, start

rank, device = start()
settings = [None]
if rank == 0:
    dist.broadcast_object_list([{"lr": 0.1}], src=0)
else:
    dist.broadcast_object_list(settings, src=0)

if rank == 3:
    pause()
    dist.all_reduce(torch.ones(4, device=device))
elif rank == 0:
    dist.all_reduce(torch.ones(2, 2, device=device))
else:
    dist.all_reduce(torch.zeros(4, device=device))
finish()
