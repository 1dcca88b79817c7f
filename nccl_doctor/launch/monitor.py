"""The leader's work while the job runs: it samples the job when the stall policy says so, and reports the result."""

import dataclasses
import os
import time
from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from ..model import NOTICEABLE, Assessment, Outcome, Verdict, name_hosts
from ..node.agent.watchdog_errors import Stderr
from ..node.rundir_paths import RunDir
from ..rundir import schema
from . import stall_policy
from .agents import Agents
from .console import Console
from .hook import Hook
from .leader_lease import LeaderLease
from .live_analysis import LiveAnalysis
from .stall_policy import Activity, Policy, State, Step
from .straggler_watch import StragglerWatch

SAMPLE_TIMEOUT = 30.0
MAX_IN_FULL = 64
"""The most suspects whose whole call histories are fetched."""


class Monitor:
    def __init__(
        self, run: RunDir, lease: LeaderLease, agents: Agents, policy: Policy, hook: Hook, console: Console
    ) -> None:
        self._run = run
        self._lease = lease
        self._agents = agents
        self._policy = policy
        self._hook = hook
        self._console = console
        self.analysis = LiveAnalysis(run, console)
        self.stragglers = StragglerWatch(console)
        self.state = State()
        self._is_leading = False
        self._inherited: Verdict | None = None
        """The verdict that the previous leader left in the run directory."""
        self._silent: set[str] = set()
        self._in_full: list[int] = []
        self.reports = 0
        """How many reports have been shown while the job was left running."""
        self._printed_pause = 0.0
        self._printed_dead = 0
        self._stderr = Stderr(os.getpid())
        """Under srun, the ranks' stderr is a pipe that ends up here."""

    def outcome(self, state: Literal["running", "exited"], status: int | None = None) -> Outcome:
        has_deaths = bool(status) or any(beat.alive < beat.ranks for beat in self._agents.heartbeats())
        return Outcome(
            state, status, stall_policy.stall_threshold(self._policy, self.state), self._policy.stall_after is not None,
            request=self._agents.request, unheard=self._agents.unheard(), peer=self._lease.peer,
            running=self._agents.running(), device_errors=self._stderr.device_errors() if has_deaths else {},
            partial=bool(self._agents.linked_hosts()), timing=self.stragglers.timing,
        )  # fmt: skip

    def round(self, is_ending: Callable[[], bool], force_sample: bool = False) -> bool:
        """Samples the job if that is due, and acts on the verdict. Returns True if the job is to be ended.

        With `force_sample`, the job is sampled whatever the stall policy says.
        """
        if not self._update_leadership():
            return False
        if self._agents.all_gone:
            self._console.say_once(f"no node agent is answering through {self._run.path}, so the job runs unwatched.")
        else:
            self._report_silent_agents({beat.host for beat in self._agents.silent()})
        activity = self._agents.activity()
        if self._lease.peer and activity.dead > self._printed_dead and not self._agents.ranks_alive:
            self._record_end_of_ranks(activity, is_ending)
        if not force_sample and not stall_policy.reason_to_sample(self._policy, self.state, activity, time.monotonic()):
            if self.stragglers.is_due and self.stragglers.update(self._agents.heartbeats()):
                self.analysis.save_timing(self.stragglers.timing)
            return False
        self._agents.refresh(everything=True)
        activity, began = self._agents.activity(), time.monotonic()
        found = self._sample(is_ending)
        if found is None:
            return False
        state = dataclasses.replace(self.state, cost=self.analysis.cost)
        step = stall_policy.after_sample(self._policy, state, activity, found, began, time.monotonic())
        self._carry_out(step, found, activity)
        return step.kill

    def _report_silent_agents(self, hosts: set[str]) -> None:
        cut_off = hosts & self._agents.linked_hosts() if hosts else set()
        if new := cut_off - self._silent:
            self._console.say(f"nothing comes over the link from {name_hosts(new)}. The ranks there may be running.")
        if new := hosts - cut_off - self._silent:
            self._console.say(f"the agent on {name_hosts(new)} has stopped answering.")
        if self._silent - hosts:
            self._console.say(f"the agent on {name_hosts(self._silent - hosts)} answers again.")
        self._silent = hosts

    def _update_leadership(self) -> bool:
        leads = self._lease.is_leader and not self._lease.is_closed
        if leads and not self._is_leading:
            self.state, self._inherited = State(), schema.peek(self._run.verdict, Verdict)
            if not self._run.outcome.exists() or self._inherited is None:
                self.analysis.save(self.outcome("running"))
        elif self._is_leading and not leads:
            self.state = State()
        self._is_leading = leads
        return leads

    def _sample(self, is_ending: Callable[[], bool]) -> Assessment | None:
        """Has the agents sample the job, and analyses their snapshots.

        Snapshots of a large job hold only each rank's latest calls. If those leave suspects and no culprit, the job is
        sampled once more, with the suspects' whole histories.
        """
        for _ in range(2):
            self._agents.ask("look", SAMPLE_TIMEOUT, is_ending, self._in_full)
            if self._agents.lost_one_midway():  # The other nodes' snapshots are from before its loss.
                self._agents.ask("look", SAMPLE_TIMEOUT, is_ending, self._in_full)
            if is_ending() or not self._lease.is_leader:
                return None
            found = self.analysis.assess(self.outcome("running"))
            if found is not None and found.verdict.kind == "rank-frozen" and self._agents.running(may_ask=True):
                found = self.analysis.assess(self.outcome("running"))
            if found is None:
                time.sleep(1.0)
                return None
            suspects = [] if found.verdict.culprits else found.verdict.suspects
            if not 0 < len(suspects) <= MAX_IN_FULL or self.analysis.shortened.isdisjoint(suspects):
                break
            self._in_full = suspects
        return None if is_ending() else found

    def _carry_out(self, step: Step, found: Assessment, activity: Activity) -> None:
        deadline, self.state, verdict = self.state.kill_at, step.state, found.verdict
        pause = max((activity.quiet[key] for key in self.state.seen), default=0.0)
        stalled = bool(self.state.seen) or found.paused >= NOTICEABLE
        outcome = replace(self.outcome("running"), stalled=stalled, reported=self.state.reported is not None)
        outcome = replace(outcome, deadline=self._deadline())
        # The ranks have failed, so `analyze` must treat the job as ended.
        if found.deserted and self.state.reported is not None:
            outcome = replace(outcome, state="exited", status=1, stalled=True)
        self.analysis.save(outcome, None if step.action == "none" else verdict)
        if step.action == "withdraw":
            cancelled = " The job will not be ended." if deadline is not None else ""
            self._console.say(f"the job is moving again, so that report is withdrawn.{cancelled}")
            self._hook.submit(verdict)
        elif step.action == "report" and self.is_news(verdict):
            if not step.kill:
                self._console.show(verdict)
                self._console.say(self._plan())
                self.reports += 1
            self._hook.submit(verdict)
        # The evidence is also printed after a long pause without a report. A rank that is stuck outside any collective
        # causes no report on its own node, but the diagnosis of the other nodes' reports needs its evidence.
        is_long = pause >= max(outcome.patience, 2 * self._printed_pause)
        if step.action in ("report", "withdraw") or (is_long and step.action == "none"):
            self._printed_pause = pause if step.action == "none" else self._printed_pause
            self.analysis.print_evidence()

    def is_news(self, verdict: Verdict) -> bool:
        """Returns False if the previous leader has already reported this verdict."""
        inherited, self._inherited = self._inherited, None
        return inherited is None or stall_policy.conclusion(inherited) != stall_policy.conclusion(verdict)

    def _record_end_of_ranks(self, activity: Activity, is_ending: Callable[[], bool]) -> None:
        """Saves and prints the evidence as soon as this node's ranks have ended.

        That cannot be left until the command exits. torchrun stays for minutes after its ranks end, waiting for the
        other nodes' ranks, and those may be waiting for the ranks that ended.
        """
        self._printed_dead = activity.dead
        self._agents.ask("glance", 5.0, is_ending)
        if self.state.reported is None and not is_ending() and self.analysis.assess(self.outcome("running")):
            self.analysis.save(self.outcome("running"))
            self.analysis.print_evidence()

    def _plan(self) -> str:
        if self.state.kill_at is None:
            return "the job is left running. Ctrl-C ends it."
        left = self.state.kill_at - time.monotonic()
        return f"ending the job at {self._deadline()}, in {left:.0f} s, unless it moves again."

    def _deadline(self) -> str:
        """The time of day at which the job will be ended, or an empty string."""
        if self.state.kill_at is None:
            return ""
        return time.strftime("%H:%M:%S", time.localtime(time.time() + self.state.kill_at - time.monotonic()))
