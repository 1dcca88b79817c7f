"""Rank 2's shard has 8 batches and the others' have 4. They go on to a barrier.

kind: uneven-steps
culprits: 2
says: DataLoader has 8 batches
at: loss.backward()
"""

import torch
import torch.distributed as dist
from common import start
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

rank, device = start()
model = DistributedDataParallel(torch.nn.Linear(8, 9).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
shard = torch.randn(32 if rank == 2 else 16, 8)

for batch in DataLoader(shard, batch_size=4):
    optimizer.zero_grad()
    loss = model(batch.to(device)).square().mean()
    loss.backward()
    optimizer.step()

dist.barrier()
dist.destroy_process_group()
