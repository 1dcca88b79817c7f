"""Decides the verdict's `kind` for a conflict that has been judged."""

from itertools import islice

from ...model import Call, Kind
from .. import phases
from ..waitgraph.backends import makes_groups
from ..waitgraph.graph import WaitGraph
from ..waitgraph.stacks import loops, place
from . import flags, phase_loops, uneven_steps
from .conflicts import Conflict
from .culprit import Blame, divergence_of

MAX_TRACED = 8
"""The most culprits whose first divergence is looked for."""


class Classification:
    """The facts about a conflict from which its kind is decided, and its text is made."""

    def __init__(self, graph: WaitGraph, conflict: Conflict, blame: Blame) -> None:
        self.graph = graph
        self.conflict = conflict
        self.blame = blame
        self.current_ops = conflict.current_ops
        self.ops = [op for op in self.current_ops.values() if op is not None]
        self._culprit_left = bool(blame.culprits) and all(self.current_ops[r] is None for r in blame.culprits)
        is_explained = bool(blame.errors or blame.shifts or blame.withheld)
        self.set_flag = None if is_explained or blame.rank_only else self._set_flag()
        is_explained = is_explained or self.set_flag is not None or self._culprit_exited_early()
        in_phase = None if is_explained or blame.rank_only else self._uneven_phase()
        self.uneven_phase = in_phase.phase if in_phase else None
        has_history = not (is_explained or in_phase or uneven_steps.differing_loader_lengths(graph, conflict))
        traced = sorted(blame.culprits)[:MAX_TRACED] if has_history else []
        self.divergences = {rank: divergence for rank in traced if (divergence := divergence_of(graph, conflict, rank))}
        for rank, call in blame.rank_only.items():  # Any other divergence is that call's consequence.
            if rank in self.divergences and self.divergences[rank].stops[0].path != call.op.call.path:
                del self.divergences[rank]
        self.divergence = self.divergences.get(min(blame.culprits, default=-1))
        is_explained = is_explained or bool(blame.rank_only)
        self.uneven = in_phase.uneven if in_phase else None if is_explained else self._uneven_steps()
        self.about_creation = not blame.errors and self.uneven is None and self._is_about_creation()
        self.kind = self._kind()

    def _set_flag(self) -> flags.SetFlag | None:
        """A flag that tells the culprits from the other ranks."""
        found = flags.one_sided(self.graph, self.conflict)
        return found if found is not None and self.blame.culprits in (set(), found.ranks, found.others) else None

    def _uneven_phase(self) -> phase_loops.UnevenPhase | None:
        found, culprits = phase_loops.uneven_phase(self.graph, self.conflict), self.blame.culprits
        return found if found is not None and culprits <= {*found.uneven.fewer, *found.uneven.more} else None

    def _uneven_steps(self) -> uneven_steps.Uneven | None:
        if self._diverged_within_a_step() or self._took_another_branch():
            return None
        return uneven_steps.uneven(self.graph, self.conflict, self.blame.culprits)

    def _culprit_exited_early(self) -> bool:
        exits = (self.graph.statuses[rank].exit for rank in self.blame.culprits)
        return self._culprit_left and any(uneven_steps.exited_early(call, self.ops[0]) for call in exits)

    def _diverged_within_a_step(self) -> bool:
        """Steps are counted by backward passes, so a divergence that involves none leaves the counts equal."""
        return self.divergence is not None and not self.divergence.is_backward and any(op.step for op in self.ops)

    def _took_another_branch(self) -> bool:
        """In a conflict of p2p ops, a culprit made its call from another line than its own pattern predicts."""
        breaks = self.blame.pattern_breaks.values()
        return self.conflict.has_p2p and any(found.op.call.path != found.expected.call.path for found in breaks)

    def _is_about_creation(self) -> bool:
        """A side is making a group, or uses one that the other side has not made."""
        used = {op.call.group for op in self.ops if makes_groups(op.call)}
        histories = self.graph.matching.histories
        if not self.graph.job.records_group_creation:
            return False
        if self._culprit_left or any(op.call.name == "init_process_group" for op in self.ops):
            return False
        return any(op.call.makes_subgroup for op in self.ops) or any(
            key not in histories[rank].groups and rank in self.graph.job.groups[key].ranks
            for rank in self.current_ops
            for key in used
        )

    def _kind(self) -> Kind:
        conflict = self.conflict
        if self.about_creation or self.blame.shifts:
            return "group-order"
        if self.set_flag is not None:
            return "collective-mismatch" if self.set_flag.flag.leads_to else "uneven-steps"
        if self.blame.rank_only and not conflict.has_p2p:
            return "collective-mismatch"
        if self.uneven is not None or (self.divergence is not None and self.divergence.is_backward):
            return "uneven-steps"
        if self._culprit_left and self.divergence is None and not self.blame.withheld:
            return "rank-died"
        if conflict.has_p2p:
            return "p2p-mismatch"
        if conflict.form == "left":
            return "collective-mismatch" if self.blame.culprits else "rank-died"
        if conflict.form == "cycle" and not self.blame.errors and not self.divergence and self._only_order_differs():
            return "group-order"
        return "collective-mismatch"

    def _only_order_differs(self) -> bool:
        """False if a side has left the others' loop, gone on to a barrier, or broken its pattern earlier."""
        earlier = any(d.op is not self.current_ops[rank] and d.op.index < self._index(rank)
                      for rank, d in self.blame.pattern_breaks.items())  # fmt: skip
        if len({op.call.name == "barrier" for op in self.ops}) > 1 and not any(loops(op.call.path) for op in self.ops):
            return False
        return not earlier and not self.phase_advice() and len({bool(loops(op.call.path)) for op in self.ops}) == 1

    def _index(self, rank: int) -> float:
        op = self.current_ops[rank]
        return float("inf") if op is None else op.index

    def differing(self) -> str:
        """The argument that differs, where the operation itself is the same."""
        calls = {op.call for op in self.ops}
        if self.conflict.form != "mismatch" or (len({c.name for c in calls}) > 1 and not self.conflict.has_p2p):
            return ""
        fields = {"dtype": "dtype", "numel": "shape", "reduce_op": "reduce op", "peer": "root"}
        return next((word for name, word in fields.items() if len({getattr(c, name) for c in calls} - {None}) > 1), "")

    def lines_differ(self) -> bool:
        """Whether each side of a mismatch called its collective from lines that no other side did."""
        lines = [{place(op.call.path) for op in side.values() if op is not None} for side in self.conflict.sides]
        distinct = set().union(*lines)
        return not self.conflict.has_p2p and None not in distinct and len(distinct) == sum(map(len, lines))

    def phase_advice(self) -> str:
        """A framework's advice for a phase that only one side is in, or that a culprit was in when it diverged."""
        earlier = [text for divergence in self.divergences.values() for text in _advice(divergence.stops[0])]
        extra = [text for call in islice(self.blame.rank_only.values(), 1) for text in _advice(call.op.call)]
        sides = sorted(self.conflict.sides, key=self.blame.culprits.isdisjoint)
        found = [_advice(op.call) for side in sides for op in islice(filter(None, side.values()), 1)]
        shared = set.intersection(*map(set, found)) if len(found) == len(sides) else set()
        if self.blame.rank_only or any(not divergence.skipped for divergence in self.divergences.values()):
            found = found[:1]  # After a culprit's extra call, the others are rightly in whichever phase came next.
        now = [text for advice in found for text in advice if text not in shared]
        return next(iter(earlier + extra + now), "")


def _advice(call: Call) -> list[str]:
    """That of the outermost framework comes first, since the user's code called that one."""
    return [phase.advice for phase in phases.of_call(call) if phase.advice]
