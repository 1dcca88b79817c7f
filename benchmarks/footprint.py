"""Measures the CPU, memory and disk that nccl-doctor takes on a node of eight ranks, and whether they grow."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.measure import watched

RANKS = 8
HEALTHY_FOR = 30
STALLS = 15
# Rank 0 reads commands from its stdin, and answers each one when all ranks have carried it out.
JOB = f"""
import os, sys, time, torch, torch.distributed as dist
rank = next((rank for rank in range(1, {RANKS}) if os.fork() == 0), 0)
dist.init_process_group("gloo", init_method="file://" + sys.argv[1], rank=rank, world_size={RANKS})
alone, tensor = dist.new_group([0]), torch.ones(4)
while True:
    order = [input().split() if rank == 0 else None]
    dist.broadcast_object_list(order)
    what, count = order[0][0], int(order[0][1])
    for _ in range(count):
        if what == "step":
            time.sleep(0.05)
            dist.all_reduce(tensor)
        elif rank == 0:
            dist.all_reduce(tensor, group=alone)
    dist.barrier()
    if what == "end":
        os._exit(0)
    rank == 0 and print(os.getpid(), os.environ["NCCL_DOCTOR_LOCAL"], flush=True)
"""


def cpu_seconds(process: psutil.Process) -> float:
    """The CPU time from the scheduler's statistics, since clock ticks are too coarse."""
    files = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def disk(*folders: Path) -> int:
    total = 0
    for folder, _, names in (found for top in folders for found in os.walk(top)):
        total += sum(os.path.getsize(os.path.join(folder, name)) for name in names if not name.endswith(".new"))
    return total


def measure(run: Path, launcher: psutil.Process, order: Callable[[str], list[str]]) -> None:
    pid, local = order("step 100")
    agent = psutil.Process(int(Path(local, "agent.lock").read_text()))
    processes = {"agent": agent, "launcher": launcher, "rank 0": psutil.Process(int(pid))}

    def sizes() -> dict[str, int]:
        return {name: p.memory_info().rss for name, p in processes.items()} | {"disk": disk(run, Path(local))}

    def compare(what: str, before: dict[str, int]) -> None:
        parts = (f"{name} {size / 2**20:.1f} MiB ({size / before[name]:.2f} times)" for name, size in sizes().items())
        print(f"{what}: {', '.join(parts)}", flush=True)

    def stall(times: int) -> None:
        for _ in range(times):
            for kind in ("missing-rank", "healthy"):
                while not (verdict := run / "verdict.json").exists() or json.loads(verdict.read_text())["kind"] != kind:
                    order("step 2") if kind == "healthy" else time.sleep(0.1)

    began, used = time.monotonic(), [cpu_seconds(agent), cpu_seconds(launcher)]
    order(f"step {HEALTHY_FOR * 20}")
    for name, before in zip(("agent", "launcher"), used, strict=True):
        share = (cpu_seconds(processes[name]) - before) / (time.monotonic() - began)
        print(f"healthy, {name}: {share:.2%} of a core, {sizes()[name] / 2**20:.0f} MiB", flush=True)
    stall(3)
    order("call 50000")
    for _ in range(2):
        first = sizes()
        order("call 1000000")
        compare("after a million more calls", first)
    for _ in range(2):
        first = sizes()
        stall(STALLS)
        compare(f"after {STALLS} more stalls", first)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        run = Path(directory, "run")
        doctor = watched(run, "--stall-after", "2")
        command = [*doctor, sys.executable, "-c", JOB, os.path.join(directory, "store")]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True) as job:

            def order(text: str) -> list[str]:
                assert job.stdin is not None and job.stdout is not None
                print(text, file=job.stdin, flush=True)
                return job.stdout.readline().split()

            measure(run, psutil.Process(job.pid), order)
            order("end 0")


if __name__ == "__main__":
    main()
