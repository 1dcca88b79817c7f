"""The few things that are asked of Slurm itself."""

import os
import subprocess
from collections.abc import Collection, Sequence

from ..errors import DoctorError
from . import cluster

TIMEOUT = 20.0


def call(*command: str) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=TIMEOUT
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
        call("scancel", "--quiet", *sorted({step if borrowed else step.partition(".")[0] for step in steps}))
    except DoctorError as error:
        return f"the allocation may still be held: {error}"
    return ""
