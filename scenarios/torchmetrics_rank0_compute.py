"""Rank 0 alone computes a torchmetrics metric, which gathers the metric's state from every rank.

needs: torchmetrics
"""

import torch
from common import FIXED, finish, start
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import MeanMetric

rank, device = start()
model = DistributedDataParallel(torch.nn.Linear(8, 2).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
mean_loss = MeanMetric().to(device)

for step in range(6):
    optimizer.zero_grad()
    loss = model(torch.ones(4, 8, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    mean_loss.update(loss.detach())
    if step == 3 and (rank == 0 or FIXED):
        print(mean_loss.compute())
finish()
