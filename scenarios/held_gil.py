"""A regular expression backtracks for ever on rank 2, holding the GIL.

kind: missing-rank
culprits: 2
says: GIL
at: re.fullmatch(r"(a+)+", text)
"""

import re

import torch
import torch.distributed as dist
from common import finish, start

rank, device = start()
for step in range(5):
    text = "a" * 64 + "!" if (rank, step) == (2, 3) else "aaa"
    re.fullmatch(r"(a+)+", text)
    dist.all_reduce(torch.ones(4, device=device))
finish()
