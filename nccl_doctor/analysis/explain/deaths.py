"""What a process's exception or exit status means, and what to do about it."""

import signal

from ... import known_errors
from ...known_errors.table import ENLARGE_SHM, LESS_HOST_MEMORY
from ...model import Failure, Job, Machine, Process
from .. import words
from ..waitgraph.rank_status import exit_status
from .machines import oom_kills

RAY_MEMORY = (
    "Use less host memory on that node, or place fewer actors there. Ray's victim need not be the process that used "
    "most: that node's raylet.out lists the ten largest."
)


def meaning(error: Failure | None) -> str:
    """A clause, or nothing if the table of known errors lacks the exception."""
    known = error and known_errors.of_exception(error)
    return known.meaning if known else ""


def by_its_node(job: Job, process: Process) -> tuple[str, str] | None:
    """Why a signal killed the process, and what to do, if its node shows that."""
    machine = next((machine for machine in job.machines if machine.host == process.host), Machine(""))
    status = exit_status(process)
    if process.killed_for_memory:
        return (
            f"on {process.host}, Ray's memory monitor found {process.killed_for_memory} in use",
            RAY_MEMORY,
        )
    if process.pid in machine.oom_pids or (machine.oom_kills and status == -signal.SIGKILL):
        return f"on {machine.host}, {oom_kills(machine.oom_kills or 1)}", LESS_HOST_MEMORY
    if "/dev/shm" in machine.full and status == -signal.SIGBUS:
        return f"on {machine.host}, /dev/shm is full", ENLARGE_SHM
    return None


def fix(process: Process, error: Failure | None, *, has_victims: bool) -> str:
    if error is None and process.actor is not None and exit_status(process) in (0, 1):
        return "Look for a ray.kill() or exit_actor(), or for a handle of that actor that went out of scope."
    if error is None:
        return _for_exit(exit_status(process), words.host(process))
    if known := known_errors.of_exception(error):
        return known.next_step
    ignore = " Ignore the other ranks' errors, which follow." if has_victims else ""
    return f"Fix that exception; its traceback is in the job's output.{ignore}"


def _for_exit(status: int | None, host: str) -> str:
    if status == -signal.SIGKILL:
        return (
            f"SIGKILL usually comes from the out-of-memory killer: look in dmesg on {host}, "
            "and at the job's memory limit."
        )
    if status == -signal.SIGBUS:
        return (
            f"SIGBUS usually means that shared memory is full: look at `df /dev/shm` on {host}, and in Docker use "
            "--shm-size or --ipc=host. Otherwise, a memory-mapped file was cut short or became unreadable."
        )
    if status is not None and status > 0:
        return "Find out why that rank exited: its own output should say."
    return (
        f"Read the end of its output, and dmesg on {host}. "
        "With PYTHONFAULTHANDLER=1 a native crash prints its Python line."
    )
