"""Measures the seconds from the start of a stall to verdict.json, with default flags. The targets are 3 s and 30 s."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import watched

JOB = """
import pathlib, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 2:
    pathlib.Path(sys.argv[1]).touch()
    time.sleep(3600) if sys.argv[2] == "absent" else dist.all_reduce(torch.ones(1))
dist.barrier()
"""


def measure(fault: str) -> float:
    with tempfile.TemporaryDirectory() as name:
        script, formed, run = (Path(name, part) for part in ("job.py", "formed", "run"))
        script.write_text(JOB)
        doctor = watched(run, "--kill-after", "0")
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr",
            "127.0.0.1",
        ]
        subprocess.run([*doctor, *torchrun, "--nproc-per-node", "4", script, formed, fault], capture_output=True)
        return (run / "verdict.json").stat().st_mtime - formed.stat().st_mtime


def main() -> None:
    for fault, target in (("deadlock", 3), ("absent", 30)):
        seconds = sorted(measure(fault) for _ in range(7 if fault == "deadlock" else 1))
        middle = statistics.median(seconds)
        print(
            f"{fault}: verdict after {middle:.1f} s (at most {seconds[-1]:.1f} s), {middle / target:.2f} of {target} s"
        )


if __name__ == "__main__":
    main()
