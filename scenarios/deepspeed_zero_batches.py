"""Under ZeRO, the ranks' shards have 4, 4, 8 and 4 batches. After its loop a rank exits, or calls `barrier` or `mean`.

needs: deepspeed
"""

import sys

import deepspeed
import stand_ins
import torch
import torch.distributed as dist
from common import FIXED, start
from torch.utils.data import DataLoader

stand_ins.for_deepspeed()
rank, device = start()
deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))
zero = {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
shard = torch.randn(32 if rank == 2 and not FIXED else 16, 8)

for batch in DataLoader(shard, batch_size=4):
    loss = engine(batch.to(device)).square().mean()
    engine.backward(loss)
    engine.step()

if "barrier" in sys.argv:
    dist.barrier()
if "mean" in sys.argv:
    dist.all_reduce(loss.detach())
