from dataclasses import dataclass

from ...model import Op
from .. import words
from ..detection import Detection, Text, sites
from ..explain import splits as explain
from ..queries.crashes import crashed_on_their_own, possible_first_deaths
from ..queries.splits import WrongSplits, first_wrong_splits
from ..waitgraph.graph import WaitGraph
from ..waitgraph.matching import OpId
from ..waitgraph.rank_status import RankState
from ..waitgraph.stacks import place
from ..wording import Wording
from .base import Context, rule

MIN_REPEATS = 2


@rule("all-to-all-splits")
def all_to_all_splits(ctx: Context) -> list[Detection]:
    """In an all_to_all, a rank sends a peer more or less than that peer expects.

    A rank is the culprit if it disagrees with several peers, or if it alone changed sizes that had been constant.
    Otherwise the sender and the receiver are both suspects, since either one's list may be wrong.

    Needs: the probe, and a group of at most 1,024 ranks.

    Silent when: the ranks are in different calls, or nothing has hung or failed on that group. A job that ends well
    gets a warning.

    Example:

        dist.all_to_all_single(recv_counts, send_counts)
        send_splits[3] += padding  # Too late: rank 3 has been told the old count.
        dist.all_to_all_single(output, tokens, recv_splits, send_splits)

    Fix: exchange the counts after the last change to them.
    """
    if crashed_on_their_own(ctx.graph, ctx.timeouts):
        return []
    dead = possible_first_deaths(ctx.graph)
    wrong = (found for found in first_wrong_splits(ctx.graph) if _is_one_call(found))
    return [detection for found in wrong if (detection := _detection(ctx, found, dead))][:1]


def _is_one_call(found: WrongSplits) -> bool:
    """After a skipped or an extra call, the sizes differ only because different calls were paired."""
    ops = found.ops.values()
    return len({op.step for op in ops}) == 1 and len({(op.call.name, op.call.path) for op in ops}) == 1


def _detection(ctx: Context, found: WrongSplits, dead: set[int]) -> Detection | None:
    graph = ctx.graph
    stuck = [
        pending for pending in graph.pending_ops.values() if pending.op_id == found.op_id and not pending.not_blocked
    ] or [pending for pending in graph.in_flight() if pending.op_id.channel == found.op_id.channel]
    has_failed = not dead.isdisjoint(found.ops)
    has_failed = has_failed or bool(stuck and any(graph.state(rank) is RankState.PEER_ERROR for rank in found.ops))
    if not (stuck or has_failed):
        return None
    is_settled = any(graph.is_settled(r, b.op) and b.certain for pending in stuck for r, b in pending.waiting.items())
    proven = has_failed or (is_settled and stuck[0].op_id == found.op_id and not stuck[0].missing)
    involved = {rank for pair in found.pairs for rank in pair[:2]}
    culprits = _in_every_pair(found) or _changed_sizes(graph, found, involved)
    return Detection(
        DifferentSplits(found, culprits, involved, has_failed, proven),
        "collective-mismatch",
        "proven" if proven else "likely",
        culprits=culprits,
        suspects=() if culprits else involved,
        cause="code",
        sites=[
            s
            for rank in sorted(culprits or involved)
            for s in sites(rank, place(found.ops[rank].call.path), "diverged")
        ],
        stall=ctx.stall(stuck, due_now=proven),
        leads=True,
        weak_blame=len(found.pairs) == 1,
    )


def _in_every_pair(found: WrongSplits) -> set[int]:
    shared = set.intersection(*({pair.sender, pair.receiver} for pair in found.pairs))
    return shared if len(shared) == 1 else set()


def _changed_sizes(graph: WaitGraph, found: WrongSplits, involved: set[int]) -> set[int]:
    """The one rank whose sizes differ from those that all these ranks have always used at this line."""
    changed = set()
    for rank in involved:
        op = found.ops[rank]
        earlier = [other.splits for other in _earlier(graph, rank, op, found.op_id)]
        if len(earlier) < MIN_REPEATS or len(set(earlier)) > 1:
            return set()
        if op.splits != earlier[0]:
            changed.add(rank)
    return changed if len(changed) == 1 else set()


def _earlier(graph: WaitGraph, rank: int, op: Op, op_id: OpId) -> list[Op]:
    ops = graph.matching.histories[rank].channels[op_id.channel].values()
    return [other for other in ops if other.index < op.index and other.splits and other.call.path == op.call.path]


@dataclass(frozen=True)
class DifferentSplits:
    found: WrongSplits
    culprits: set[int]
    involved: set[int]
    has_failed: bool
    proven: bool

    def describe(self, say: Wording) -> Text:
        what = f"{say.ranks(self.involved)} disagree on the split sizes of an all_to_all"
        if self.culprits:
            what = f"{say.who(self.culprits)} called all_to_all with split sizes that its peers do not share"
        return Text(
            "Failure" if self.has_failed else "Deadlock" if self.proven else "Stall",
            what,
            words.sentences(
                explain.told(say, self.found), "" if self.culprits else "either list of sizes may be wrong"
            ),
            "Exchange the counts after the last change to them, such as padding or dropping tokens, and take both "
            "lists of split sizes from that exchange.",
        )
