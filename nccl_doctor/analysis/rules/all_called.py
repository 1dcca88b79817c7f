from dataclasses import dataclass

from ...model import Failure, Op
from .. import words
from ..detection import Detection, Text
from ..explain import platform
from ..waitgraph.backends import runs_ahead
from ..waitgraph.graph import PendingOp
from ..waitgraph.rank_status import RankState
from ..wording import Wording
from .base import Context, rule


@rule("all-called")
def all_called(ctx: Context) -> list[Detection]:
    """Every member has made the same call, and it does not finish. The calls show no fault, so no rank is blamed.

    If the call is `init_process_group`, the ranks cannot reach their store. If a rank aborted in it, that rank is a
    suspect.

    Needs: the probe on every member.

    Silent when: the wait is shorter than the stall threshold, and nothing has failed.

    Example:

        dist.all_reduce(x)  # On every rank, while a switch between the nodes drops its packets.

    Fix: check the links that the group uses, and each GPU.
    """
    graph, timeouts = ctx.graph, ctx.timeouts
    if not graph.in_flight():
        return []
    pending = max(graph.in_flight(), key=timeouts.shortest)
    failed = ctx.job.outcome.state == "exited" or any(graph.state(r) is RankState.PEER_ERROR for r in pending.waiting)
    stall = ctx.stall([pending], timeouts.shortest(pending), due_now=failed)
    error = next(filter(None, (graph.statuses[rank].error for rank in sorted(graph.statuses))), None)
    aborted = graph.ranks_in(RankState.ABORTED)
    if pending.call.name == "init_process_group":
        return [Detection(NeverMet(pending, error), "rendezvous", "likely", stall=stall)]
    if aborted and timeouts.timeout is None:
        return [Detection(AbortedInCall(aborted, pending.op), "rank-died", "unknown", suspects=aborted, stall=stall)]
    return [Detection(Unfinished(pending, error), "inconclusive", "unknown", stall=stall)]


@dataclass(frozen=True)
class NeverMet:
    pending: PendingOp
    error: Failure | None

    def describe(self, say: Wording) -> Text:
        processes, terms = say.graph.processes, say.terms
        world = say.graph.job.world_of(min(self.pending.waiting))
        store = f"they were to meet at {processes[min(self.pending.waiting)].address or 'a store'}"
        if world.first in processes:
            store += f", and {say.rank(world.first)} runs on {processes[world.first].host}"
        return Text(
            "Start-up failed",
            f"every rank{f' of world {world.number}' * bool(world.number)} called {terms.init}, and they did not meet",
            words.sentences(_first(self.error), store),
            f"Check that {terms.address} is rank 0's host, that {terms.port} is free, and that all nodes reach it.",
        )


@dataclass(frozen=True)
class AbortedInCall:
    ranks: list[int]
    op: Op

    def describe(self, say: Wording) -> Text:
        return Text(
            "Crash",
            f"{say.who(self.ranks)} aborted during {say.operation(self.op)}",
            "A rank also aborts on a peer's bad data or on a link error, so it may not be at fault.",
            f"Read the last lines of its output.{_splits_advice(self.op)}",
        )


@dataclass(frozen=True)
class Unfinished:
    pending: PendingOp
    error: Failure | None

    def describe(self, say: Wording) -> Text:
        op = self.pending.op
        slow = "" if self.error else "it may only be slow"
        fix = f"Check {platform.links(say.graph.job)}, and each GPU.{_splits_advice(op)}"
        if op.seq == 1 and runs_ahead(op.call) and self.pending.group.desc == "world":
            fix = f"This is the group's first collective. {platform.transport_test(say.graph.job)}"
        if op.call.backend == "nccl" and op.started is None:
            fix += " With TORCH_NCCL_ENABLE_TIMING=1, a GPU that has not started the operation is named."
        return Text(
            "Stall",
            f"{say.ranks(self.pending.ops)} all called {say.operation(op)}, and it has not finished",
            words.sentences(_first(self.error), "their calls agree, so no rank stands out", slow),
            fix,
        )


def _splits_advice(op: Op) -> str:
    return " Compare the split sizes across ranks." if op.call.name == "all_to_all" and op.splits is None else ""


def _first(error: Failure | None) -> str:
    return f"the first error was {words.error(error)}" if error else ""
