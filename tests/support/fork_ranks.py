"""Usage: fork_ranks.py RANKS SCRIPT [ARGUMENT...]. Runs a script written for torchrun in forked processes."""

import importlib
import os
import re
import runpy
import socket
import sys
from pathlib import Path

import torch.multiprocessing


def main(rank, script):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    # The script's variables are kept alive: torch can deadlock if DDP's reducer is freed just after its gloo group was
    # destroyed.
    main.variables = runpy.run_path(script, run_name="__main__")


ranks, script = sys.argv[1:3]
source = Path(script).read_text()
if any(word in source for word in ("DistributedDataParallel", "fully_shard", "compile", "optim", "parallelize")):
    import torch._dynamo
    import torch.distributed.fsdp
for name in re.findall(r"^needs: (deepspeed|accelerate)$", source, re.MULTILINE):
    importlib.import_module(name)
# These packages import their parts on first use, which takes much longer than a scenario's own work.
for statement in re.findall(r"^(?:from|import) (?:(?:tiny_)?transformers|trl|torchmetrics) .*$", source, re.MULTILINE):
    exec(statement)

with socket.create_server(("127.0.0.1", 0)) as server:
    port = server.getsockname()[1]
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
torch.multiprocessing.start_processes(main, (script,), int(ranks), start_method="fork")
