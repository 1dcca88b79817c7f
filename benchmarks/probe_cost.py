"""Measures what the probe adds to the cheapest collective and to a DDP step.

For comparison it measures TORCH_DISTRIBUTED_DEBUG=DETAIL, and the least that each way of getting from a call into
Python can cost, with callbacks that do nothing. The jobs run side by side and take short turns, so that noise on the
machine affects them alike.
"""

import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress

from benchmarks.measure import watched
from tests.system.nccl.stacks import Stack

START = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
"""
TURNS = """
for line in sys.stdin:
    began = time.perf_counter()
    for _ in range(int(line)):
        once()
    print((time.perf_counter() - began) / int(line), flush=True)
dist.destroy_process_group()
"""
ALL_REDUCE = """
tensor = torch.ones(4)
def once():
    dist.all_reduce(tensor)
"""
DDP = """
layers = [torch.nn.Linear(512, 512) for _ in range(8)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-6), torch.ones({rows}, 512)
def once():
    optimizer.zero_grad()
    model(batch).mean().backward()
    optimizer.step()
"""
SHORTEST_STEP = 0.05
EMPTY_KERNEL = """
below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
redispatch = torch.ops.c10d.allreduce_.default._handle.redispatch_boxed
library = torch.library.Library("c10d", "IMPL")
library.impl("allreduce_", lambda keys, *args: redispatch(keys & below, *args), "BackendSelect", with_keyset=True)
"""
EMPTY_HOOKS = """
if not hasattr(dist.group.WORLD, "register_pre_hook"):
    os._exit(0)
dist.group.WORLD.register_pre_hook(99, lambda args: None)
dist.group.WORLD.register_post_hook(99, lambda args: None)
"""
WAYS = {"bare": "", "watched": "", "an empty kernel": EMPTY_KERNEL, "empty hooks": EMPTY_HOOKS, "DETAIL": ""}
MAY_END = ("empty hooks", "DETAIL")  # Older torch has no hooks, and DETAIL may crash in DDP's constructor.


def turns(body: str, repeats: int, count: int, stack: Stack | None = None) -> list[dict[str, float]]:
    """Starts a job for each way, and returns their seconds per `once()` in each of `count` turns.

    They run on gloo or, given a `stack`, on its NCCL backend.
    """
    with ExitStack() as exits:

        def start(way: str) -> subprocess.Popen[str]:
            program = START + WAYS[way] + body + TURNS
            command = [sys.executable, "-c", program]
            if stack is not None:
                command = stack.command([stack.python, "-c", program.replace("gloo", "nccl")])
            if way == "watched":
                command = [*watched(exits.enter_context(tempfile.TemporaryDirectory())), *command]
            environment = os.environ | ({"TORCH_DISTRIBUTED_DEBUG": way} if way == "DETAIL" else {})
            pipe = subprocess.PIPE
            return exits.enter_context(subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True))

        def turn(way: str) -> float:
            process = jobs[way]
            assert process.stdin is not None and process.stdout is not None
            with suppress(BrokenPipeError):
                os.write(process.stdin.fileno(), b"%d\n" % repeats)
            answer = process.stdout.readline()
            return math.nan if way in MAY_END and not answer else float(answer)

        jobs = {way: start(way) for way in WAYS}
        draw = random.Random(0)
        found = [{way: turn(way) for way in draw.sample(list(WAYS), len(WAYS))} for _ in range(3 + count)]
        return found[3:]  # The first three warm up.


def ratios(body: str, repeats: int, count: int, starts: int, stack: Stack | None = None) -> tuple[float, str]:
    """The bare job's time, and the median ratios of the other jobs' times to it."""
    runs = [turns(body, repeats, count, stack) for _ in range(starts)]
    every = [times for run in runs for times in run]

    def ratio(way: str, among: list[dict[str, float]]) -> float:
        return statistics.median(times[way] / times["bare"] for times in among)

    medians = sorted(ratio("watched", run) for run in runs)
    added = statistics.median(times["watched"] - times["bare"] for times in every)
    others = (f"{way} {ratio(way, every):.3f} times" for way in list(WAYS)[2:] if not math.isnan(every[0][way]))
    text = (
        f"watched {ratio('watched', every):.3f} times ({medians[0]:.3f} to {medians[-1]:.3f} over {starts} starts), "
        f"or {added * 1e6:.0f} us more; {'; '.join(others)}"
    )
    return statistics.median(times["bare"] for times in every), text


def main() -> None:
    bare, text = ratios(ALL_REDUCE, 500, 30, 5)
    print(f"all_reduce of 4 floats: {bare * 1e6:.0f} us bare; {text}", flush=True)
    # Waking gloo's thread on another core is most of the bare call, and varies with the machine. Running on one core
    # leaves that out.
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    bare, text = ratios(ALL_REDUCE, 500, 30, 5)
    os.sched_setaffinity(0, cores)
    print(f"the same on one core: {bare * 1e6:.0f} us bare; {text}", flush=True)
    rows = 256
    while (step := min(times["bare"] for times in turns(DDP.format(rows=rows), 1, 30))) < SHORTEST_STEP:
        rows = int(rows * 1.05 * SHORTEST_STEP / step)
    bare, text = ratios(DDP.format(rows=rows), 1, 120, 5)
    print(f"DDP step: {bare * 1e3:.0f} ms bare; {text}")


if __name__ == "__main__":
    main()
