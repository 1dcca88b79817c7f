"""Under FSDP, rank 1 drops a layer at random, and with it the layer's all_gather.

kind: collective-mismatch
culprits: 1
at: dist.barrier()
"""

import torch
import torch.distributed as dist
from common import finish, start
from torch.distributed.fsdp import fully_shard

rank, device = start()
layers = [torch.nn.Linear(8, 8).to(device) for _ in range(2)]
for layer in layers:
    fully_shard(layer)

for step in range(5):
    hidden = torch.ones(4, 8, device=device)
    for layer in layers[:1] if (rank, step) == (1, 3) else layers:
        hidden = layer(hidden)
    dist.barrier()
    hidden.sum().backward()
finish()
