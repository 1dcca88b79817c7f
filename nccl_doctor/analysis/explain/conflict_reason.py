"""The `why` of a conflict: what led up to it, and where each side is now."""

from collections.abc import Set

from ...model import Frame
from .. import phases, words
from ..blame import pipeline
from ..blame.classify import Classification
from ..waitgraph.stacks import ThreadView, place
from ..wording import Wording
from . import history


def reason(say: Wording, found: Classification, likewise: Set[int]) -> str:
    blame = found.blame
    raised = {
        rank: words.raised(error, place(error.frames), _frames(found, rank)) for rank, error in blame.errors.items()
    }
    parts = say.clauses(raised)[:2]
    if blame.shifts:
        parts += history.shifts_told(say, blame.shifts)
    if found.set_flag is not None:
        parts.append(history.flag_told(say, found.set_flag))
    parts += _divergences(say, found) + _rank_only(say, found)
    if found.uneven is None or found.divergence is not None:
        parts += _sides(say, found)
    else:
        parts.append(history.counts_told(say, found.conflict, found.uneven, found.uneven_phase))
    if found.uneven is None and not blame.rank_only and found.set_flag is None:
        parts += _pattern_breaks(say, found)
    parts += [f"{say.rank(peer)} is the one that waits for {say.rank(rank)}" for rank, peer in blame.intended.items()]
    parts += _unsent(say, found)
    if likewise:
        parts.append(f"the same goes for {say.ranks(likewise)}")
    if not blame.culprits:
        parts.append("nothing shows which side is wrong")
    return words.sentences(*parts)


def _frames(found: Classification, rank: int) -> tuple[Frame, ...]:
    op = found.current_ops[rank]
    return ThreadView(found.graph.processes[rank]).frames if op is None else op.call.path


def _divergences(say: Wording, found: Classification) -> list[str]:
    mistakes = {rank: history.mistake(say, divergence) for rank, divergence in found.divergences.items()}
    parts = []
    for ranks, _ in sorted(words.grouped(mistakes))[:2]:
        latest = found.current_ops[ranks[0]] or found.graph.processes[ranks[0]].ops[-1]
        parts += history.divergence_told(say, ranks, found.divergences[ranks[0]], latest.index)
    return parts


def _rank_only(say: Wording, found: Classification) -> list[str]:
    calls = found.blame.rank_only
    if not calls:
        return []
    op, frame = calls[min(calls)]
    call, here = say.call(op.call), place(op.call.path)
    subject = f"the {call}{words.at(here)}" if frame == here else f"the call{words.at(frame)}, which leads to {call},"
    others = say.verb(found.current_ops.keys() - calls.keys(), "never gets", "never get")
    return [f"{subject} runs only if `{frame.branches[0]}`, so {others} there"]


def _pattern_breaks(say: Wording, found: Classification) -> list[str]:
    breaks = found.blame.pattern_breaks
    return [
        history.pattern_break_told(say, rank, breaks[rank], breaks[rank].op is found.current_ops[rank])
        for rank in sorted(breaks.keys() & found.blame.culprits - found.divergences.keys())[:2]
    ]


def _unsent(say: Wording, found: Classification) -> list[str]:
    graph = found.graph
    if found.blame.withheld:
        return [
            f"{say.rank(rank)} has run its backward step and never sent {say.rank(waiter)} the gradient of its input"
            for rank, waiter in found.blame.withheld.items()
        ]
    receives = {rank: op.call.peer for rank, op in found.current_ops.items() if op and op.call.name == "recv"}
    # That a peer has sent nothing only stands out if data has gone the other way.
    return [
        f"{say.rank(peer)} has never sent {say.rank(rank)} anything"
        for rank, peer in receives.items()
        if peer is not None and pipeline.never_sent(graph, peer, rank) and not pipeline.never_sent(graph, rank, peer)
    ][:2]


def _sides(say: Wording, found: Classification) -> list[str]:
    if creation := _group_creation(say, found):
        return creation
    if found.conflict.form == "cycle":
        return [_cycle(say, found)]
    if found.conflict.form == "left":
        waiting, finished = found.conflict.sides
        operation = say.operation(found.ops[0])
        return [f"{say.ranks(waiting)} called {operation}, and {say.ranks(finished)} finished without it"]
    return [_mismatch(say, found)]


def _group_creation(say: Wording, found: Classification) -> list[str]:
    """For a conflict in which only the first side is creating a group."""
    first, last = found.conflict.sides[0], found.conflict.sides[-1]
    creating, other = next(iter(first.values())), next(iter(last.values()))
    if creating is None or not creating.call.makes_subgroup or (other and other.call.is_creation):
        return []
    extra = "an extra " if len(first) <= len(last) else ""
    call = f"{extra}{say.operation(creating, details=True)}{words.at(place(creating.call.path))}"
    return [f"{say.verb(first, 'is', 'are')} in {call}, which {say.ranks(last)} did not call", say.waiting(last)]


def _cycle(say: Wording, found: Classification) -> str:
    sides = found.conflict.sides
    return words.listed(
        f"{say.verb(side, 'waits', 'wait')} for {say.ranks(needed)} in {say.operation(op)}"
        + phases.within(op.call.frames)
        for side, needed in zip(sides, sides[1:] + sides[:1], strict=True)
        if (op := next(iter(side.values())))
    )


def _mismatch(say: Wording, found: Classification) -> str:
    op, describe = found.ops[0], words.arguments if found.differing() else say.call
    calls = {rank: describe(theirs.call) for rank, theirs in found.current_ops.items() if theirs is not None}
    name = ("the p2p op" if op.call.is_p2p else "collective") + ("" if op.aligned else f" #{op.seq}")
    return f"{name} on {say.group(found.graph.job.groups[op.call.group])} is {say.sides(calls, ' and ')}"
