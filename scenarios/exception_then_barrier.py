"""One of two ranks raises, and its `finally` block waits in a barrier. The traceback never shows.

ranks: 2
kind: collective-mismatch
culprits: 1
says: raised KeyError ('labels') at exception_then_barrier.py:18, and is now in a `finally` block
at: labels = batch["labels"]
"""

import torch
import torch.distributed as dist
from common import start

rank, device = start()
try:
    for step in range(5):
        batch = {} if (rank, step) == (1, 2) else {"labels": torch.ones(4, device=device)}
        labels = batch["labels"]
        dist.all_reduce(labels)
        labels.sum().item()
finally:
    dist.barrier()
