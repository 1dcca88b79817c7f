"""In a 2 x 2 mesh rank 2 skips one all_reduce. Its partner is the one left alone at the end.

kind: collective-mismatch
culprits: 2
at: dist.all_reduce(torch.ones(8, device=device), group=mesh.get_group("dp"))
"""

import torch
import torch.distributed as dist
from common import finish, start
from torch.distributed.device_mesh import init_device_mesh

rank, device = start()
mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
for step in range(6):
    if (rank, step) != (2, 3):
        dist.all_reduce(torch.ones(4, device=device), group=mesh.get_group("tp"))
    dist.all_reduce(torch.ones(8, device=device), group=mesh.get_group("dp"))
finish()
