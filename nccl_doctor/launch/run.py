"""`nccl-doctor run`: sets up, starts the job, and hands it to a Watch."""

import gc
import os
import shutil
import sys
from pathlib import Path

from ..errors import DoctorError
from . import cluster, kit, workspace
from .agents import Agents
from .console import Console
from .environment import job_environment
from .hook import Hook, HookOptions
from .job import Children, JobProcesses, adopt_orphans
from .lead import Lead
from .monitor import Monitor
from .own_agent import OwnAgent
from .reach import Reach
from .signals import Signals
from .viewer import Viewer
from .watch import Watch
from .watchdog import Policy

NO_HOOK = HookOptions()


def run(
    command: list[str],
    directory: Path | None,
    policy: Policy,
    grace: float | None,
    on_verdict: HookOptions = NO_HOOK,
    job_id: str | None = None,
    tui: bool = False,
) -> int:
    """Returns the exit status for the shell."""
    if sys.platform != "linux":
        raise DoctorError("`run` needs Linux. `analyze` works anywhere.")
    if shutil.which(command[0]) is None and not os.path.exists(command[0]):
        raise DoctorError(f"cannot run {command[0]}: command not found", 127)
    gc.set_threshold(100_000)  # The evidence of a large job is millions of objects, and almost no cycles.
    role = cluster.identify(command, os.environ, job_id)
    run_dir = workspace.create(directory, role, kit.furnish)
    own = OwnAgent(run_dir)  # Started before orphans are adopted, so that it does not count as part of the job.
    children = Children()
    viewer = Viewer(run_dir, children, tui)
    adopt_orphans()
    console, signals = Console(run_dir.path), Signals()
    hook = Hook(on_verdict, run_dir, children, console)
    try:
        lead = Lead(run_dir, own.node, role.peer)
        agents = Agents(run_dir, own.node, lead)
        monitor = Monitor(run_dir, lead, agents, policy, hook, console)
        reach = Reach(run_dir, command, role.peer, console)
        environment = job_environment(os.environ, run_dir, own.local)
        job = JobProcesses(command, environment, children, lambda: {*signals.pids, *hook.pids, *viewer.pids, own.pid})
        watch = Watch(run_dir, job, own, lead, agents, monitor, signals, hook, reach, console, policy, grace, viewer)
        return watch.until_done()
    finally:
        hook.finish()
        own.dismiss()
        viewer.finish(signals.pending)
        signals.close()
