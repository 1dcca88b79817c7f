"""The launcher's main loop. It follows a started job until the job exits, is interrupted, or has to be ended."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from ..model import Outcome, Verdict
from ..node.rundir_paths import RunDir
from ..rundir import control, schema
from ..rundir.schema import Action
from . import slurm, stall_policy
from .agents import Agents
from .console import Console, shown
from .hook import Hook
from .job import JobProcesses, shell_status
from .leader_lease import LeaderLease
from .monitor import Monitor
from .own_agent import OwnAgent
from .pooling.transport import Transport
from .probe_coverage import ProbeCoverage
from .signals import Received, Signals
from .stall_policy import Policy
from .viewer import Viewer

KILLED_STATUS = 124  # The exit status when nccl-doctor ends the job. timeout(1) uses the same.
TICK = 0.1
KILL_GRACE = 5.0
SIGNAL_GRACE = 30.0  # torchrun and Slurm allow the same time, for a job that saves a checkpoint on SIGTERM.
MIN_CHECKPOINT_BYTES = 1 << 20  # A job that writes less than this may only be writing its log.
ORPHAN_WAIT = 5.0  # Seconds to wait for ranks that outlive the command, as when rank 0 is their parent and crashes.
# Once one launcher exits with a failure, srun ends the others, including the leader. So a launcher whose command has
# failed waits this many seconds for the leader's verdict.
LEADER_WAIT = 15.0
# No other launcher can take over the evidence that came over the link. So a leader whose command has succeeded waits up
# to this many seconds for the other nodes. It waits no longer, since a scheduler may end those only once it has exited.
LINKED_WAIT = 30.0


@dataclass
class Supervisor:
    run: RunDir
    job: JobProcesses
    own: OwnAgent
    lease: LeaderLease
    agents: Agents
    monitor: Monitor
    signals: Signals
    hook: Hook
    coverage: ProbeCoverage
    console: Console
    policy: Policy
    grace: float | None
    viewer: Viewer
    transport: Transport

    def until_done(self) -> int:
        """Returns the exit status for the shell."""
        checked_at = 0.0
        while (status := self.job.poll()) is None:
            if (received := self.signals.take()) is not None:
                return self._interrupted(received)
            self._poll_all()
            if self.lease.request.action == "kill":
                return self._killed_by_leader()
            if time.monotonic() - checked_at >= TICK * self.agents.slowdown:
                checked_at = time.monotonic()
                self.console.write(self.agents.new_warnings())
                self.coverage.check(self.agents.heartbeats(), self.lease.is_leader, self.agents.slowdown)
                if self._is_requested("kill"):
                    return self._kill_on_request()
                if self.monitor.round(self._is_ending, self._is_requested("look")) and not self._waited_for_hook():
                    return self._kill()
                self.viewer.offer(self.monitor.reports)
            self.job.wait(TICK)
        if (received := self.signals.take()) is not None:
            return self._interrupted(received)
        return self._exited(status)

    def _poll_all(self) -> None:
        self.signals.pass_on(self.job.signal)
        self.agents.refresh()
        self.hook.poll()
        self.viewer.poll()
        self.transport.poll()
        self.job.poll()

    def _is_ending(self) -> bool:
        self.signals.pass_on(self.job.signal)
        self.hook.poll()
        self.viewer.poll()
        return self.signals.pending() or self.job.poll() is not None

    def _wait_while(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds * self.agents.slowdown
        while condition() and time.monotonic() < deadline and not self.signals.pending():
            time.sleep(TICK / 2)
            self._poll_all()

    def _waited_for_hook(self) -> bool:
        """Waits for a running --on-verdict command, which must finish before any kill.

        Returns True if there was one. The job may have moved meanwhile, so it is sampled again before it is ended.
        """
        is_running = bool(self.hook.pids)
        self.hook.finish(self.agents.refresh)
        return is_running

    def _is_requested(self, action: control.Action) -> bool:
        """Whether someone has asked for this action in the TUI."""
        return self.lease.is_leader and control.take(self.run, action, self.lease.request.run)

    def _kill_on_request(self) -> int:
        reported = self.monitor.state.reported
        if reported is None:
            self.agents.ask("look", 10.0, self.signals.pending)
        verdict = reported.verdict if reported else self._conclude(self.monitor.outcome("running").interrupted())
        if reported is None and verdict is not None and verdict.findings:
            self.hook.submit(verdict)
        self.hook.finish(self.agents.refresh)
        self.console.say("ending the job, as asked in the TUI.")
        return self._end(verdict)

    def _kill(self) -> int:
        assert self.monitor.state.reported is not None
        verdict = self.monitor.state.reported.verdict
        self.console.say(f"ending the job. {verdict.summary}")
        return self._end(verdict)

    def _end(self, verdict: Verdict | None) -> int:
        self._close("kill")  # This comes first, so that the deaths that follow are not taken as evidence.
        self._end_everywhere()
        if verdict is not None:
            self.console.show(verdict)  # This comes last, or torchrun's tracebacks would bury it.
        return KILLED_STATUS

    def _killed_by_leader(self) -> int:
        self._point_to_leader("ending the job")
        self._end_job(KILL_GRACE)
        return KILLED_STATUS

    def _interrupted(self, received: Received) -> int:
        """Handles a signal that ends the job: saves the evidence, passes the signal on, and waits for the job."""
        self.signals.pass_on(self.job.signal)
        self.viewer.stop()
        self.agents.refresh(everything=True)
        verdict = None
        leads = self.lease.is_leader and not self.lease.is_closed
        reported = self.monitor.state.reported
        # A verdict that was already reported rests on better evidence than a sample taken while the ranks die.
        if leads and reported is None:
            self.agents.ask("glance", 2.0)
        if not received.reached_job:
            self.job.signal(received.number)
        if leads:
            verdict = reported.verdict if reported else self._conclude(self.monitor.outcome("running").interrupted())
            self._close("close")
        stalled = verdict is not None and bool(verdict.findings)
        if verdict is not None and stalled and reported is None:
            self.hook.submit(verdict)
        grace = self.grace if self.grace is not None else KILL_GRACE if stalled else SIGNAL_GRACE
        if leads:
            saved = "is saved" if self.monitor.analysis.is_stored else "could not be stored"
            self.console.say(f"{received.number.name}: the evidence {saved}. The job has {grace:g} s to end.")
        self.job.signal_all(signal.SIGCONT)
        deadline = self._let_it_end(grace)
        status = self.job.status
        self._end_job(0.0 if status is None else max(1.0, deadline - time.monotonic()))
        if verdict is not None and (stalled or self.monitor.analysis.is_stored):
            self.console.show(verdict)
        return 128 + received.number if status is None else shell_status(status)

    def _let_it_end(self, grace: float) -> float:
        """Waits `grace` seconds for the command to end, and returns the deadline that applied.

        Unless the user gave --grace, the deadline is extended for as long as the job seems to be saving a checkpoint.
        """
        deadline, written = time.monotonic() + grace, self.job.written()
        while self.job.poll() is None and not self.signals.pending():
            if time.monotonic() >= deadline:
                before, written = written, self.job.written()
                if self.grace is not None or written - before < MIN_CHECKPOINT_BYTES:
                    break
                self.console.say_once("the job is still writing files, so it gets longer. A second signal ends it.")
                deadline += grace
            self.signals.pass_on(self.job.signal)
            self.job.wait(TICK / 2)
        return deadline

    def _exited(self, status: int) -> int:
        """Handles the command's own exit. A launcher that is not the leader first waits for the leader's verdict."""
        self.lease.refresh(self.lease.request.nodes, now=True)
        if not self.lease.is_leader:
            self.own.stop()
            seconds = LEADER_WAIT if status else ORPHAN_WAIT + 3
            self._wait_while(self._leader_has_not_concluded, seconds)
        if self.lease.is_leader and not self.lease.is_closed:
            self._conclude_as_leader(status)
        elif self._stored_verdict_is_fault():
            self._point_to_leader("the job has failed")
        self.console.write(self.agents.new_warnings())
        return (
            KILLED_STATUS if self.lease.request.action == "kill" and not self.lease.is_leader else shell_status(status)
        )

    def _conclude_as_leader(self, status: int) -> None:
        agents, reported = self.agents, self.monitor.state.reported
        agents.ask("glance", 10.0 if status else 2.0, self.signals.pending)
        if status and agents.wait_for_readings(self.signals.pending):
            agents.ask("glance", 10.0, self.signals.pending)
        self._wait_for_the_rest(LINKED_WAIT if status == 0 and agents.linked_hosts() else 0.0)
        left, others = agents.ranks_alive, agents.has_other_launchers
        verdict = self._conclude(self.monitor.outcome("exited", status), others_continue=others)
        failed = verdict is not None and verdict.kind != "healthy"
        is_news = verdict is not None and (
            reported is None or stall_policy.conclusion(reported.verdict) != stall_policy.conclusion(verdict)
        )
        if verdict is not None and is_news and (failed or reported is not None) and self.monitor.is_news(verdict):
            self.hook.submit(verdict)
        if self.signals.pending() or (left and failed and self.policy.kill_after is not None):
            self.hook.finish()
            self._close("kill")
            self._end_everywhere()
        elif others:
            self.monitor.analysis.print_ended_nodes()
            self.lease.resign()
        else:
            self._close("close")
            if left:
                self.console.say(f"the command has exited, and {left} of its ranks are still running.")
        if verdict is not None:
            self._print_final_verdict(verdict)

    def _wait_for_the_rest(self, if_healthy: float) -> None:
        """Gives the other ranks and launchers a moment to end, or `if_healthy` seconds for as long as none is stuck."""

        def goes_on() -> bool:
            return bool(self.agents.ranks_alive) or self.agents.has_other_launchers

        deadline = time.monotonic() + if_healthy
        while goes_on():
            self._wait_while(goes_on, ORPHAN_WAIT)
            self.agents.ask("look", 10.0, self.signals.pending)
            if time.monotonic() >= deadline or self.signals.pending() or not self._seems_healthy():
                return

    def _seems_healthy(self) -> bool:
        found = self.monitor.analysis.assess(self.monitor.outcome("exited", 0))
        return found is not None and found.verdict.kind == "healthy"

    def _conclude(self, outcome: Outcome, others_continue: bool = False) -> Verdict | None:
        """Gives and saves the final verdict.

        With `others_continue`, other launchers still watch the job, so a job that is healthy so far gets no verdict
        here.
        """
        analysis = self.monitor.analysis
        self.monitor.stragglers.finish(self.agents.heartbeats())
        before, outcome = analysis.outcome, replace(outcome, timing=self.monitor.stragglers.timing)
        if before is not None:
            outcome = replace(outcome, stalled=before.stalled, reported=before.reported)
        found = analysis.assess(outcome)
        # A cluster may kill the agents together with the ranks. Their earlier snapshots of the stall are then used.
        if before is not None and before.stalled and outcome.status != 0 and found and not _finds_fault(found.verdict):
            earlier = replace(before, final=True) if before.reported else before.interrupted()
            recalled = analysis.assess(earlier)
            outcome, found = (earlier, recalled) if recalled and _finds_fault(recalled.verdict) else (outcome, found)
        if found is None or (others_continue and found.verdict.kind == "healthy"):
            analysis.save(self.monitor.outcome("running") if others_continue else outcome)
            return None
        analysis.save(outcome, found.verdict)
        analysis.print_evidence()
        return found.verdict

    def _print_final_verdict(self, verdict: Verdict) -> None:
        was_reported = self.monitor.state.reported is not None
        if not self.monitor.analysis.is_stored and not verdict.findings:
            self.console.say("there is no verdict, since the evidence could not be stored.")
            return
        if verdict.kind == "healthy" and was_reported:
            self.console.say("the job moved again and finished successfully, so that report is withdrawn.")
        if verdict.kind != "healthy" or verdict.warnings:
            self.console.show(verdict)
        elif not was_reported:
            for line in self.monitor.stragglers.last_words(verdict.notes):
                self.console.say(line)

    def _leader_has_not_concluded(self) -> bool:
        return not (self.lease.is_leader or self.lease.is_closed or self._stored_verdict_is_fault())

    def _stored_verdict_is_fault(self) -> bool:
        verdict = schema.peek(self.run.verdict, Verdict)
        return verdict is not None and verdict.kind != "healthy"

    def _point_to_leader(self, what: str) -> None:
        self.console.say(
            f"{what}. The verdict is in {shown(self.run.verdict)}, and on the console of the node that gave it."
        )

    def _close(self, action: Action) -> None:
        """Marks the evidence as final, and sends the agents their last request."""
        analysis = self.monitor.analysis
        if analysis.outcome is not None:
            analysis.save(replace(analysis.outcome, final=True))
        self.agents.ask(action, 5.0)
        self.console.write(self.agents.new_warnings())
        with suppress(OSError):
            self.run.spy.unlink()

    def _end_everywhere(self) -> None:
        self._end_job(KILL_GRACE)
        self.agents.wait_closed(8.0, self.signals.pending)
        # srun waits minutes for a node that does not answer, and holds the allocation until then.
        steps = {step for beat in self.agents.heartbeats() if not beat.closed for step in beat.steps}
        if not self.lease.peer and (problem := slurm.cancel(steps, self.job.command)):
            self.console.say(problem)

    def _end_job(self, grace: float) -> None:
        survivors = self.job.end(grace, self.signals.pending)
        if survivors:
            self.console.say(f"these processes outlived SIGKILL and are stuck in the kernel: {survivors}")


def _finds_fault(verdict: Verdict) -> bool:
    return verdict.kind not in ("healthy", "inconclusive")
