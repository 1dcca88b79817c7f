"""Finds a callback that told a trainer to stop, save, evaluate or log on one side of a conflict only.

The probe counts each time that a callback switches such a flag on. The counts are in `Process.trail`.
"""

from typing import NamedTuple

from ...frameworks import FLAGS, Flag
from ...model import Call, Op, Process, Transition
from .. import phases
from ..waitgraph.graph import WaitGraph
from .conflicts import Conflict, Side

MAX_SIDES = 8

UNREAD = "?"
"""Follows the name of a flag that was given a tensor, whose value the probe does not read."""


class SetFlag(NamedTuple):
    flag: Flag
    event: Call
    """Where it was set."""
    ranks: frozenset[int]
    others: frozenset[int]
    times: int
    usually: int
    """How often it was set on the others."""
    steps: int
    """How many backward passes had begun when that line first set it."""


def one_sided(graph: WaitGraph, conflict: Conflict) -> SetFlag | None:
    """A flag that some sides have just set, and the rest have not."""
    if len(conflict.sides) > MAX_SIDES or not all(graph.processes[rank].trail for rank in conflict.current_ops):
        return None
    sampled = [graph.processes[min(side)] for side in conflict.sides]
    names = {transition.target.name for process in sampled for transition in process.trail}
    usable = (flag for name, flag in FLAGS.items() if name in names and name + UNREAD not in names)
    return next(filter(None, (_compared(graph, conflict, flag) for flag in usable)), None)


def _compared(graph: WaitGraph, conflict: Conflict, flag: Flag) -> SetFlag | None:
    counts = {rank: sum(one.count for one in _settings(graph.processes[rank], flag)) for rank in conflict.current_ops}
    if len(set(counts.values())) != 2:
        return None
    times, usually = max(counts.values()), min(counts.values())
    ranks = frozenset(rank for rank, count in counts.items() if count == times)
    if any(not ranks.isdisjoint(side) and not side.keys() <= ranks for side in conflict.sides):
        return None  # Ranks agree on their call whether they set it or not.
    others = frozenset(counts) - ranks
    process = graph.processes[min(ranks)]
    setting = _extra_setting(process, graph.processes[min(others)], flag)
    is_recent = setting.count == 1 and process.steps - setting.steps <= 1
    if not (is_recent or _is_obeying(flag, conflict.current_ops, min(ranks), min(others))):
        return None
    return SetFlag(flag, setting.target, ranks, others, times, usually, setting.steps)


def _settings(process: Process, flag: Flag) -> list[Transition]:
    return [transition for transition in process.trail if transition.target.name == flag.name]


def _extra_setting(process: Process, other: Process, flag: Flag) -> Transition:
    """The latest of the lines that set the flag more often than on the other rank."""
    theirs = {one.target.path: one.count for one in _settings(other, flag)}
    settings = _settings(process, flag)
    return max(settings, key=lambda one: (one.count > theirs.get(one.target.path, 0), one.steps))


def _is_obeying(flag: Flag, current_ops: Side, rank: int, other: int) -> bool:
    """Whether only the first rank is in the phase that the flag starts."""

    def is_in_phase(op: Op | None) -> bool:
        return op is not None and any(phase.text == flag.leads_to for phase in phases.of_call(op.call))

    return is_in_phase(current_ops[rank]) and not is_in_phase(current_ops[other])
