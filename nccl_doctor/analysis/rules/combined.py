"""The entries of `order.py` that consult several rules, and report what they find together."""

from dataclasses import dataclass, replace

from .. import words
from ..detection import Detection, culprits_of
from ..queries.crashes import crashed_ranks
from ..queries.samples import sampled
from ..waitgraph.rank_status import RankState
from ..waitgraph.stacks import ThreadView
from .actor_not_called import actor_not_called
from .base import Check, Context
from .conflict_detection import weakness
from .deadlock_cycle import deadlock_cycle
from .device_stall import device_stall
from .group_creation_order import group_creation_order
from .lock_deadlock import lock_deadlock
from .mismatched_call import mismatched_call
from .missing_rank import missing_rank
from .network_fault import network_fault
from .node_lost import node_lost
from .operation_not_started import operation_not_started
from .rank_died import rank_died
from .rank_finished_early import rank_finished_early
from .rank_frozen import rank_frozen
from .rank_only_collective import rank_only_collective
from .ray_train_report import ray_train_report
from .rendezvous_settings import rendezvous_settings
from .silent_rank import silent_rank
from .store_key_cycle import store_key_cycle


def first_of(*checks: Check) -> Check:
    return lambda ctx: next(filter(None, (check(ctx) for check in checks)), [])


def if_named(check: Check) -> Check:
    """Applies only if `check` names a culprit."""
    return lambda ctx: found if culprits_of(found := check(ctx)) else []


def only(fact: type, check: Check) -> Check:
    """Keeps the detections that rest on this type of fact."""
    return lambda ctx: [detection for detection in check(ctx) if isinstance(detection.fact, fact)]


def conflicts(ctx: Context) -> list[Detection]:
    """Every disagreement between ranks, the one with the surest culprit first."""
    found = rank_only_collective(ctx) + mismatched_call(ctx) + rank_finished_early(ctx) + deadlock_cycle(ctx)
    return sorted(found, key=weakness)


_stalled_gpus = first_of(device_stall, operation_not_started)
_absent_ranks = first_of(ray_train_report, actor_not_called, missing_rank)


def _with_culprits(found: list[Detection]) -> list[Detection]:
    return [detection for detection in found if detection.culprits]


# For `run`.


def _dead_or_frozen(ctx: Context) -> list[Detection]:
    found = rank_died(ctx) + rank_frozen(ctx)
    return found if crashed_ranks(ctx.graph, ctx.timeouts) else found + node_lost(ctx)


def network_and_proven_conflicts(ctx: Context) -> list[Detection]:
    """A dead rank breaks its peers' links too, so it wins. Ranks lag behind a broken link, so none is called absent."""
    found = [] if _dead_or_frozen(ctx) else network_fault(ctx)
    return found and found + [detection for detection in conflicts(ctx) if detection.confidence == "proven"]


def setup_fault_and_missing_ranks(ctx: Context) -> list[Detection]:
    """Ranks that joined or made groups wrongly. Mismatches follow from that, and so may ranks that never started."""
    found = [] if _dead_or_frozen(ctx) else rendezvous_settings(ctx) or group_creation_order(ctx)
    unstarted = set(range(ctx.job.world_size)) - ctx.graph.processes.keys()
    return found and found + missing_rank(ctx.given(culprits_of(found) | unstarted))


def all_stall_causes(ctx: Context) -> list[Detection]:
    """A job can have several independent faults at once: dead, frozen, disagreeing, stalled and absent ranks."""
    crashed = crashed_ranks(ctx.graph, ctx.timeouts)
    # Ranks that finish after a crash are reacting to it.
    finished = {rank for rank in ctx.graph.statuses if crashed and ctx.graph.state(rank) is RankState.FINISHED}
    found = _dead_or_frozen(ctx) + conflicts(ctx.given(crashed | finished))
    rest = ctx.given(culprits_of(found))
    found += lock_deadlock(rest) + store_key_cycle(rest) + _stalled_gpus(rest) + _absent_ranks(rest)
    # Once the job has ended, a wait that was too short to report will not get any longer.
    return found if ctx.is_running or any(detection.is_due for detection in found) else []


def unless_actors_are_idle(check: Check) -> Check:
    """Between calls, Ray's actors and the workers that run its tasks may be idle for any length of time."""

    def checked(ctx: Context) -> list[Detection]:
        idle = (p.actor.is_idle if p.actor else ThreadView(p).awaits_ray_task for p in ctx.job.processes)
        return [] if any(idle) else check(ctx)

    return checked


# For logs and dumps.


def crash_and_conflicts(ctx: Context) -> list[Detection]:
    found = rank_died(ctx)
    return found and found + _with_culprits(conflicts(ctx.given(culprits_of(found))))


def _conflicts_in_logs(ctx: Context) -> list[Detection]:
    return group_creation_order(ctx) or conflicts(ctx)


def stall_causes_in_logs(ctx: Context) -> list[Detection]:
    found = _conflicts_in_logs(ctx)
    found = found + _stalled_gpus(ctx.given(culprits_of(found)))
    return found + missing_rank(ctx.given(culprits_of(found)))


def network_and_culprits(ctx: Context) -> list[Detection]:
    """Ranks lag behind a broken link, so none is called absent."""
    found = network_fault(ctx)
    return found and found + [d for d in _with_culprits(stall_causes_in_logs(ctx)) if d.kind != "missing-rank"]


def undecided_conflicts(ctx: Context) -> list[Detection]:
    """Ranks that disagree explain a stall, even if nothing shows which side is wrong."""
    return stall_causes_in_logs(ctx) if _conflicts_in_logs(ctx) else []


def unless_conflict(check: Check) -> Check:
    """For the rules about silent ranks. A conflict explains the stall without them, and so may an idle rank."""

    def checked(ctx: Context) -> list[Detection]:
        if _conflicts_in_logs(ctx):
            return []
        return check(ctx.given(rank for detection in stall_causes_in_logs(ctx) for rank in detection.suspects))

    return checked


silent_ranks = unless_conflict(silent_rank)


def all_suspects(ctx: Context) -> list[Detection]:
    """Ranks that seem absent or stalled, together with the silent ranks that they may be waiting for."""
    found = stall_causes_in_logs(ctx)
    return found and found + silent_ranks(ctx)


# For `attach`.


@dataclass(frozen=True)
class SampleSpan:
    seconds: float

    def note(self) -> str:
        return (
            f"The samples span {words.seconds(self.seconds)}, so the job may only be slow. If its steps take longer, "
            "raise --samples or --interval."
        )


def with_sample_span(check: Check) -> Check:
    """Unless a rank has timed out, the samples only show that the job stood still while they were taken."""

    def checked(ctx: Context) -> list[Detection]:
        found = check(ctx)
        with_stacks = [process for process in sampled(ctx.graph).values() if ThreadView(process).frames]
        if not with_stacks or ctx.graph.has_timeout:
            return found
        span = SampleSpan(max(process.samples[-1].time - process.samples[0].time for process in with_stacks))
        return [replace(detection, caveats=[span, *detection.caveats]) for detection in found]

    return checked
