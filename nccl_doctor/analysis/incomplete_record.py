"""What the probe could not record, and how that weakens a finding."""

from dataclasses import dataclass, replace

from ..model import Job, Kind, World, name_ranks
from ..model.backends import NEWEST_TORCH, is_unknown_torch
from . import words
from .detection import Caveat, Detection, Fact, Stall, Text
from .rules.base import Context
from .waitgraph import backends
from .wording import Wording

# With these gaps, calls are missing from the record, so the n-th call on one rank need not be the n-th on another.
_MISSING_CALLS = ("graphs", "unseen-calls", "fault")
_MISSING_DETAILS = ("no-status", "no-reduce-op")
_TEXTS = {
    "graphs": "{ranks} captured collectives into a CUDA graph whose replays cannot be seen",
    "unseen-calls": "on {version}, some calls of {ranks} cannot be recorded",
    "fault": "the probe failed to record a call of {ranks}, as when the node's temporary directory is full",
    "no-status": "on {version}, this backend has no Flight Recorder status, so which calls had finished was inferred",
    "no-reduce-op": "on {version}, the reduce op of calls from native code cannot be read",
    # Only run directories of format 3 have this gap. Later ones have each call's stream.
    "streams": "{ranks} made calls on several CUDA streams, which need not wait for each other",
}
_RESTING_ON_COUNTS: set[Kind] = {
    "collective-mismatch", "uneven-steps", "p2p-mismatch", "group-order", "missing-rank", "device-stall",
}  # fmt: skip


def misses_calls(job: Job) -> bool:
    return bool(_gaps(job, *_MISSING_CALLS))


def caveats(job: Job) -> list[Caveat]:
    return [*unknowns(job), *_gaps(job, *_MISSING_CALLS, *_MISSING_DETAILS)]


def unknowns(job: Job) -> list[Caveat]:
    """The caveats that are worth a note on a healthy job too."""
    return _unknown_backends(job) + _unknown_torches(job)


def weakened(ctx: Context, found: Detection) -> Detection:
    """A finding that rests on an incomplete record names no culprit, and is reported no sooner than a mere absence."""
    if found.kind not in _RESTING_ON_COUNTS:
        return found
    job, (pending_ops, paused, due_in) = ctx.job, found.stall
    due_in = max(due_in, (ctx.timeouts.stall_threshold(pending_ops) if ctx.is_running else 0.0) - paused)
    unreliable = _gaps(job, *_MISSING_CALLS) + _unknown_backends(job)
    reasons = unreliable or (_gaps(job, "streams") if _rests_on_gpu_order(found) else [])
    if reasons:
        # Where nothing shows that a call is unfinished, the job may be at work unseen, so nothing counts as pending.
        certain = ctx.graph.completion.certain
        surely_pending = [p for p in pending_ops if any(blocker.op in certain for blocker in p.waiting.values())]
        suspects = {*found.culprits, *found.suspects}
        return Detection(
            Incomplete(reasons[0], found.fact, suspects),
            "inconclusive" if unreliable else found.kind,
            "unknown",
            suspects=suspects,
            sites=found.sites,
            stall=Stall(surely_pending, paused, due_in),
            caveats=found.caveats,
            leads=found.leads,
            rule=found.rule,
        )
    if found.confidence == "proven" and _unknown_torches(job):
        return replace(found, confidence="likely", stall=Stall(pending_ops, paused, due_in))
    return found


def _rests_on_gpu_order(found: Detection) -> bool:
    calls = (pending.call for pending in found.stall.pending_ops if pending.waiting)
    return found.kind == "group-order" and any(backends.runs_ahead(call) and not call.is_creation for call in calls)


def _gaps(job: Job, *names: str) -> list[Caveat]:
    found: list[Caveat] = []
    for name in names:
        if having := [process for process in job.processes if name in process.gaps]:
            ranks = frozenset(process.rank for process in having if process.rank is not None)
            found.append(Gap(name, ranks, having[0].version, job.worlds))
    return found


def _unknown_backends(job: Job) -> list[Caveat]:
    names = {name for process in job.processes for name in process.unknown_backends}
    return [UnknownBackend(name) for name in sorted(names)]


def _unknown_torches(job: Job) -> list[Caveat]:
    versions = {process.version for process in job.processes}
    return [UnknownTorch(version) for version in sorted(versions) if is_unknown_torch(version)]


@dataclass(frozen=True)
class Gap:
    name: str
    ranks: frozenset[int]
    version: str
    worlds: tuple[World, ...] = ()

    def note(self) -> str:
        text = _TEXTS[self.name].format(ranks=name_ranks(self.ranks, self.worlds), version=self.version or "this torch")
        return words.sentence(text)


@dataclass(frozen=True)
class UnknownBackend:
    name: str

    def note(self) -> str:
        return f"The backend `{self.name}` is unknown: how it orders and finishes calls can only be guessed."


@dataclass(frozen=True)
class UnknownTorch:
    version: str

    def note(self) -> str:
        newest = ".".join(map(str, NEWEST_TORCH))
        return (
            f"This nccl-doctor knows torch up to {newest}. "
            f"{self.version} is unknown, so no deadlock on it counts as proven."
        )


@dataclass(frozen=True)
class Incomplete:
    reason: Caveat
    recorded: Fact
    suspects: set[int]

    def describe(self, say: Wording) -> Text:
        recorded = self.recorded.describe(say)
        return Text(
            "Stall",
            f"the record points at {say.ranks(self.suspects)}, but it is incomplete. The job may only be slow",
            words.sentences(self.reason.note(), f"by what was recorded: {recorded.what}", recorded.why),
            f"First check this against the line that each rank is at. {recorded.fix}",
        )
