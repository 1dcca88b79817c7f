"""Measures a real leader over 512 simulated launchers on the link, against the same nodes on a shared directory."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.measure import watched
from benchmarks.simulated_launchers import SECRET
from benchmarks.simulated_nodes import CULPRIT, RANKS

NODES = 512
HEALTHY = 20.0
VERDICT_TARGET = 30.0
GIVE_UP_AFTER = 600.0


class Measured(NamedTuple):
    cpu: float
    """The share of a core that the launcher and its link process take while the job is healthy."""
    seconds: float
    work: float
    """The CPU seconds that they take from the stall to the verdict. Other load distorts this less than `seconds`."""
    mib: float


def measure(simulator: str, variables: dict[str, str]) -> Measured:
    # In memory, since one disk would have to do the work of every node's.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        run, stall = Path(name, "run"), Path(name, "stall")
        # Linux divides the CPU between sessions, and the simulated nodes must not use up the leader's share.
        job = ["setsid", sys.executable, "-m", simulator, str(NODES), str(stall)]
        command = [*watched(run, "--kill-after", "0"), *job]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | variables
        ) as process:
            assert process.stdout is not None
            if not process.stdout.readline():
                raise SystemExit(f"{simulator} did not start")
            launcher = psutil.Process(process.pid)
            own = [launcher, *(child for child in launcher.children() if "link_process" in str(child.cmdline()))]
            time.sleep(5)
            before = _cpu_seconds(own)
            time.sleep(HEALTHY)
            healthy = _cpu_seconds(own) - before
            peak, work = 0, 0.0
            stall.touch()
            while not (run / "verdict.json").exists() and process.poll() is None:
                if time.time() - stall.stat().st_mtime > GIVE_UP_AFTER:
                    process.terminate()
                    process.communicate()
                    raise SystemExit(f"no verdict with {simulator}: the load average is {os.getloadavg()[0]:.0f}")
                peak = max(peak, sum(one.memory_info().rss for one in own))
                work = _cpu_seconds(own) - before - healthy
                time.sleep(0.2)
            process.communicate()
        seconds = (run / "verdict.json").stat().st_mtime - stall.stat().st_mtime
        verdict = json.loads((run / "verdict.json").read_text())
    if (verdict["culprits"], verdict["confidence"]) != ([CULPRIT % (NODES * RANKS)], "proven"):
        raise SystemExit(f"wrong verdict: {verdict['summary']}")
    return Measured(healthy / HEALTHY, seconds, work, peak / 2**20)


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def main() -> None:
    shared = measure("benchmarks.simulated_nodes", {})
    with socket.create_server(("127.0.0.1", 0)) as free:
        variables = {"NCCL_DOCTOR_LINK": f"127.0.0.1:{free.getsockname()[1]}", "NCCL_DOCTOR_SECRET": SECRET}
    link = measure("benchmarks.simulated_launchers", variables)
    print(
        f"{NODES} launchers on the link, healthy: the leader takes {link.cpu:.1%} of a core, "
        f"{link.cpu / shared.cpu:.2f} times a shared directory's {shared.cpu:.1%}"
    )
    print(
        f"{NODES * RANKS} ranks, deadlock: proven verdict after {link.seconds:.1f} s, "
        f"{link.seconds / shared.seconds:.2f} times a shared directory's {shared.seconds:.1f} s, "
        f"{link.seconds / VERDICT_TARGET:.2f} of the target"
    )
    print(f"the leader's work for it: {link.work:.1f} CPU s, {link.work / shared.work:.2f} times a shared directory's")
    print(f"the leader's memory: {link.mib:.0f} MiB, {link.mib / shared.mib:.2f} times a shared directory's")
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
