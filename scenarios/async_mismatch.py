"""Work is queued with async_op=True and waited for much later. Rank 2 queued a different operation.

kind: collective-mismatch
culprits: 2
at: pending.append(dist.broadcast(bucket, src=0, async_op=True))
"""

import torch
import torch.distributed as dist
from common import finish, start

rank, device = start()
buckets = [torch.ones(256, device=device) for _ in range(6)]
pending = []
for number, bucket in enumerate(buckets):
    if (rank, number) == (2, 3):
        pending.append(dist.broadcast(bucket, src=0, async_op=True))
    else:
        pending.append(dist.all_reduce(bucket, async_op=True))

activations = torch.randn(64, 64, device=device).matrix_power(3)
for work in pending:
    work.wait()
finish()
