"""`nccl-doctor run`: sets up, starts the job, and hands it to a Watch."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ..capture.exits import proc_stat
from ..errors import DoctorError
from ..probe.node import ensure_agent
from . import workspace
from .agents import Agents
from .environment import job_environment
from .job import JobProcesses, adopt_orphans
from .signals import Signals
from .watch import Watch
from .watchdog import Policy


def run(command: list[str], directory: Path | None, policy: Policy, grace: float | None) -> int:
    """Returns the exit status for the shell."""
    if sys.platform != "linux":
        raise DoctorError("`run` needs Linux. `analyze` works anywhere.")
    if shutil.which(command[0]) is None and not os.path.exists(command[0]):
        raise DoctorError(f"cannot run {command[0]}: command not found", 127)
    run_dir = workspace.create(directory)
    try:
        local = Path(tempfile.mkdtemp(prefix="nccl-doctor-"))
        # Started before orphans are adopted, so that the agent does not count as part of the job.
        agent = ensure_agent(str(local), [*workspace.agent_command(run_dir), str(local), str(os.getpid())])
    except (OSError, subprocess.SubprocessError) as error:
        raise DoctorError(f"cannot start the node agent: {error}") from error
    adopt_orphans()
    agents = Agents(run_dir)
    signals = Signals()
    try:
        job = JobProcesses(command, job_environment(os.environ, run_dir, local), lambda: {*signals.pids, agent or 0})
        return Watch(run_dir, job, agents, signals, policy, grace).until_done()
    finally:
        signals.close()
        _dismiss(agent, local)


def _dismiss(agent: int | None, local: Path) -> None:
    """The agent ends when told to close, or when its directory goes. Nothing of ours outlives the run."""
    shutil.rmtree(local, ignore_errors=True)
    deadline = time.monotonic() + 2
    while agent and (stat := proc_stat(agent)) and stat.state not in "ZX" and time.monotonic() < deadline:
        time.sleep(0.01)
