"""Rank 3 raises, and its clean-up joins a thread that never ends.

kind: missing-rank
culprits: 3
says: ZeroDivisionError
at: uploader.join()
"""

import threading

import torch.distributed as dist
from common import finish, start

rank, device = start()
done = threading.Event()
uploader = threading.Thread(target=done.wait)
uploader.start()
try:
    for step in range(5):
        dist.barrier()
        mean = 1 / (0 if (rank, step) == (3, 2) else 4)
    done.set()
finally:
    uploader.join()
finish()
