from dataclasses import dataclass

from ...model import Frame
from .. import words
from ..detection import Detection, Stall, Text
from ..explain import absence, advice
from ..waitgraph.graph import WaitGraph
from ..waitgraph.rank_status import RankState
from ..waitgraph.stacks import ThreadView, place
from ..wording import Wording
from .base import Context, rule


@rule("ray-train-report")
def ray_train_report(ctx: Context) -> list[Detection]:
    """Some workers of Ray Train wait in `ray.train.report`, which is a barrier, and the others do not call it.

    If the others wait for them in a collective or have finished, the smaller side is blamed, or in a tie the side whose
    line is under a branch on the rank. If the others are still at work, they are the ones that hold the job up.
    The barriers of `ray.train.collective` are treated alike. These waits are seen only in stacks, so this is never
    `proven`.

    Needs: the probe.

    Silent when: the wait is shorter than the stall threshold, or a rank is dead, frozen or not visible.

    Example:

        if rank == 0:
            ray.train.report({"loss": loss})

    Fix: call `ray.train.report` equally often on every worker.
    """
    graph = ctx.graph
    inside = {
        rank: name
        for rank in graph.ranks_in(RankState.ALIVE)
        if (name := ThreadView(graph.processes[rank]).train_barrier)
    }
    others = graph.processes.keys() - inside.keys()
    states = {graph.state(rank) for rank in others}
    if not inside or not others or graph.job.hidden or not states <= {RankState.ALIVE, RankState.FINISHED}:
        return []
    free = {rank for rank in others if graph.state(rank) is RankState.ALIVE and not graph.leading_blockers(rank)}
    pending_ops = [pending for pending in graph.pending_ops.values() if not inside.keys().isdisjoint(pending.missing)]
    if not free and not pending_ops and RankState.FINISHED not in states:
        return []  # The others wait for each other.
    paused = min(map(ctx.timeouts.quiet, graph.processes))
    stall = Stall(pending_ops, paused, ctx.timeouts.stall_threshold(pending_ops) - paused)
    fact = InReport(set(inside), inside[min(inside)], others, free, paused)
    if free:
        named = _of_free(ctx, free, set(inside))
        return [Detection(fact, "missing-rank", "likely", culprits=named, suspects=free - named, stall=stall)]
    culprits = _odd_side(graph, set(inside), others)
    suspects = () if culprits else graph.processes.keys()
    return [
        Detection(
            fact, "collective-mismatch", "likely", culprits=culprits, suspects=suspects, cause="code", stall=stall
        )
    ]


def _of_free(ctx: Context, free: set[int], inside: set[int]) -> set[int]:
    """Nobody is named if the report is under a branch on the rank, or if one absent rank may wait for another."""
    is_unclear = len(free) > 1 and any(map(ctx.other_waits.may_wait, free))
    return set() if is_unclear or any(_is_under_branch(ctx.graph, rank) for rank in inside) else free


def _odd_side(graph: WaitGraph, inside: set[int], others: set[int]) -> set[int]:
    if len(inside) != len(others):
        return min(inside, others, key=len)
    branched = [side for side in (inside, others) if all(_is_under_branch(graph, rank) for rank in side)]
    return branched[0] if len(branched) == 1 else set()


def _is_under_branch(graph: WaitGraph, rank: int) -> bool:
    frame = _line(graph, rank)
    return frame is not None and len(frame.branches) == 1


def _line(graph: WaitGraph, rank: int) -> Frame | None:
    blockers = graph.leading_blockers(rank)
    return place(blockers[0].op.call.path if blockers else ThreadView(graph.processes[rank]).frames)


@dataclass(frozen=True)
class InReport:
    ranks: set[int]
    function: str
    others: set[int]
    free: set[int]
    """Those of the others that are still at work."""
    seconds: float

    def describe(self, say: Wording) -> Text:
        graph, waits = say.graph, f"{say.who_verb(self.ranks, 'waits', 'wait')} in {self.function}"
        barrier = "that call returns only once every worker has made it"
        fix = f"Call {self.function} equally often on every worker, and in the same order as the collectives."
        if self.free:
            doing = say.clauses({rank: absence.doing(say, rank) for rank in self.free})[: words.MAX_LISTED]
            what = f"{say.who_verb(self.free, 'has', 'have')} not reached {self.function}, and may only be slow"
            why = words.sentences(f"for {words.seconds(self.seconds)} or more, {waits}", *doing)
            return Text("Stall", what, why, f"{advice.LOOK_AT_THE_LINE} {advice.IF_NORMAL}")
        ops = {rank: found[0].op for rank in self.others if (found := graph.leading_blockers(rank))}
        finished = self.others - ops.keys()
        ended = f"{say.verb(finished, 'has', 'have')} finished" if finished else ""
        what = f"{waits}, which {say.verb(self.others, 'has', 'have')} not called"
        return Text("Deadlock", what, words.sentences(barrier, say.waiting(ops), ended), fix)
