"""Finds calls that differed between ranks in a way that the backend let through, so that the job ended well."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from ..model import Call, Group
from . import words
from .explain import splits
from .queries.splits import WrongSplits, first_wrong_splits
from .waitgraph.backends import Channel, channel
from .waitgraph.graph import WaitGraph
from .waitgraph.stacks import place
from .wording import Wording

MAX_WARNINGS = 4


def warnings(say: Wording) -> list[str]:
    """At most one for each group: from the calls on record or, for older calls, from each rank's counts of them."""
    graph = say.graph
    by_channel: dict[Channel, DifferentCounts | DifferentCall] = {**_in_counts(graph), **_in_recent_calls(graph)}
    sizes = [DifferentSizes(wrong) for wrong in first_wrong_splits(graph) if wrong.op_id.channel not in by_channel]
    found = [*_in_splits(graph), *by_channel.values(), *sizes][:MAX_WARNINGS]
    return [words.sentences(one.describe(say), "the job ran on, and its results may be wrong") for one in found]


def _in_splits(graph: WaitGraph) -> "list[DifferentSplit]":
    """Splits of the world are paired in order. Ranks that ask for different groups get smaller ones, and no error."""
    made: dict[tuple[int, int, str], dict[int, Group]] = {}
    for rank, process in graph.processes.items():
        for group in map(graph.job.groups.__getitem__, process.groups):
            if group.eager:
                made.setdefault((group.world, group.generation, group.name), {})[rank] = group
    for (*_, name), groups in made.items():
        distinct = {group.id: group for group in groups.values()}.values()
        if any(groups.get(rank, group) is not group for group in distinct for rank in group.ranks):
            return [DifferentSplit(name, groups)]
    return []


def _compared(call: Call, with_op: bool) -> Hashable:
    """Sizes are left out: they may differ in an all_to_all, and elsewhere the job would not have gone on."""
    if call.is_p2p:
        return (call.dtype,)
    return (call.name,) if "barrier" in call.name else (call.name, call.dtype, call.peer, with_op and call.reduce_op)


def _in_recent_calls(graph: WaitGraph) -> "dict[Channel, DifferentCall]":
    histories = graph.matching.histories
    first: dict[tuple[Channel, int], Call] = {}
    differing: dict[Channel, int] = {}
    for history in histories.values():
        for key, numbered in history.channels.items():
            for seq, op in numbered.items():
                known = first.setdefault((key, seq), op.call)
                with_op = bool(known.reduce_op and op.call.reduce_op)
                if known is not op.call and _compared(known, with_op) != _compared(op.call, with_op):
                    differing[key] = min(seq, differing.get(key, seq))
    found = {}
    for key, seq in differing.items():
        ops = {rank: history.channels.get(key, {}).get(seq) for rank, history in histories.items()}
        found[key] = DifferentCall(key, seq, {rank: op.call for rank, op in ops.items() if op})
    return found


def _in_counts(graph: WaitGraph) -> "dict[Channel, DifferentCounts]":
    counts: dict[Channel, dict[int, Counter[Hashable]]] = {}
    examples: dict[tuple[int, Channel, Hashable], Call] = {}
    with_op = not any("no-reduce-op" in process.gaps for process in graph.processes.values())
    for rank, process in graph.processes.items():
        for transition in process.trail:
            if (call := transition.target).group:
                key, kind = channel(rank, call), _compared(call, with_op)
                counts.setdefault(key, {}).setdefault(rank, Counter())[kind] += transition.count
                examples[rank, key, kind] = call
    found = {}
    for key, by_rank in counts.items():
        distinct = Counter(frozenset(own.items()) for own in by_rank.values())
        # Unequal totals come from calls that torch refused, or from a recv from any source.
        if len(distinct) < 2 or len({own.total() for own in by_rank.values()}) > 1:
            continue
        usual, odd = (Counter(dict(items)) for items, _ in distinct.most_common(2))
        ranks, others = ([rank for rank, own in by_rank.items() if own == side] for side in (odd, usual))
        (extra, times), (lacking, _) = (odd - usual).most_common(1)[0], (usual - odd).most_common(1)[0]
        call, usual_call = examples[ranks[0], key, extra], examples[others[0], key, lacking]
        found[key] = DifferentCounts(ranks, call, others, usual_call, times)
    return found


@dataclass(frozen=True)
class DifferentSplit:
    name: str
    groups: dict[int, Group]

    def describe(self, say: Wording) -> str:
        made = {rank: f"[{say.numbers(g)}]{words.at(place(g.path))}" for rank, g in self.groups.items()}
        sides = say.sides(made, ", and ")
        return f"the new_group call #{self.name} made {sides}, so NCCL split the world into other groups than those"


@dataclass(frozen=True)
class DifferentSizes:
    found: WrongSplits

    def describe(self, say: Wording) -> str:
        return splits.told(say, self.found)


@dataclass(frozen=True)
class DifferentCall:
    channel: Channel
    seq: int
    calls: dict[int, Call]

    def describe(self, say: Wording) -> str:
        name = "collective" if self.channel.sender is None else "the p2p op"
        sides = say.sides({rank: _call(call) for rank, call in self.calls.items()}, ", and ")
        return f"{name} #{self.seq} on {say.group(say.graph.job.groups[self.channel.group])} was {sides}"


@dataclass(frozen=True)
class DifferentCounts:
    ranks: list[int]
    call: Call
    others: list[int]
    usual_call: Call
    times: int

    def describe(self, say: Wording) -> str:
        return (
            f"on {say.group(say.graph.job.groups[self.call.group])}, {say.ranks(self.ranks)} called {_call(self.call)} "
            f"where {say.ranks(self.others)} called {_call(self.usual_call)}, {words.count(self.times, 'time')}"
        )


def _call(call: Call) -> str:
    details = [] if "barrier" in call.name else [text for text in (call.dtype, call.reduce_op) if text]
    if call.root is not None:
        details.append(f"root {call.root}")
    return call.name + (f" ({', '.join(details)})" if details else "") + words.at(place(call.path))
