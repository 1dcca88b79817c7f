"""In a pipeline, stage 1 sends to stage 3 in place of stage 2.

kind: p2p-mismatch
culprits: 1
at: dist.send(activations, dst=3 if rank == 1 else rank + 1)
"""

import torch
import torch.distributed as dist
from common import finish, start

rank, device = start()
activations = torch.ones(8_000_000, device=device)
if rank > 0:
    dist.recv(activations, src=rank - 1)
if rank < 3:
    dist.send(activations, dst=3 if rank == 1 else rank + 1)
finish()
