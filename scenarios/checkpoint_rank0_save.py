"""Under FSDP2, rank 0 alone saves with torch.distributed.checkpoint, as it would with torch.save.

kind: collective-mismatch
culprits: 0
says: each writes its own shards
at: dcp.save(state, checkpoint_id="nccl-doctor-runs/checkpoint")
phase: distributed.checkpoint: saving
fixed: --fixed
"""

import torch
import torch.distributed.checkpoint as dcp
from common import FIXED, finish, start
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import fully_shard

rank, device = start()
model = fully_shard(torch.nn.Linear(8, 4).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(5):
    optimizer.zero_grad()
    model(torch.ones(4, 8, device=device)).sum().backward()
    optimizer.step()

state = get_model_state_dict(model)
if rank == 0 or FIXED:
    dcp.save(state, checkpoint_id="nccl-doctor-runs/checkpoint")
finish()
