"""`nccl-doctor run`: prepares the run directory, starts the job, and hands it to a Supervisor."""

import gc
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from ..errors import DoctorError
from . import cluster, deploy, workspace
from .agents import Agents
from .console import Console
from .environment import as_given, job_environment
from .failsafe import Failsafe
from .hook import Hook, HookOptions
from .job import Children, JobProcesses, adopt_orphans
from .leader_lease import LeaderLease
from .own_agent import OwnAgent
from .pooling import settings
from .pooling.transport import Link, SharedDirectory, Transport
from .probe_coverage import ProbeCoverage
from .signals import Signals
from .stall_policy import Policy
from .viewer import Viewer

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
    """Runs the job to its end, and returns the exit status for the shell."""
    if sys.platform != "linux":
        raise DoctorError("`run` needs Linux. `analyze` works anywhere.")
    if shutil.which(command[0]) is None and not os.path.exists(command[0]):
        raise DoctorError(f"cannot run {command[0]}: command not found", 127)
    # Large evidence makes millions of objects and almost no reference cycles, so frequent collections only cost time.
    gc.set_threshold(100_000)
    role, link = _role_and_link(command, job_id)
    run_dir = workspace.create(directory, role, deploy.install)
    own = OwnAgent(run_dir)  # Started before orphans are adopted, so that it does not count as part of the job.
    children = Children()
    viewer = Viewer(run_dir, children, tui)
    adopt_orphans()
    console, signals = Console(run_dir.path), Signals()
    hook = Hook(on_verdict, run_dir, children, console)
    transport: Transport = Link(link, run_dir, children, console) if link else SharedDirectory()

    def helpers() -> set[int]:
        return {*signals.pids, *hook.pids, *viewer.pids, *transport.pids, own.pid}

    def finish(stop_agent: Callable[[], None]) -> None:
        hook.finish()
        stop_agent()
        transport.stop()
        viewer.finish(signals.pending)
        signals.close()

    def supervise() -> int:
        transport.poll()
        # The analysis takes a while to import, and the job need not wait for that.
        from .monitor import Monitor
        from .supervisor import Supervisor

        agents = Agents(run_dir, own.node, lease, own.wake)
        monitor = Monitor(run_dir, lease, agents, policy, hook, console)
        supervisor = Supervisor(
            run_dir, job, own, lease, agents, monitor, signals, hook, coverage, console, policy, grace, viewer,
            transport,
        )  # fmt: skip
        status = supervisor.until_done()
        finish(own.stop)
        return status

    try:
        lease = LeaderLease(run_dir, own.node, role.peer)
        coverage = ProbeCoverage(run_dir, command, role.peer, console, is_linked=link is not None)
        environment = job_environment(as_given(os.environ), run_dir, own.logs)
        job = JobProcesses(command, environment, children, helpers)
    except BaseException:
        finish(own.stop)
        raise
    return Failsafe(job, signals, console, lambda: finish(own.kill)).guard(supervise)


def _role_and_link(command: list[str], job_id: str | None) -> tuple[cluster.Role, settings.Settings | None]:
    """A link that cannot work is reported and left off. It never keeps the job from starting."""
    try:
        link = settings.take(os.environ, command)
        role = cluster.identify(command, os.environ, job_id, linked=link is not None)
        if link is not None and not role.peer:
            raise DoctorError("it joins the launchers of several nodes, and this command starts the whole job.")
        return role, link
    except DoctorError as error:
        Console(Path()).say(f"the link is off: {error} The job runs without it.")
        return cluster.identify(command, os.environ, job_id), None
