from typing import NamedTuple

from ...model import Kind, State
from ..blame.first_divergence import first_divergence
from ..detection import Detection, Stall
from ..explain.absence import Absence, sites_of
from ..queries import servers
from ..queries.absence import awaits_own_gpu, slow_phase_advice
from ..queries.log_caveats import Absentees, is_waiting
from ..queries.other_waits import Link
from ..waitgraph import backends
from ..waitgraph.graph import PendingOp, WaitGraph
from ..waitgraph.rank_status import RankState
from ..waitgraph.stacks import ThreadView, place
from .base import Context, rule

WHILE_IMPORTING = 2.0  # Seconds until a rank that is still importing modules is looked at again.
IN_SLOW_PHASE = 600.0  # The default stall threshold in a phase that is slow by design, such as compiling.
_COULD_STILL_COME = (None, RankState.ALIVE, RankState.TERMINATED, RankState.ABORTED)


class Lateness(NamedTuple):
    seconds: float
    pending: PendingOp
    """The operation in which the others wait for the rank."""
    links: tuple[Link, ...] = ()
    """The waits for locks and store keys that lead from that operation to the rank."""
    is_sure: bool = True


@rule("missing-rank")
def missing_rank(ctx: Context) -> list[Detection]:
    """A rank is alive and waits for no peer, but has not called the operation that others wait in.

    It may be loading data, holding the GIL, handling an exception or just be slow, so this is never `proven`. A rank
    that waits for a thread, a future, a file lock or a store key is followed to the thread or rank that it waits for.

    Needs: evidence that the rank has not made the call: its probe, its Flight Recorder dump, or its counters in a log.

    Silent when: the wait is shorter than the stall threshold, or the rank may itself be waiting in a way that is not
    recorded. If most members are missing, they and the waiting ranks are only suspects. So are several absent ranks,
    if one of them is in a wait that cannot be followed, such as a polling loop or a library's own communication. An
    idle server waits for a request, so it is at most a suspect, beside the ranks of other worlds that wait for it.

    Example:

        if rank == 2:
            batch = queue.get()  # Never returns.
        dist.all_reduce(x)

    Fix: look at what the reported line waits for. If such a pause is normal for the job, raise `--stall-after`.
    """
    late = _followed(ctx, _late_ranks(ctx))
    idle, clients = servers.idle_among(ctx.graph, late), servers.waiting_across_worlds(ctx.graph)
    if idle and not clients and (len(late) > len(idle) or servers.others_go_on(ctx.graph, idle)):
        late, idle = {rank: lateness for rank, lateness in late.items() if rank not in idle}, set()
    in_doubt = _in_doubt(ctx, late) | idle
    due_in = {rank: _due_in(ctx, rank, lateness) for rank, lateness in late.items()}
    overdue = {rank: lateness for rank, lateness in late.items() if due_in[rank] <= 0}
    not_yet = {rank: lateness for rank, lateness in late.items() if due_in[rank] > 0}
    return [_detection(ctx, part, in_doubt, min(due_in[rank] for rank in part)) for part in (overdue, not_yet) if part]


def _late_ranks(ctx: Context) -> dict[int, Lateness]:
    """Each missing rank, with the operation that has waited longest for it."""
    late: dict[int, Lateness] = {}
    priority: dict[PendingOp, tuple[int, ...]] = {}
    for pending in ctx.graph.pending_ops.values():
        if ctx.graph.is_in_background(pending) or _may_have_finished(pending):
            continue
        priority[pending] = _priority(pending)
        for rank, seconds in (_came_too_late(ctx, pending) | _not_come(ctx, pending)).items():
            known = late.get(rank, Lateness(0.0, pending))
            if rank not in ctx.explained and (seconds, priority[pending]) >= (known.seconds, priority[known.pending]):
                late[rank] = Lateness(seconds, pending)
    return late


def _followed(ctx: Context, late: dict[int, Lateness]) -> dict[int, Lateness]:
    """Replaces each rank that waits for a lock or a store key by the ranks that this wait leads to."""
    found: dict[int, Lateness] = {}
    for rank, lateness in late.items():
        roots = ctx.other_waits.roots(rank)
        for root in roots.ranks - ctx.explained:
            known = (
                found.get(root)
                or late.get(root)
                or lateness._replace(seconds=min(lateness.seconds, ctx.timeouts.quiet(root)))
            )
            found[root] = known._replace(links=known.links + roots.links, is_sure=known.is_sure and roots.is_sure)
    return found


def _in_doubt(ctx: Context, late: dict[int, Lateness]) -> set[int]:
    """The ranks that cannot be told apart, because one of them may be waiting for another in a way that is not seen."""
    doubtful = {rank for rank, lateness in late.items() if not lateness.is_sure}
    waiting = {rank for rank in late if ctx.job.records_waits and ctx.other_waits.may_wait(rank)}
    if not waiting:
        return doubtful
    absent = (late.keys() | ctx.other_waits.free) - ctx.explained
    if len({_line(ctx.graph, rank) for rank in absent}) > 1:
        return absent
    return doubtful | waiting if ctx.explained & ctx.graph.processes.keys() else doubtful


def _line(graph: WaitGraph, rank: int) -> object:
    """Ranks that are in the same loop, or else at the same line, are taken to be stuck for the same reason."""
    frames = ThreadView(graph.processes[rank], graph.late_thread(rank)).frames if rank in graph.processes else ()
    frame = place(frames)
    return frame and (frame.file, frame.loops if frame.polls else frame.line)


def _priority(pending: PendingOp) -> tuple[int, ...]:
    """In logs all waits have one length. The one to report is then the earliest that ranks are sure to be in."""
    certain = any(blocker.certain for blocker in pending.waiting.values())
    first = min(blocker.op.index for blocker in pending.waiting.values())
    return certain, bool(pending.call.name), not pending.is_aligned, -first


def _may_have_finished(pending: PendingOp) -> bool:
    return all(
        backends.may_finish_alone(rank, blocker.op.call) and not (blocker.certain or blocker.on_host)
        for rank, blocker in pending.waiting.items()
    )


def _not_come(ctx: Context, pending: PendingOp) -> dict[int, float]:
    graph, longest = ctx.graph, ctx.timeouts.longest(pending)
    found = {}
    for rank in pending.not_blocked:
        may_wait = graph.may_wait_unseen(rank) or (not ctx.job.records_waits and is_waiting(graph, rank))
        if not may_wait and graph.state(rank) in _COULD_STILL_COME:
            threads = graph.expected_threads(rank, pending) if rank in graph.processes else None
            found[rank] = min(longest, ctx.timeouts.quiet(rank, threads))
    return found


def _came_too_late(ctx: Context, pending: PendingOp) -> dict[int, float]:
    """Ranks that made the call only after a peer had timed out in it, each with the length of its pause."""
    graph, timeout = ctx.graph, ctx.timeouts.timeout
    failed = [(op.ended_at, rank) for rank, op in pending.ops.items() if op.state is State.FAILED and op.ended_at]
    if timeout is None or not failed:
        return {}
    timed_out_at, first = min(failed)
    found = {}
    for rank, op in pending.ops.items():
        process, called_at = graph.processes[rank], op.called_at or 0
        if process.host == graph.processes[first].host and called_at > timed_out_at:
            before = [other.ended_at or other.called_at or 0 for other in process.ops if other.index < op.index]
            found[rank] = min(timeout, called_at - max(before, default=0))
    return found


def _due_in(ctx: Context, rank: int, lateness: Lateness) -> float:
    least = IN_SLOW_PHASE if slow_phase_advice(ctx.graph, rank, lateness.pending) else 0.0
    left = ctx.timeouts.stall_threshold([lateness.pending], least) - lateness.seconds
    process = ctx.graph.processes.get(rank)
    if ctx.is_running and process is not None and ThreadView(process).is_importing:
        return max(left, WHILE_IMPORTING)
    return left


def _detection(ctx: Context, late: dict[int, Lateness], in_doubt: set[int], due_in: float) -> Detection:
    graph, ranks = ctx.graph, set(late)
    culprits = _culprits(ctx, late) - in_doubt
    named = culprits or ranks
    seconds, pending, *_ = max((late[rank] for rank in sorted(named)), key=lambda lateness: lateness.seconds)
    pending_ops = list(dict.fromkeys(late[rank].pending for rank in ranks))
    waiters = pending.waiting.keys() - ranks
    first = graph.processes.get(min(culprits, default=-1))
    peers = (graph.processes[rank] for rank in waiters)
    divergence = first_divergence(first, peers, [pending.op]) if first else None
    before_init = _are_before_init(graph, named, pending)
    links = [link for rank in sorted(named) for link in late[rank].links]
    unclear = in_doubt if in_doubt & named else set()
    fact = Absence(named, waiters, pending, pending_ops, seconds, before_init, divergence, links, unclear)

    on_gpu = bool(culprits) and all(awaits_own_gpu(graph, rank) for rank in culprits)
    has_line = any(_line(graph, rank) for rank in culprits)
    kind: Kind = "rendezvous" if before_init else "device-stall" if on_gpu else "missing-rank"
    clients = servers.waiting_across_worlds(graph) if servers.idle_among(graph, named) else set()
    return Detection(
        fact,
        kind,
        "likely" if culprits else "unknown",
        culprits=culprits,
        suspects=ranks - culprits
        if culprits
        else ranks | clients | (unclear or _suspected_waiters(graph, ranks, pending)),
        cause="code" if has_line and not on_gpu else "unknown",
        sites=sites_of(graph, fact),
        stall=Stall(pending_ops, seconds, due_in),
        may_be_slow=True,
    )


def _culprits(ctx: Context, late: dict[int, Lateness]) -> set[int]:
    if ctx.job.records_waits:
        return {rank for rank in late if _is_culprit(ctx, rank, late[rank].pending, alone=len(late) == 1)}
    absentees = Absentees(ctx.graph, set(late), ctx.explained)
    return {rank for rank in late if absentees.is_culprit(rank, late[rank].pending)}


def _is_culprit(ctx: Context, rank: int, pending: PendingOp, *, alone: bool) -> bool:
    graph = ctx.graph
    process, call = graph.processes.get(rank), pending.call
    if pending.any_one_will_do and len(pending.missing) > 1:
        return False
    if process is None:  # With no record of the rank, it must be known to exist and be the only one missing.
        world = graph.job.world_of(rank)
        exists = (world.launched or 0) > rank - world.first or call.name != "init_process_group"
        return exists and len(pending.missing) == 1
    if ThreadView(process).waits_on_store and not alone and not process.other_waits:  # Its key is not on record.
        return False
    elsewhere = sum(other not in ctx.other_waits.links for other in pending.not_blocked) + len(pending.no_evidence)
    if elsewhere > len(pending.ops) and elsewhere > 1 and process.joined:
        # Most members are elsewhere. Unless this one has made that call before, the caller may be the odd one out.
        return any((op.call.name, op.call.path) == (call.name, call.path) for op in process.ops)
    return True


def _suspected_waiters(graph: WaitGraph, missing: set[int], pending: PendingOp) -> set[int]:
    """Where no missing rank can be blamed, the ranks that wait may have made a call that they should not have."""
    outnumbered = graph.job.records_waits or len(pending.not_blocked) >= max(len(pending.waiting), 2)
    if outnumbered and missing <= graph.processes.keys() and not pending.any_one_will_do:
        return set(pending.waiting)
    return set()


def _are_before_init(graph: WaitGraph, ranks: set[int], pending: PendingOp) -> bool:
    if any(graph.processes[rank].joined for rank in ranks & graph.processes.keys()):
        return False
    return pending.call.name == "init_process_group" or ranks <= graph.processes.keys()
