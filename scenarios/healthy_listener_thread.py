"""A thread on each rank waits all along for a stop message, while rank 1 is slow once.

ranks: 2
kind: healthy
slow: 1
"""

import threading

import torch
import torch.distributed as dist
from common import finish, pause, start

rank, device = start()
control = dist.new_group(backend="gloo")
listener = threading.Thread(target=dist.recv, args=(torch.zeros(1), 1 - rank, control))
listener.start()
for step in range(4):
    if (rank, step) == (1, 2):
        pause()
    dist.all_reduce(torch.ones(4, device=device))
dist.send(torch.zeros(1), 1 - rank, control)
listener.join()
finish()
