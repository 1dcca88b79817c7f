"""Recognises ranks that ran different numbers of steps.

Typically one rank has left the training loop, and another is still in it and waits for the first.
"""

from collections import Counter
from collections.abc import Container
from itertools import pairwise, product
from typing import NamedTuple

from ...model import Call, Event, Frame, Loader, Op, Process
from ..waitgraph.graph import WaitGraph
from ..waitgraph.rank_status import RankState
from ..waitgraph.stacks import comes_before, loops, place
from .conflicts import Conflict, Side
from .first_divergence import iteration_of

MAX_SIDES = 8

_Loops = frozenset[tuple[str, int]]
"""Loops in the source, each by its file and first line."""


class Uneven(NamedTuple):
    fewer: list[int]
    """The ranks that ran fewer steps."""
    more: list[int]
    skipped: Op | None = None
    """If those ranks skipped a backward pass: the call that came without one before it."""


class _Position(NamedTuple):
    """Where a rank is in its program."""

    process: Process
    op: Op | None
    """Its current call, or None if it has finished."""

    @property
    def steps(self) -> int:
        """How many backward passes the rank had begun at this point."""
        return self.process.steps if self.op is None or self.op.step is None else self.op.step

    @property
    def earlier_ops(self) -> list[Op]:
        return [op for op in self.process.ops if self.op is None or op.index < self.op.index]

    def earlier_like(self, call: Call) -> list[Op]:
        """The rank's earlier calls of the same kind: from the same line or, failing that, from the same loop."""
        ops = self.earlier_ops
        same_line = [op for op in ops if op.call.path == call.path and op.call.name == call.name]
        inside = loops(call.path)
        if same_line or not inside:
            return same_line
        return [op for op in ops if _is_same_kind(op.call, call) and loops(op.call.path) == inside]


def uneven(graph: WaitGraph, conflict: Conflict, culprits: set[int]) -> Uneven | None:
    """Two sides that ran different numbers of steps, if there are such. Sides with a culprit are tried first."""
    sides = sorted(conflict.sides, key=lambda side: culprits.isdisjoint(side))[:MAX_SIDES]
    for fewer, more in product(sides, sides):
        if fewer is more or (culprits and culprits.isdisjoint({*fewer, *more})):
            continue
        behind, ahead = _first_rank(graph, fewer), _first_rank(graph, more)
        if ahead.op is None:
            continue
        if _left_loop_early(behind, ahead, ahead.op):
            return Uneven(sorted(fewer), sorted(more))
        if not conflict.has_p2p and _skipped_backward(behind, ahead.op):
            return Uneven(sorted(fewer), sorted(more), behind.op)
    return _by_loader_length(graph, conflict, sides)


def _first_rank(graph: WaitGraph, side: Side) -> _Position:
    rank, op = next(iter(side.items()))
    return _Position(graph.processes[rank], op)


def _is_same_kind(one: Call, other: Call) -> bool:
    return one.group == other.group and (one.name == other.name or (one.is_p2p and other.is_p2p))


def _loops_of(op: Op | None) -> _Loops:
    """The loops around a call. Empty if there is no call, or if they are unknown."""
    return frozenset() if op is None else loops(op.call.path) or frozenset()


# A rank that left a loop, or skipped a backward pass.


def _left_loop_early(leaver: _Position, stayer: _Position, op: Op) -> bool:
    """Whether `leaver` has left the loop in which `stayer` called `op`, and ran fewer iterations of it."""
    stayer_loops = loops(op.call.path)
    leaver_loops = frozenset() if leaver.op is None else loops(leaver.op.call.path)
    if not stayer_loops or leaver_loops is None:
        return _left_unseen_loop_early(leaver, op)
    left = stayer_loops - leaver_loops
    if not left:
        return False
    shorter, longer = batches(leaver.process, left), batches(stayer.process, left)
    if shorter is not None and longer is not None and shorter < longer:
        return True
    if stayer_loops & leaver_loops and shorter and shorter == longer:
        drawn = _batches_drawn_in(leaver.process, left)
        if drawn and drawn % shorter == 0:
            return False  # Both ranks came to the end of the loader, and the stayer has begun the next epoch.
    return _made_fewer_iterations(leaver, stayer, op, left)


def _left_unseen_loop_early(leaver: _Position, op: Op) -> bool:
    """Where the source shows no loop: the leaver used to make this call, has moved on, and has run fewer steps."""
    earlier = leaver.earlier_like(op.call)
    has_moved_on = leaver.op is None or not leaver.earlier_like(leaver.op.call)
    return bool(earlier) and has_moved_on and max(earlier[-1].step or 0, leaver.steps) < (op.step or 0)


def _made_fewer_iterations(leaver: _Position, stayer: _Position, op: Op, left: _Loops) -> bool:
    """Decides from the two ranks' calls and backward passes, where the lengths of their loaders do not."""
    leaver_calls, stayer_calls = leaver.earlier_like(op.call), stayer.earlier_like(op.call)
    step = op.step or 0
    if not leaver_calls or not stayer_calls:
        return leaver.steps == 0 and step > 0
    loop_runs_backward = any(other.step != op.step for other in stayer_calls)
    if not loop_runs_backward:
        return not op.call.is_p2p and _begins_extra_iteration(leaver, stayer, op, left)
    if op.call.is_p2p:  # A pipeline stage makes a step's first p2p ops before that step's backward passes.
        return step >= leaver.steps
    if (leaver_calls[-1].step or 0) >= step:
        return False
    # If the leaver ran as many backward passes, and this call comes after the pass, it skipped only the call.
    first_step = stayer_calls[0].step
    call_follows_backward = bool(first_step) and first_step == stayer.steps - len(stayer_calls)
    return leaver.steps < step or not call_follows_backward


def _begins_extra_iteration(leaver: _Position, stayer: _Position, op: Op, left: _Loops) -> bool:
    """Whether both ranks made the same calls in the loop so far, so that `op` begins an iteration of its own."""
    leaver_counts, stayer_counts = _calls_per_line(leaver, left), _calls_per_line(stayer, left)
    if not leaver_counts or not stayer_counts or len(leaver_counts) != len({*stayer_counts, op.call.path}):
        return False
    histories_are_whole = leaver.process.ops[0].index == 1 and stayer.process.ops[0].index == 1
    return not histories_are_whole or sorted(leaver_counts.values()) == sorted(stayer_counts.values())


def _calls_per_line(position: _Position, within: _Loops) -> Counter[tuple[Frame, ...]]:
    return Counter(op.call.path for op in position.earlier_ops if within & _loops_of(op))


def _skipped_backward(position: _Position, peers_op: Op) -> bool:
    """Whether a backward pass came before every repetition of the rank's current call, except this last one."""
    if position.op is None:
        return False
    steps = [op.step or 0 for op in (*position.earlier_like(position.op.call), position.op)]
    passes_between = [after - before for before, after in pairwise(steps)]
    if not passes_between or passes_between[-1] != 0 or not all(passes_between[:-1]):
        return False
    return 0 < steps[-1] < (peers_op.step or 0)


def have_left(graph: WaitGraph, conflict: Conflict, found: Uneven) -> dict[int, int]:
    """For each rank whose position is known: 1 if it has left the loop in question, and 0 if it is still in it.

    A rank that has no part in the loop's calls leaves it whoever is right, so it is left out.
    """
    current_ops = conflict.current_ops
    stayers_op = current_ops[found.more[0]]
    left = _loops_of(stayers_op) - _loops_of(current_ops[found.fewer[0]])
    if stayers_op is None or not left:
        return {}
    members = set(graph.job.groups[stayers_op.call.group].ranks)
    votes = {}
    for rank, status in graph.statuses.items():
        blockers = graph.leading_blockers(rank)
        op = current_ops.get(rank) or (blockers[0].op if blockers else None)
        takes_part = rank in members or _may_have_called_in(graph.processes[rank], left)
        if takes_part and (op is not None or status.state is RankState.FINISHED):
            votes[rank] = 0 if left & _loops_of(op) else 1
    return votes


def _may_have_called_in(process: Process, within: _Loops) -> bool:
    is_whole = process.records_waits and (not process.ops or process.ops[0].index == 1)
    return not is_whole or any(within & _loops_of(op) for op in process.ops)


def exited_early(call: Event | None, op: Op) -> bool:
    """Whether an exit call is inside a loop, or on an earlier line than the operation that the other ranks wait in."""
    if call is None or place(call.path) is None:
        return False
    return bool(loops(call.path)) or comes_before(call.path, op.call.path)


# DataLoaders.


def batches(process: Process, within: _Loops | None = None) -> int | None:
    """The length of the loader that one of these loops iterates over or, with no loops given, of the only loader."""
    if within is None:
        return process.loaders[0].batches if len(process.loaders) == 1 else None
    for loader in process.loaders:
        if any((frame.file, frame.line) in within for frame in loader.path[:3]):
            return loader.batches
    return None


def loader_lengths(graph: WaitGraph, conflict: Conflict) -> dict[int, int]:
    """For each rank, the length of the loader that feeds the loop which the conflict is in."""
    within = _loops_of_conflict(conflict)
    worlds = {graph.processes[rank].world for rank in conflict.current_ops}
    processes = {rank: process for rank, process in graph.processes.items() if process.world in worlds}
    lengths = {rank: batches(process, within) for rank, process in processes.items()}
    if all(length is None for length in lengths.values()):
        lengths = {rank: batches(process) for rank, process in processes.items()}
    known = {rank: length for rank, length in lengths.items() if length is not None}
    if len(set(known.values())) > 1:
        return known
    return differing_loader_lengths(graph, conflict) or known


def batches_drawn(graph: WaitGraph, conflict: Conflict) -> dict[int, int]:
    """How many batches each rank has drawn in the conflict's loop. This is known even for a loader with no length."""
    within = _loops_of_conflict(conflict)
    return {rank: _batches_drawn_in(graph.processes[rank], within) for rank in conflict.current_ops}


def _loops_of_conflict(conflict: Conflict) -> _Loops:
    paths = {op.call.path for op in conflict.current_ops.values() if op is not None}
    return frozenset(loop for path in paths for loop in loops(path) or ())


def _batches_drawn_in(process: Process, within: Container[tuple[str, int] | None]) -> int:
    """How many batches the process has drawn on the first line of one of these loops."""
    return sum(
        transition.count
        for transition in process.trail
        if transition.target.name == "batch" and _line(transition.target.path) in within
    )


def _by_loader_length(graph: WaitGraph, conflict: Conflict, sides: list[Side]) -> Uneven | None:
    """The sides with the shortest and the longest loader."""
    lengths = differing_loader_lengths(graph, conflict)
    ordered = sorted((side for side in sides if side.keys() <= lengths.keys()), key=lambda side: lengths[min(side)])
    if ordered and lengths[min(ordered[0])] < lengths[min(ordered[-1])]:
        return Uneven(sorted(ordered[0]), sorted(ordered[-1]))
    return None


def differing_loader_lengths(graph: WaitGraph, conflict: Conflict) -> dict[int, int]:
    """Each rank's length of a loader that differs between the sides and whose loop communicates.

    The ranks need not be in that loop now.
    """
    first, *others = (graph.processes[min(side)] for side in conflict.sides[:MAX_SIDES])
    their_loaders = [loader for other in others for loader in other.loaders]
    for loader in first.loaders:
        differs = any(theirs.path == loader.path and theirs != loader for theirs in their_loaders)
        if differs and any(_loop_communicates(first, event) for event in _batch_events(first, loader)):
            all_loaders = ((rank, own) for rank, process in graph.processes.items() for own in process.loaders)
            return {rank: own.batches for rank, own in all_loaders if own.path == loader.path}
    return {}


def _batch_events(process: Process, loader: Loader) -> list[Call]:
    """The events at which a loader's batches are drawn.

    Inside a framework's trainer, all loaders have the same line of user code. A loader's own events are then those
    whose stack has most in common with the stack on which it began.
    """
    targets = (transition.target for transition in process.trail)
    events = [event for event in targets if event.name == "batch" and _line(event.path) == _line(loader.path)]
    most = max((_shared_depth(event.path, loader.path) for event in events), default=0)
    return [event for event in events if _shared_depth(event.path, loader.path) == most]


def _shared_depth(one: tuple[Frame, ...], other: tuple[Frame, ...]) -> int:
    """How many of their outermost frames two stacks have in common."""
    for depth, (mine, theirs) in enumerate(zip(reversed(one), reversed(other), strict=False)):
        if mine != theirs:
            return depth
    return min(len(one), len(other))


def _line(path: tuple[Frame, ...]) -> tuple[str, int] | None:
    frame = place(path)
    return (frame.file, frame.line) if frame else None


def _loop_communicates(process: Process, batch: Call) -> bool:
    """Whether every iteration of the loop that draws this batch has a call or a backward pass in it."""
    has_empty_iteration = any(transition.source == transition.target == batch for transition in process.trail)
    if has_empty_iteration:
        return False
    return any(event.group or event.name == "backward" for event in iteration_of(process, batch))
