"""Usage: fork_ranks.py RANKS SCRIPT. Runs a script written for torchrun in forked processes."""

import os
import runpy
import socket
import sys
from pathlib import Path

import torch.multiprocessing


def main(rank, script):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    runpy.run_path(script, run_name="__main__")


ranks, script = sys.argv[1:]
if any(word in Path(script).read_text() for word in ("DistributedDataParallel", "fully_shard", "compile")):
    import torch._dynamo
    import torch.distributed.fsdp

with socket.create_server(("127.0.0.1", 0)) as server:
    port = server.getsockname()[1]
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=ranks)
torch.multiprocessing.start_processes(main, (script,), int(ranks), start_method="fork")
