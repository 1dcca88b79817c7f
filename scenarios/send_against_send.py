"""Both ranks send before they receive. They are equally wrong, so neither is named.

ranks: 2
kind: p2p-mismatch
suspects: 0 1
at: dist.send(halo, dst=1 - rank)
"""

import torch
import torch.distributed as dist
from common import finish, start

rank, device = start()
halo = torch.ones(8_000_000, device=device)  # Too large for NCCL to buffer.
dist.send(halo, dst=1 - rank)
dist.recv(halo, src=1 - rank)
finish()
