"""A metric synchronises inside compute(), and only rank 0 asks for it.

kind: collective-mismatch
culprits: 0
at: dist.all_gather_object(everyone, self.hits)
"""

import torch
import torch.distributed as dist
from common import finish, start


class Accuracy:
    def __init__(self):
        self.hits = []

    def compute(self):
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, self.hits)
        return sum(map(sum, everyone)) / sum(map(len, everyone))


rank, device = start()
accuracy = Accuracy()
for _ in range(3):
    dist.all_reduce(torch.ones(4, device=device))
    accuracy.hits.append(True)
if rank == 0:
    print(accuracy.compute())
finish()
