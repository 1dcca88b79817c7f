"""Which ranks crashed by their own fault, and which operations wait for a rank that can no longer run."""

import re
import signal

from ... import frameworks
from ...model import Op, State, Wait
from ..blame.conflicts import Side, earlier_mismatch
from ..waitgraph import exceptions
from ..waitgraph.graph import PendingOp, WaitGraph
from ..waitgraph.rank_status import RankState, exit_status
from ..waitgraph.stacks import place
from ..waitgraph.timeouts import Timeouts

MAX_ASYNC = 256
"""How many of a dead rank's last calls are searched for one that was still in flight."""
_OF_A_GPU = re.compile("CUDA|NCCL|CUBLAS|CUDNN|cuDNN")
_OF_THE_CODE = re.compile("out of memory|device-side assert")


def may_have_died_of_a_gpu(graph: WaitGraph, rank: int) -> bool:
    """Whether a failed GPU can end a rank in the way that this one ended."""
    if rank not in graph.processes:
        return True
    error = graph.statuses[rank].error
    if error is not None:
        return bool(_OF_A_GPU.search(error.message)) and not _OF_THE_CODE.search(error.message)
    return exit_status(graph.processes[rank]) in (None, -signal.SIGABRT, -signal.SIGSEGV)


def needing(graph: WaitGraph, ranks: set[int]) -> list[PendingOp]:
    """Operations that others wait in, and that one of these ranks is not known to have finished."""
    found = []
    for pending in graph.pending_ops.values():
        if pending.waiting.keys() <= ranks:
            continue
        unfinished = any(
            op in graph.completion.assumed or not graph.completion.is_finished(rank, op)
            for rank, op in pending.ops.items()
            if rank in ranks
        )
        if unfinished or not ranks.isdisjoint(pending.missing):
            found.append(pending)
    if found or all(graph.completion.assumed.isdisjoint(graph.processes[rank].ops) for rank in ranks):
        return found
    # Some of its work was only assumed to have finished. If that is wrong, the stall shows in a later operation.
    return [
        pending for pending in graph.in_flight() or graph.pending_ops.values() if not pending.waiting.keys() <= ranks
    ]


def possible_first_deaths(graph: WaitGraph) -> set[int]:
    """The dead ranks that are not known to have died in the aftermath of another's failure.

    A peer that saw a rank's sockets close can be found dead before that rank, which then seems to have been ended by
    the launcher. So if nothing else explains a closed connection, every rank that may have aborted counts.
    """
    dead = {rank for rank in graph.statuses if graph.state(rank) in (RankState.CRASHED, RankState.ABORTED)}
    if dead or graph.ranks_in(RankState.FINISHED) or graph.has_timeout:
        return dead
    if not any(exceptions.is_closed_connection(status.error) for status in graph.statuses.values()):
        return dead
    return {rank for rank in graph.ranks_in(RankState.TERMINATED) if _may_have_aborted(graph, rank)}


def _may_have_aborted(graph: WaitGraph, rank: int) -> bool:
    """A parent that is quick to reap a rank leaves its exit status unknown."""
    is_sudden = graph.job.tracks_processes and graph.statuses[rank].left_no_reason
    return is_sudden and exit_status(graph.processes[rank]) in (None, -signal.SIGABRT)


def died_of_mismatch(graph: WaitGraph, rank: int) -> bool:
    """Whether a rank's library raised, or its backend aborted, on data that came from a different operation."""
    status = graph.statuses[rank]
    if status.error is None:
        return _may_have_aborted(graph, rank) and last_mismatch(graph, rank) is not None
    top = status.error.frames[:1]
    inside = any("/torch/distributed/" in frame.file for frame in top)
    inside |= place(top) is None and any(phase.advice for _, phase in frameworks.phases(status.error.frames))
    return inside and last_mismatch(graph, rank) is not None


def last_mismatch(graph: WaitGraph, rank: int) -> tuple[Op, list[Side]] | None:
    """The rank's call, with the sides, of a mismatch whose data may have reached the rank just before it died.

    That is one of its last calls or, in any group, an async call that it had not waited for.
    """
    ops = graph.matching.histories[rank].ops
    if not ops:
        return None
    if sides := earlier_mismatch(graph, rank, ops[-1], depth=32 if ops[-1].call.program else 2):
        return ops[-1], sides
    if not graph.job.records_waits:
        return None
    unawaited = (op for op in ops[-MAX_ASYNC:] if op.wait is not Wait.ASKED and op.state is not State.COMPLETED)
    found = ((op, earlier_mismatch(graph, rank, op, depth=1)) for op in unawaited if _may_be_in_flight(graph, rank, op))
    return next(((op, sides) for op, sides in found if sides), None)


def _may_be_in_flight(graph: WaitGraph, rank: int, op: Op) -> bool:
    return op in graph.completion.assumed or not graph.completion.is_finished(rank, op)


def workers_were_dismissed(graph: WaitGraph) -> bool:
    """Whether the command succeeded after it had killed ranks that nobody waited for, as Ray does with its actors."""
    outcome = graph.job.outcome
    if outcome.state != "exited" or outcome.status or any(pending.missing for pending in graph.pending_ops.values()):
        return False
    killed = [rank for rank in graph.statuses if graph.state(rank) is not RankState.FINISHED]
    is_idle = not any(blocker.on_host for blockers in graph.blockers.values() for blocker in blockers)
    return (
        is_idle
        and not any(pending.mismatched for pending in graph.pending_ops.values())
        and all(_was_killed(graph, rank) for rank in killed)
    )


def _was_killed(graph: WaitGraph, rank: int) -> bool:
    process, status = graph.processes[rank], graph.statuses[rank]
    if process.ending is not None and process.ending.imposed:  # The driver has coped with any exception of a method.
        return True
    if process.ending is None or not status.left_no_reason:
        return False
    return exit_status(process) in (-signal.SIGKILL, -signal.SIGTERM, None)


def crashed_on_their_own(graph: WaitGraph, timeouts: Timeouts) -> set[int]:
    """The crashed ranks whose death cannot have come from a peer's bad data. That aborts a rank, or raises in torch."""

    def may_be_bad_data(rank: int) -> bool:
        error = graph.statuses[rank].error
        if error is None:
            return exit_status(graph.processes[rank]) in (None, -signal.SIGABRT, -signal.SIGSEGV)
        return any("/torch/distributed/" in frame.file for frame in error.frames)

    return {rank for rank in crashed_ranks(graph, timeouts) if not may_be_bad_data(rank)}


def crashed_ranks(graph: WaitGraph, timeouts: Timeouts) -> set[int]:
    """Ranks that died by their own fault. An abort counts if neither a wait nor a timeout explains it."""
    aborts_count = graph.job.records_waits and timeouts.timeout is None
    return {
        rank
        for rank, status in graph.statuses.items()
        if status.state is RankState.CRASHED
        or (status.state is RankState.ABORTED and aborts_count and not graph.blockers[rank])
        if not died_of_mismatch(graph, rank)
    }
