"""Measures what the probe adds to the cheapest collective and to a DDP step, beside TORCH_DISTRIBUTED_DEBUG=DETAIL.

The three jobs (bare, probed and DETAIL) run side by side and take short turns, so that noise on the machine affects
them alike.
"""

import math
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from typing import NamedTuple

from benchmarks.measure import watched
from tests.system.nccl.stacks import Stack

START = """
import sys, time, torch, torch.distributed as dist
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


class Times(NamedTuple):
    bare: float
    watched: float
    detail: float


def turns(body: str, repeats: int, count: int, stack: Stack | None = None) -> list[Times]:
    """Starts the three jobs, and returns their seconds per `once()` in each of `count` turns.

    They run on gloo or, given a `stack`, on its NCCL backend.
    """
    job = [sys.executable, "-c", START + body + TURNS]
    if stack is not None:
        job = stack.command([stack.python, "-c", START.replace("gloo", "nccl") + body + TURNS])
    with ExitStack() as exits:
        doctor = watched(exits.enter_context(tempfile.TemporaryDirectory()))
        ways = [(job, {}), ([*doctor, *job], {}), (job, {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"})]
        jobs = [
            exits.enter_context(
                subprocess.Popen(
                    command, env=os.environ | extra, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
                )
            )
            for command, extra in ways
        ]

        def turn(at: int) -> float:
            process = jobs[at]
            assert process.stdin is not None and process.stdout is not None
            with suppress(BrokenPipeError):
                os.write(process.stdin.fileno(), b"%d\n" % repeats)
            answer = process.stdout.readline()
            return float(answer) if answer or at != 2 else math.nan  # DETAIL may crash in DDP's constructor.

        found = []
        for number in range(-3, count):  # The first three warm up.
            times = {at % 3: turn(at % 3) for at in range(number, number + 3)}
            if number >= 0:
                found.append(Times(times[0], times[1], times[2]))
        return found


def ratios(body: str, repeats: int, count: int, starts: int, stack: Stack | None = None) -> tuple[float, str]:
    """The bare job's time, and the median ratios of the other two jobs' times to it."""
    runs = [turns(body, repeats, count, stack) for _ in range(starts)]
    medians = sorted(statistics.median(t.watched / t.bare for t in run) for run in runs)
    detail = statistics.median(t.detail / t.bare for run in runs for t in run)
    added = statistics.median(t.watched - t.bare for run in runs for t in run)
    text = (
        f"watched {statistics.median(medians):.3f} times ({medians[0]:.3f} to {medians[-1]:.3f} over {starts} starts), "
        f"or {added * 1e6:.0f} us more; " + ("DETAIL crashes" if math.isnan(detail) else f"DETAIL {detail:.3f} times")
    )
    return statistics.median(t.bare for run in runs for t in run), text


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
    while (step := min(t.bare for t in turns(DDP.format(rows=rows), 1, 30))) < SHORTEST_STEP:
        rows = int(rows * 1.05 * SHORTEST_STEP / step)
    bare, text = ratios(DDP.format(rows=rows), 1, 80, 5)
    print(f"DDP step: {bare * 1e3:.0f} ms bare; {text}")


if __name__ == "__main__":
    main()
