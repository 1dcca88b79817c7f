"""In a 2 x 2 mesh rank 3 stops. Rank 2 waits for it, and the stall spreads to all.

kind: missing-rank
culprits: 3
at: time.sleep(3600)
"""

import time

import torch
import torch.distributed as dist
from common import finish, start
from torch.distributed.device_mesh import init_device_mesh

rank, device = start()
mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
for step in range(5):
    if (rank, step) == (3, 2):
        time.sleep(3600)
    dist.all_reduce(torch.ones(4, device=device), group=mesh.get_group("tp"))
    dist.all_reduce(torch.ones(8, device=device), group=mesh.get_group("dp"))
finish()
