"""Watches a started job to its end, carrying out what the watchdog decides."""

import os
import shlex
import signal
import sys
import time
from contextlib import suppress
from typing import Literal

from .. import rundir
from ..analysis import assess_all
from ..evidence.run_directory import read_run
from ..model import Assessment, Outcome, Verdict
from ..report import text
from ..rundir import RunDir
from . import watchdog
from .agents import Agents
from .job import JobProcesses
from .signals import ENDING, Received, Signals
from .watchdog import Policy, State

ENDED_BY_US = 124
TICK = 0.1
LOOK_TIMEOUT = 30.0
KILL_GRACE = 5.0
SIGNAL_GRACE = 30.0  # As torchrun and Slurm allow, for a job that saves a checkpoint on SIGTERM.
SETTLE = 5.0  # For ranks that outlive the command, as when rank 0 is their parent and crashes.


class Watch:
    def __init__(
        self,
        run: RunDir,
        job: JobProcesses,
        agents: Agents,
        signals: Signals,
        policy: Policy,
        grace: float | None,
    ) -> None:
        self._run = run
        self._job = job
        self._agents = agents
        self._signals = signals
        self._policy = policy
        self._grace = grace
        self._state = State()
        self._said: set[str] = set()

    def until_done(self) -> int:
        self._save(self._outcome("running"), None)
        while (status := self._job.poll()) is None:
            received = self._signals.take()
            if received is not None and received.number in ENDING:
                return self._interrupted(received)
            if received is not None and not received.reached_job:
                self._job.signal(received.number)
            if self._watch():
                return self._kill()
            time.sleep(TICK)
        received = self._signals.take()
        if received is not None and received.number in ENDING:
            return self._interrupted(received)
        return self._exited(status)

    def _watch(self) -> bool:
        """One round. True if the job is to be ended."""
        self._agents.refresh()
        self._relay_warnings()
        if self._agents.all_gone:
            self._say_once(f"no node agent is answering through {self._run.path}, so the job runs unwatched.")
        picture, began = self._agents.picture(), time.monotonic()
        if not watchdog.reason_to_look(self._policy, self._state, picture, began):
            return False
        if not self._agents.ask("look", LOOK_TIMEOUT, self._is_ending) and self._is_ending():
            return False
        outcome = self._outcome("running")
        found = self._assess(outcome)
        if found is None or self._is_ending():
            time.sleep(1.0 if found is None else 0.0)
            return False
        deadline = self._state.kill_at
        step = watchdog.after_look(self._policy, self._state, picture, found, began, time.monotonic())
        self._state = step.state
        self._save(outcome, None if step.action == "none" else found.verdict)
        if step.action == "withdraw":
            cancelled = " The job will not be ended." if deadline is not None else ""
            self._say(f"the job is moving again, so that report is withdrawn.{cancelled}")
        elif step.action == "report" and not step.kill:
            self._show(found.verdict)
            self._say(self._plan())
        return step.kill

    def _is_ending(self) -> bool:
        return self._signals.pending() or self._job.poll() is not None

    def _plan(self) -> str:
        if self._state.kill_at is None:
            return "the job is left running. Ctrl-C ends it."
        left = self._state.kill_at - time.monotonic()
        clock = time.strftime("%H:%M:%S", time.localtime(time.time() + left))
        return f"ending the job at {clock}, in {left:.0f} s, unless it moves again."

    def _kill(self) -> int:
        assert self._state.reported is not None
        verdict = self._state.reported.verdict
        self._say(f"ending the job. {verdict.summary}")
        self._close()  # First, so that the deaths we cause are no part of the evidence.
        self._end_job(KILL_GRACE)
        self._show(verdict)  # Last, or the launcher's own tracebacks would bury it.
        return ENDED_BY_US

    def _interrupted(self, received: Received) -> int:
        self._agents.refresh()
        standing = self._state.reported
        # A standing verdict rests on better evidence than can be had while the ranks die.
        if standing is None:
            self._agents.ask("glance", 3.0)
        self._close()
        if not received.reached_job:
            self._job.signal(received.number)
        verdict = standing.verdict if standing is not None else self._conclude(self._outcome("running").interrupted())
        stalled = verdict is not None and bool(verdict.findings)
        grace = self._grace if self._grace is not None else KILL_GRACE if stalled else SIGNAL_GRACE
        self._say(f"{received.number.name}: the evidence is saved. The job has {grace:g} s to end.")
        deadline = time.monotonic() + grace
        self._job.signal_all(signal.SIGCONT)
        while self._job.poll() is None and time.monotonic() < deadline and not self._signals.pending():
            time.sleep(TICK / 2)
        status = self._job.status
        self._end_job(0.0 if status is None else max(1.0, deadline - time.monotonic()))
        if verdict is not None:
            self._show(verdict)
        return 128 + received.number if status is None else _shell_status(status)

    def _exited(self, status: int) -> int:
        self._agents.ask("glance", 10.0, self._signals.pending)
        deadline = time.monotonic() + SETTLE
        waited = False
        while self._agents.ranks_alive and time.monotonic() < deadline and not self._signals.pending():
            waited = True
            time.sleep(TICK)
            self._job.poll()
            self._agents.refresh()
        if waited:
            self._agents.ask("look", 10.0, self._signals.pending)
        left = self._agents.ranks_alive
        self._close()
        verdict = self._conclude(self._outcome("exited", status))
        failed = verdict is not None and verdict.kind != "healthy"
        if self._signals.pending() or (left and failed and self._policy.kill_after is not None):
            self._end_job(KILL_GRACE)
        elif left:
            self._say(f"the command has exited, and {left} of its ranks are still running.")
        if verdict is not None:
            self._sum_up(verdict)
        return _shell_status(status)

    def _conclude(self, outcome: Outcome) -> Verdict | None:
        found = self._assess(outcome)
        verdict = None if found is None else found.verdict
        self._save(outcome, verdict)
        return verdict

    def _sum_up(self, verdict: Verdict) -> None:
        if verdict.kind != "healthy":
            self._show(verdict)
        elif self._state.reported is not None:
            self._say("the job moved again and finished well, so that report is withdrawn.")
        else:
            for note in verdict.notes:
                self._say(note)

    def _outcome(self, state: Literal["running", "exited"], status: int | None = None) -> Outcome:
        patience = watchdog.patience(self._policy, self._state)
        return Outcome(state, status, patience, self._policy.stall_after is not None)

    def _assess(self, outcome: Outcome) -> Assessment | None:
        try:
            return assess_all(read_run(self._run, outcome))
        except Exception as error:  # A fault of ours must not take the job down.
            self._say_once(f"cannot analyse the job: {error!r}")
            return None

    def _save(self, outcome: Outcome, verdict: Verdict | None) -> None:
        try:
            rundir.write(self._run.outcome, outcome)
            if verdict is not None:
                rundir.write(self._run.verdict, verdict, indent=2)
        except OSError as error:
            self._say_once(f"cannot write to {self._run.path}: {error.strerror}")

    def _close(self) -> None:
        self._agents.ask("close", 5.0)
        self._relay_warnings()

    def _end_job(self, grace: float) -> None:
        survivors = self._job.end(grace, self._signals.pending)
        if survivors:
            self._say(f"these processes outlived SIGKILL and are stuck in the kernel: {survivors}")

    def _relay_warnings(self) -> None:
        for line in self._agents.new_warnings():
            _write(text.plain(line))

    def _show(self, verdict: Verdict) -> None:
        path = str(self._run.path)
        with suppress(OSError):
            path = min(path, os.path.relpath(path), key=len)
        _write("")
        with suppress(OSError, SystemExit):  # Rich exits on a broken pipe.
            text.show(verdict, sys.stderr, f"nccl-doctor analyze {shlex.quote(path)}")
        _write("")

    def _say(self, message: str) -> None:
        _write(f"nccl-doctor: {text.plain(message)}")

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._say(message)


def _write(line: str) -> None:
    with suppress(OSError, AttributeError):  # Nobody may be listening any more.
        sys.stderr.write(line + "\n")
        sys.stderr.flush()


def _shell_status(status: int) -> int:
    return status if status >= 0 else 128 - status
