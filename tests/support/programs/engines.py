"""Each of two ranks starts an engine of two processes, in the way that the last argument names."""

import multiprocessing
import os
import subprocess
import sys

import torch
import torch.distributed as dist
from common import finish, start


def engine(owner, rank):
    if dist.is_initialized():  # A forked child must forget its parent's world. Destroying it would wait for threads.
        engine.inherited = dist.group.WORLD
        dist.distributed_c10d._world = dist.distributed_c10d._World()
        dist.distributed_c10d._update_default_pg(None)
        dist.distributed_c10d._world.pg_names.clear()
        dist.distributed_c10d._world.group_count = 0
        torch._C._distributed_c10d._unregister_all_process_groups()
    dist.init_process_group("gloo", f"file://{os.getcwd()}/engine{owner}", rank=rank, world_size=2)
    for _ in range(3 + owner):
        dist.all_reduce(torch.ones(1))
    dist.barrier()


def by_multiprocessing(method, owner):
    workers = [multiprocessing.get_context(method).Process(target=engine, args=(owner, rank)) for rank in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0


def main(way):
    start()
    rank = dist.get_rank()
    # From here on, nothing may need the run directory's probe.
    dist.barrier()
    if rank == 0:
        os.rename("run/probe", "run/away")
    dist.barrier()
    if way == "subprocess":
        subprocess.run([sys.executable, __file__, "server", str(rank)], check=True)
    else:
        by_multiprocessing(way, rank)
    dist.barrier()
    if rank == 0:
        os.rename("run/away", "run/probe")
    finish()


if __name__ == "__main__":
    if sys.argv[1] == "server":
        by_multiprocessing("fork", int(sys.argv[2]))
    else:
        main(sys.argv[-1])
