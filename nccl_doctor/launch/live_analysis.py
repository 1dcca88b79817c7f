"""Analyses the node agents' snapshots while the job runs, and stores the result in the run directory."""

import secrets
import time

import msgspec
from msgspec.structs import replace

from ..analysis import assess_all
from ..analysis.no_finding import RUNNING
from ..analysis.stragglers import with_timing
from ..evidence.run.build_job import jobs_of
from ..evidence.run.directory import load
from ..model import Assessment, Outcome, Verdict
from ..model.timing import Timing
from ..node import console_packets, rundir_paths
from ..node.agent.history import RawCall, shortened
from ..node.rundir_paths import RunDir
from ..report import metrics
from ..rundir import schema
from ..rundir.schema import Manifest, Part, StoredCall, StoredProcess
from .console import Console

PRINTED_CALLS = 96
"""About this many calls of each rank are kept when a node's evidence is printed on the console."""


class LiveAnalysis:
    def __init__(self, run: RunDir, console: Console) -> None:
        self._run = run
        self._console = console
        self._writer = f".{secrets.token_hex(4)}"
        self._part: Part | None = None
        self._is_partial = False
        self._verdict: Verdict | None = None
        self._paused = 0.0
        self.outcome: Outcome | None = None
        """The outcome that was last saved."""
        self.is_stored = True
        """Whether that save succeeded."""
        self.cost = 0.0
        """CPU seconds that the last assessment took."""
        self.shortened: set[int] = set()
        """The ranks for which the last assessment had only the latest calls."""

    def assess(self, outcome: Outcome) -> Assessment | None:
        began = time.process_time()
        try:
            part = load(self._run, outcome)
            jobs = jobs_of([part])
            is_cut_off = any(node.at_least < 0 for node in part.silent)
            self._is_partial = outcome.peer and (is_cut_off or bool(jobs[-1].hidden.difference(part.hidden)))
            self._part = part if self._is_partial else None
            self.shortened = {p.rank for job in jobs for p in job.processes if p.shortened and p.rank is not None}
            found = assess_all(jobs)
            self._paused = found.paused
            return found
        except Exception as error:  # A bug in the analysis must not end the job.
            self._console.say_once(f"cannot analyse the job: {error!r}")
            return None
        finally:
            self.cost = time.process_time() - began

    def save(self, outcome: Outcome, verdict: Verdict | None = None) -> None:
        self.outcome = replace(outcome, partial=outcome.partial or self._is_partial)
        self._verdict = verdict or self._verdict
        try:
            schema.write(self._run.outcome, self.outcome, writer=self._writer)
            if verdict is not None:
                schema.write(self._run.verdict, verdict, indent=2, writer=self._writer)
            self._save_metrics(outcome)
            self.is_stored = True
        except OSError as error:
            self.is_stored = False
            self._console.say_once(f"cannot write to {self._run.path}: {error.strerror}")

    def save_timing(self, timing: Timing | None) -> None:
        """Stores new timing, and a verdict if it or the last one has stragglers. A reported stall stays as it is."""
        if self.outcome is None or self.outcome.reported:
            return
        verdict = with_timing(RUNNING, timing)
        is_worth_saving = verdict.stragglers or (self._verdict is not None and self._verdict.stragglers)
        self.save(replace(self.outcome, timing=timing), verdict if is_worth_saving else None)

    def _save_metrics(self, outcome: Outcome) -> None:
        if manifest := schema.peek(self._run.manifest, Manifest):
            is_running = outcome.state == "running" and not outcome.final
            state = metrics.JobState(is_running, self._verdict, self._paused, time.time(), outcome.timing)
            text = metrics.render(state, {"run": manifest.run, "job_id": manifest.job})
            rundir_paths.replace(self._run.metrics, text.encode(errors="replace"), self._writer)

    def print_evidence(self) -> None:
        """Prints this node's evidence, if the run directory holds only a part of the job.

        Where nodes share no directory, as on Kubernetes, the console log may be all that remains of a node.
        """
        if self._part is not None and self.outcome is not None:
            self._print(self._part, self.outcome)

    def print_ended_nodes(self) -> None:
        """For a leader that exits before its job. What came over the link would otherwise be in no console log."""
        if self.outcome is not None and self.outcome.partial and not self._is_partial:
            part = load(self._run, self.outcome)
            ended = [one for one in part.snapshots if all(p.ended is not None for p in one.processes if p.join)]
            self._print(replace(part, snapshots=ended), replace(self.outcome, state="exited"))

    def _print(self, part: Part, outcome: Outcome) -> None:
        if (manifest := schema.peek(self._run.manifest, Manifest)) is None:
            return
        for process in (process for snapshot in part.snapshots for process in snapshot.processes):
            _shorten(process)
        data = msgspec.json.encode(replace(part, outcome=outcome.without_waiting(), run=manifest.run, job=manifest.job))
        self._console.say("the next lines are this node's evidence, for `nccl-doctor analyze` on all nodes' logs.")
        self._console.write(console_packets.pack(data))


def _shorten(process: StoredProcess) -> None:
    calls = [RawCall(*msgspec.structs.astuple(call)) for call in process.calls]
    signatures = {number: msgspec.structs.asdict(found) for number, found in process.signatures.items()}
    kept = shortened(calls, PRINTED_CALLS, signatures, msgspec.to_builtins(process.counters))
    rounded = (call._replace(called_at=round(call.called_at, 4), ended_at=round(call.ended_at, 4)) for call in kept)
    process.calls = [StoredCall(*call) for call in rounded]
    if len(process.turns) > PRINTED_CALLS:
        process.stops, process.turns = [], []
