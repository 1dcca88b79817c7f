"""Recognises ranks that ran a framework's own loop, such as an evaluation or `generate`, for different lengths."""

from itertools import permutations
from typing import NamedTuple

from ...frameworks import Phase
from ...model import Op, Process
from .. import phases
from ..waitgraph.graph import WaitGraph
from .conflicts import Conflict
from .uneven_steps import MAX_SIDES, Uneven


class UnevenPhase(NamedTuple):
    phase: Phase
    uneven: Uneven


def uneven_phase(graph: WaitGraph, conflict: Conflict) -> UnevenPhase | None:
    """The outermost such loop that two sides entered in the same step, and that one left after fewer calls."""
    for fewer, more in permutations(conflict.sides[:MAX_SIDES], 2):
        leaver, stayer = min(fewer), min(more)
        inside, outside = more[stayer], fewer[leaver]
        if inside is None or inside.step is None:
            continue
        for phase in phases.loops_of(inside.call):
            has_left = outside is None or phase not in phases.loops_of(outside.call)
            if has_left and _made_fewer_calls(graph.processes[leaver], graph.processes[stayer], phase, inside):
                return UnevenPhase(phase, Uneven(sorted(fewer), sorted(more)))
    return None


def _made_fewer_calls(leaver: Process, stayer: Process, phase: Phase, inside: Op) -> bool:
    """Whether the leaver was in the phase in the same step, and left it before the call that the other side is in."""

    def is_part(op: Op) -> bool:
        return (op.step, op.call.group) == (inside.step, inside.call.group) and phase in phases.loops_of(op.call)

    fewer = [op for op in leaver.ops if is_part(op)]
    more = [op for op in stayer.ops if op.index <= inside.index and is_part(op)]
    if not fewer or not more or (fewer[-1].seq or 0) >= (inside.seq or 0):
        return False
    # With equal counts, the sides were out of step before the phase began. A long phase outgrows the record, though.
    return len(fewer) < len(more) or more[0] is stayer.ops[0]
