from dataclasses import dataclass

from ...model import Failure, name_ranks
from .. import words
from ..detection import Detection, Text
from ..explain import absence, advice
from ..queries.hidden_ranks import waiting_for_hidden
from ..waitgraph.graph import PendingOp
from ..wording import Wording
from .base import Context, rule


@rule("unknown-member")
def unknown_member(ctx: Context) -> list[Detection]:
    """Ranks wait in a group that was made by hand, for a member that no watched process is known to be.

    The member may run outside this job, as an inference server can. The waiting ranks are not blamed. If the call is
    the group's first on NCCL, a watched rank may not have made the group yet, and the free ranks are suspects.

    Needs: the probe's record of the waiting ranks.

    Silent when: the wait is shorter than the stall threshold, or the watched ranks show a fault of their own.

    Example:

        dist.broadcast(weights, 0, group=weight_sync)  # The server was started without nccl-doctor.

    Fix: start the other side from the same `nccl-doctor run` command, so that it is watched too.
    """
    pending_ops = waiting_for_hidden(ctx.graph, ctx.job.outsiders)
    if not pending_ops:
        return []
    pending = max(pending_ops, key=ctx.timeouts.longest)
    error = next(filter(None, (ctx.graph.statuses[rank].error for rank in pending.waiting)), None)
    may_be_unmade = pending.op_id.seq <= 1 and pending.call.backend != "gloo"
    suspects = set(ctx.other_waits.free.difference(pending.group.ranks) if may_be_unmade else ())
    stall = ctx.stall(pending_ops, due_now=error is not None)
    fact = WaitingForUnknownMembers(pending, error, suspects)
    return [Detection(fact, "inconclusive", "unknown", suspects=suspects, stall=stall)]


@dataclass(frozen=True)
class WaitingForUnknownMembers:
    pending: PendingOp
    error: Failure | None
    suspects: set[int]

    def describe(self, say: Wording) -> Text:
        pending = self.pending
        verb = words.did("failed") if self.error else words.Predicate("waits", "wait")
        numbers = [at for at, rank in enumerate(pending.group.ranks) if rank in say.graph.job.outsiders]
        fix = "Look at the group's other side. To watch it too, start it from the same `nccl-doctor run` command."
        return Text(
            "Failure" if self.error else "Stall",
            f"{say.verb(pending.waiting, *verb)} in {say.operation(pending.op)}",
            words.sentences(
                f"the first error was {words.error(self.error)}" if self.error else "",
                f"no watched process is known to be {name_ranks(numbers)} of that group",
                *say.clauses({rank: absence.doing(say, rank) for rank in self.suspects})[: words.MAX_LISTED],
            ),
            f"{advice.LOOK_AT_THE_LINE} {fix}" if self.suspects else fix,
        )
