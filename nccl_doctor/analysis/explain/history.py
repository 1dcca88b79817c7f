"""Puts a rank's past into words: where it first differed from its peers, and how far each side got."""

import re

from ...frameworks import Phase
from ...model import Call, Op, Process
from .. import words
from ..blame import uneven_steps
from ..blame.call_pattern import PatternBreak
from ..blame.conflicts import Conflict
from ..blame.first_divergence import Divergence
from ..blame.flags import SetFlag
from ..blame.round_robin import Shift
from ..blame.uneven_steps import Uneven
from ..waitgraph.graph import WaitGraph
from ..waitgraph.stacks import loops, place
from ..wording import Wording

_EVALUATION = re.compile(r"(?<![a-z])(eval|validat|val_)")


def mistake(say: Wording, divergence: Divergence) -> str:
    """`skipped backward in step 5`."""
    verb = "skipped" if divergence.skipped else "ran an extra" if divergence.is_backward else "called an extra"
    when = "more often than the others" if divergence.usually else f"in step {divergence.step}"
    return f"{verb} {say.call(divergence.stops[0])} {when}"


def divergence_told(say: Wording, ranks: list[int], divergence: Divergence, calls_now: int = 0) -> list[str]:
    """`calls_now` is how many calls the ranks have made by now."""
    first = divergence.stops[0]
    call = say.call(first) + words.at(place(first.path))
    if not divergence.skipped:
        what = f"{'ran' if divergence.is_backward else 'called'} {call}, which the others did not"
    elif any(skipped.name == "update" for skipped in divergence.stops):
        what = f"skipped {call} and the optimizer step"
    else:
        what = f"skipped {call}"
    if divergence.usually:
        own, theirs = words.count(divergence.times, "time"), words.count(divergence.usually, "time")
        return [f"{say.ranks(ranks)} {what} {own}, and the others {theirs}"]
    repeats = f"; {divergence.times} times in all" if divergence.times > 1 else ""
    told = [f"in step {divergence.step}, counting from 0, {say.ranks(ranks)} {what}{repeats}"]
    since = calls_now - divergence.calls
    if since > 1 and any(differing.group for differing in divergence.stops):
        told.append(f"the {since} calls since then paired with the wrong calls of the others, unnoticed")
    return told


def flag_mistake(found: SetFlag, rank: int) -> str:
    """`set control.should_save, and the others did not`."""
    if rank in found.ranks:
        return f"set {found.flag.text}" + (
            " more often than the others" if found.usually else ", and the others did not"
        )
    if found.usually:
        return f"set {found.flag.text} less often than the others"
    return f"did not set {found.flag.text}, and the others did"


def flag_told(say: Wording, found: SetFlag) -> str:
    path = found.event.path
    # A library's own callback, such as EarlyStoppingCallback, has no line of the user's.
    where = f"{path[0].function}{words.at(path[0])}" if path else "a callback"
    told = f"on {say.ranks(found.ranks)}, {where} set {found.flag.text}"
    if found.times > 1:
        theirs = words.count(found.usually, "time") if found.usually else "never"
        counts = f"{found.times} times there, and {theirs} on {say.ranks(found.others)}"
        return f"{told}. Apart from the trainer's own schedule, it was set {counts}"
    passes = words.count(found.steps, "backward pass", "backward passes")
    return f"{told} after {passes}; on {say.ranks(found.others)} it did not"


def pattern_break_told(say: Wording, rank: int, pattern_break: PatternBreak, is_now: bool) -> str:
    op, expected, _ = pattern_break
    usual = f"{expected.call.name}{words.at(place(expected.call.path))}"
    if (op.call.name, op.call.path) == (expected.call.name, expected.call.path):
        usual = say.operation(expected, details=True, numbered=False)
    if is_now:
        return f"in earlier rounds, {say.rank(rank)} called {usual} at this point"
    actual = f"{say.operation(op)}{words.at(place(op.call.path))}"
    return f"{say.rank(rank)} left its pattern earlier, with {actual}, where it used to call {usual}"


def shifts_told(say: Wording, shifts: dict[int, Shift]) -> list[str]:
    calls = {rank: shift.message.call for rank, shift in sorted(shifts.items())}
    p2p_ops = (f"{say.rank(r)}'s {call.name} {say.peer(call)}{words.at(place(call.path))}" for r, call in calls.items())
    _, own, theirs = shifts[min(shifts)]
    own_group, usual = (say.group(say.graph.job.groups[op.call.group]) for op in (own, theirs))
    return [
        f"the ranks take their groups in turn, and {words.listed(p2p_ops, ' and ')} used up a turn",
        f"so the next {own.call.name} went to {own_group} on {say.ranks(shifts)}, and to {usual} on the others",
    ]


def counts_told(say: Wording, conflict: Conflict, uneven: Uneven, phase: Phase | None) -> str:
    if uneven.skipped is not None:
        call = uneven.skipped.call
        return f"{say.ranks(uneven.fewer)} came to {call.name}{words.at(place(call.path))} without a backward pass"
    lengths = uneven_steps.loader_lengths(say.graph, conflict)
    if len(set(lengths.values())) > 1:
        return _loaders_told(say, lengths)
    after_loop, in_loop = conflict.current_ops[uneven.fewer[0]], conflict.current_ops[uneven.more[0]]
    assert in_loop is not None
    if phase is not None:
        still = f"{say.verb(uneven.more, 'is', 'are')} still in it{words.at(place(in_loop.call.path))}"
        return f"{say.verb(uneven.fewer, 'has', 'have')} finished {phase.text}; {still}"
    left_after, reached = _progress(say, conflict, uneven, after_loop, in_loop)
    told = (
        f"{say.ranks(uneven.fewer)} left the loop{left_after}; "
        f"{say.verb(uneven.more, 'is', 'are')} still in it{words.at(place(in_loop.call.path))}{reached}"
    )
    # With no DataLoader to count by, an extra call between two epochs looks like the early end of one.
    if after_loop is not None and not lengths and not _times(say.graph, uneven.more[0], after_loop.call):
        shared_loops = (loops(after_loop.call.path) or frozenset()) & (loops(in_loop.call.path) or frozenset())
        if shared_loops:
            told += (
                f". Unless that is the next epoch: then only {say.ranks(uneven.fewer)} called {after_loop.call.name}"
            )
    return told


def _loaders_told(say: Wording, lengths: dict[int, int]) -> str:
    (few, length), *rest = words.grouped(lengths)
    loader = "evaluation DataLoader" if _is_for_evaluation(say.graph.processes[few[0]], length) else "DataLoader"
    whose = f"{say.ranks(few)}'s {loader} has" if len(few) == 1 else f"the {loader}s of {say.ranks(few)} have"
    others = "; ".join(f"on {say.ranks(ranks)} the number is {number}" for ranks, number in rest[:3])
    if len(rest) == 1 and len(rest[0][0]) > len(few):
        others = f"the others' have {rest[0][1]}"
    return f"{whose} {words.count(length, 'batch', 'batches')}; {others}"


def _is_for_evaluation(process: Process, batches: int) -> bool:
    """Whether the loaders of this length were all begun in a function, or on a line, that is named for evaluation."""
    paths = [loader.path[:3] for loader in process.loaders if loader.batches == batches]
    return all(any(_EVALUATION.search(f"{frame.function} {frame.source}") for frame in path) for path in paths or [()])


def _progress(say: Wording, conflict: Conflict, uneven: Uneven, after_loop: Op | None, in_loop: Op) -> tuple[str, str]:
    """How far each side got: in batches, or else in backward passes, or else in calls."""
    graph, short, long = say.graph, uneven.fewer[0], uneven.more[0]
    drawn = uneven_steps.batches_drawn(graph, conflict)
    if 0 < drawn.get(short, 0) < drawn.get(long, 0):
        return f" after {words.count(drawn[short], 'batch', 'batches')}", f", with {drawn[long]} drawn"
    if steps := graph.processes[short].steps if after_loop is None else after_loop.step:
        begun = f", with {in_loop.step} begun" if in_loop.step != steps else ""
        return f" after {words.count(steps, 'backward pass', 'backward passes')}", begun
    fewer, more = _times(graph, short, in_loop.call), _times(graph, long, in_loop.call)
    if 0 < fewer < more:
        return f" after {words.count(fewer, 'call')} of {say.call(in_loop.call)}", f", in call {more}"
    return "", ""


def _times(graph: WaitGraph, rank: int, call: Call) -> int:
    """How often the rank has made that call from that line."""
    transitions = graph.processes[rank].trail
    return sum(one.count for one in transitions if (one.target.name, one.target.path) == (call.name, call.path))
