"""Counts how often seeded real jobs get the right straggler, and how often healthy ones get any.

A faulty job has one rank that is slowed by 20% to 100%, in one part of the step, from a step of its own. It counts as
right if the first straggler that is printed has that rank and part, within 30 steps or 10 s, whichever is longer.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import watched
from tests.support.harness import SCENARIOS, forked
from tests.support.slow_jobs import PARTS, SLOW_JOB

HEALTHY_SECONDS = 20
AT_ONCE = 4  # The jobs mostly sleep. Their start-ups give each other some noise.
_NAMED = re.compile(r"nccl-doctor: (?:rank (\d+)|host) .* each step (?:up to )?([\d.]+) times as long: (.*)")


class Named(NamedTuple):
    rank: int
    slowdown: float
    where: str
    after: float
    """Seconds since the delay began."""


def run(ranks: int, arguments: list[object], stop_when_named: bool) -> list[Named]:
    """Returns the stragglers in the order in which they were printed."""
    with tempfile.TemporaryDirectory() as name:
        stop = Path(name, "stop")
        environment = {**os.environ, "PYTHONPATH": f"{SCENARIOS}:{SCENARIOS.parent}", "SCENARIO_RESUME": str(stop)}
        command = [*watched(Path(name, "run")), *forked(ranks, SLOW_JOB, *map(str, arguments))]
        began, found = time.time(), []
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as job:
            for line in job.stdout or ():
                began = float(line.split()[-1]) if line.startswith("slow from") else began
                if named := _NAMED.search(line.replace("at the job's end: ", "")):
                    found.append(Named(int(named[1] or -1), float(named[2]), named[3], time.time() - began))
                    if stop_when_named:
                        stop.touch()
        if job.returncode or json.loads(Path(name, "run", "verdict.json").read_text())["kind"] != "healthy":
            raise SystemExit(f"the job failed: {arguments}")
        return found


def _job(seed: int) -> tuple[random.Random, int, float, list[object]]:
    draw = random.Random(seed)
    ranks, step = draw.choice((2, 3, 4, 4, 6)), draw.choice((0.05, 0.05, 0.1, 0.2, 0.4))
    return draw, ranks, step, ["--seed", seed, "--step", step, "--jitter", draw.choice((0, 0.05, 0.15))]


def faulty(seed: int) -> tuple[float, float] | None:
    """If the job came out right: the share of the allowed time that it took, and the slowdown's relative error."""
    draw, ranks, step, arguments = _job(seed)
    slow, part, first = draw.randrange(ranks), list(PARTS)[seed % len(PARTS)], draw.choice((0, 15, 40))
    step += 0.005  # The loader's sleep, and torch's own work.
    slowdown = draw.choice((1.2, 1.2, 1.3, 1.5, 2.0))
    allowed = max(10.0, 30 * step * slowdown)
    arguments += ["--slow", slow, "--part", part, "--delay", step * (slowdown - 1), "--first", first]
    found = run(ranks, [*arguments, "--steps", first + int(1.5 * allowed / step / slowdown)], stop_when_named=True)
    if found and found[0].rank == slow and PARTS[part] in found[0].where and found[0].after <= allowed:
        return found[0].after / allowed, abs(found[0].slowdown / slowdown - 1)
    print(f"seed {seed}: {ranks} ranks, {' '.join(map(str, arguments))}: {found[:1] or 'nobody'}", flush=True)
    return None


def healthy(seed: int) -> bool:
    """Whether nobody was named."""
    draw, ranks, step, arguments = _job(1000 + seed)
    one = ["--slow", draw.randrange(ranks), "--part", draw.choice(list(PARTS))]
    arguments += [
        [],
        [*one, "--delay", 3 * step, "--last", 10],  # Warm-up
        [*one, "--delay", 4, "--first", 30, "--last", 31],  # One long pause, as for a recompilation
        ["--slow", 0, "--part", "code", "--delay", 4 * step, "--every", draw.choice((10, 20))],  # Logging
        ["--moving", "--part", draw.choice(("loader", "gc", "forward")), "--delay", step / 2],
        [*one, "--delay", step / 25],  # Too small to matter
    ][seed % 6]
    found = run(ranks, [*arguments, "--steps", max(60, int(HEALTHY_SECONDS / step))], stop_when_named=False)
    if found:
        print(f"healthy seed {seed}: {ranks} ranks, {' '.join(map(str, arguments))}: {found[0]}", flush=True)
    return not found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=50)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.count)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        right = [found for found in pool.map(faulty, seeds) if found]
        print(f"slowed by 20% or more: {len(right)} of {len(seeds)} named first, with the right part, in time")
        if right:
            took, error = (statistics.median(values) for values in zip(*right, strict=True))
            print(
                f"  the median takes {took:.2f} of the time allowed, and its slowdown is off by {error:.1%}", flush=True
            )
        print(f"healthy: {len(seeds) - sum(pool.map(healthy, seeds))} of {len(seeds)} have a rank named")


if __name__ == "__main__":
    main()
