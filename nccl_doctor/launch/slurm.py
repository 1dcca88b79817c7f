"""The few things that are asked of Slurm itself."""

import os
import re
import subprocess
from collections.abc import Collection, Mapping, Sequence

from ..errors import DoctorError
from . import cluster

TIMEOUT = 20.0


def step(job: str, nodes: int, *command: str) -> list[str]:
    """A step of our own beside the job's, with one task per node. `command` may begin with more options."""
    return [
        "srun", "--overlap", f"--jobid={job}", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1",
        "--cpus-per-task=1", "--job-name=nccl-doctor", "--kill-on-bad-exit=0", "--wait=0", "--mpi=none", "--chdir=/",
        "--export=ALL", *command,
    ]  # fmt: skip


def outside(environment: Mapping[str, str]) -> dict[str, str]:
    """Inside an allocation, srun would take that one's settings for such a step's."""
    unwanted = re.compile(r"(SLURM_(?!CONF)|SRUN_|PYTHONPATH|PYTHONSAFEPATH)")
    return {name: value for name, value in environment.items() if not unwanted.match(name)}


def call(*command: str, timeout: float = TIMEOUT, environment: Mapping[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=timeout, env=environment
        )
    except FileNotFoundError as error:
        raise DoctorError(f"{command[0]} is not installed here, or not on PATH") from error
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DoctorError(f"{command[0]} failed: {error}") from error
    if done.returncode:
        raise DoctorError(f"{command[0]} failed: {done.stderr.strip() or f'status {done.returncode}'}")
    return done.stdout


def cancel(steps: Collection[str], command: Sequence[str]) -> str:
    """Ends the steps that our srun started, and their job only if that srun made it. Gives any problem."""
    words = cluster.words_of(command)
    if not steps or not any(os.path.basename(word) == "srun" for word in words):
        return ""
    borrowed = "SLURM_JOB_ID" in os.environ or "SLURM_JOBID" in os.environ or cluster.option(words, "--jobid")
    try:
        call("scancel", "--quiet", *sorted({one if borrowed else one.partition(".")[0] for one in steps}))
    except DoctorError as error:
        return f"the allocation may still be held: {error}"
    return ""
