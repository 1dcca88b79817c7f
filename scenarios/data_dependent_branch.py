"""Each rank decides from its own data whether to rescale, and rescaling is a collective.

kind: collective-mismatch
culprits: 1
at: dist.all_gather(norms, gradients.norm())
"""

import torch
import torch.distributed as dist
from common import finish, start

rank, device = start()
for step in range(6):
    gradients = torch.full((32,), 1e6 if (rank, step) == (1, 4) else 1.0, device=device)
    if gradients.norm() > 1e3:
        norms = [torch.zeros((), device=device) for _ in range(dist.get_world_size())]
        dist.all_gather(norms, gradients.norm())
    dist.all_reduce(gradients)
finish()
