from dataclasses import dataclass

from ...model import NOTICEABLE, Confidence
from .. import words
from ..detection import Detection, Text
from ..explain import absence
from ..queries.crashes import crashed_ranks, needing
from ..waitgraph.graph import WaitGraph
from ..waitgraph.rank_status import RankState
from ..wording import Wording
from .base import Context, rule
from .rank_died import Crash


@rule("other-world-died")
def other_world_died(ctx: Context) -> list[Detection]:
    """A rank waits on a pipe, a queue or a socket, and a rank of another world, which may have been serving it, died.

    The dead rank is the culprit if it died after the waiting rank's last call. Otherwise both are suspects.

    Needs: the probe in both worlds.

    Silent when: the wait is shorter than the stall threshold, or a collective or p2p op needs the dead rank, which is
    `rank-died`. Also when the job has trained on without the dead rank's world.

    Example:

        requests.put(prompts)
        completions = replies.get()  # The engine has run out of memory.

    Fix: fix the error that the report shows, and make the wait fail when the other process has died.
    """
    graph, waits = ctx.graph, ctx.other_waits
    dead = crashed_ranks(graph, ctx.timeouts) if ctx.job.worlds else set()
    if not dead or needing(graph, dead):
        return []
    worlds = {graph.processes[rank].world for rank in dead}
    needed = {rank for pending in graph.pending_ops.values() for rank in pending.not_blocked}
    living = {rank for rank in waits.unblocked if graph.processes[rank].world not in worlds}
    free = living & needed if needed else living & waits.free or living
    is_moving = any(ctx.timeouts.quiet(rank) < NOTICEABLE for rank in graph.ranks_in(RankState.ALIVE))
    if not free or is_moving or not all(waits.may_wait(rank) for rank in free):
        return []
    is_sure = all(_died_during_wait(graph, rank, min(free)) for rank in dead)
    stall = ctx.stall(list(graph.pending_ops.values()), min(map(ctx.timeouts.quiet, free)))
    culprits, suspects = (dead, set()) if is_sure else (set(), dead | free)
    confidence: Confidence = "likely" if is_sure else "unknown"
    fact = WaitingForTheDead(dead, free)
    return [Detection(fact, "rank-died", confidence, culprits=culprits, suspects=suspects, stall=stall)]


def _died_during_wait(graph: WaitGraph, dead: int, waiter: int) -> bool:
    """Compares durations, since the two may be on different hosts."""
    process, died_at = graph.processes[dead], graph.statuses[dead].time
    if died_at is None or process.seen_at is None:
        return False
    return process.seen_at - died_at <= min(graph.processes[waiter].quiet.values()) + NOTICEABLE


@dataclass(frozen=True)
class WaitingForTheDead:
    dead: set[int]
    waiters: set[int]

    def describe(self, say: Wording) -> Text:
        text = Crash(self.dead, False, [], {}).describe(say)
        doing = say.clauses({rank: absence.doing(say, rank) for rank in self.waiters})[: words.MAX_LISTED]
        waiting = f"{say.ranks(self.waiters)} may be waiting for an answer from {say.ranks(self.dead)}"
        return text._replace(why=words.sentences(text.why, *doing, waiting))
