"""Stage 2 is slow on one microbatch. The stages before and after it sit idle in send and recv.

kind: healthy
slow: 2
"""

import torch
import torch.distributed as dist
from common import finish, pause, start

rank, device = start()
activations = torch.ones(1024, device=device)
for microbatch in range(4):
    if rank > 0:
        dist.recv(activations, src=rank - 1)
    if (rank, microbatch) == (2, 1):
        pause()
    if rank < 3:
        dist.send(activations, dst=rank + 1)
finish()
