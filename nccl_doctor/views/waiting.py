"""Who waits for whom. Ranks in the same state form one RankSet, so that the picture does not grow with the job."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ..analysis import Wording, words
from ..analysis.waitgraph.backends import signature
from ..analysis.waitgraph.graph import PendingOp
from ..analysis.waitgraph.rank_status import RankState
from ..analysis.waitgraph.stacks import place
from ..model import Op, Position, Verdict, World
from .marks import ORDER, Mark, briefly

MAX_CYCLE = 32
# A culprit of these kinds waits for nobody, whatever it has queued.
_AT_REST = ("device-stall", "rank-frozen", "rank-died", "missing-rank")


@dataclass(eq=False)
class RankSet:
    mark: Mark
    doing: str
    place: str
    source: str
    worlds: tuple[World, ...] = ()
    ranks: list[int] = field(default_factory=list)
    needs: "list[RankSet]" = field(default_factory=list)
    behind: "dict[RankSet, Op]" = field(default_factory=dict)
    """For those of `needs` that it waits for in another call than the one that it is `doing`."""
    depth: int | None = None
    """How many waits lie between it and a root, which is a set that is blamed or waits for nobody.

    None if no chain of waits leads to a root.
    """

    @cached_property
    def name(self) -> str:
        return briefly(self.ranks, self.worlds)


class Chain(NamedTuple):
    sets: list[RankSet]
    """Each waits for the next."""
    back_to: RankSet | None
    """What the last waits for, if that closes a cycle."""


class Waiting:
    def __init__(
        self, verdict: Verdict, say: Wording, marks: Mapping[int, Mark], positions: Mapping[int, Position]
    ) -> None:
        at_rest = {rank for finding in verdict.findings if finding.kind in _AT_REST for rank in finding.culprits}
        self._say = say
        self._graph = graph = say.graph
        self._positions = positions
        self._of_rank: dict[int, RankSet] = {}
        by_state: dict[Hashable, RankSet] = {}
        pending_ops: dict[RankSet, tuple[PendingOp, ...]] = {}
        for rank, mark in marks.items():
            is_held = rank in graph.processes and graph.state(rank) not in (RankState.CRASHED, RankState.FROZEN)
            held = graph.leading_blockers(rank) if is_held else []
            at = tuple(graph.pending_op(rank, blocker.op) for blocker in held)
            key = (mark, id(positions.get(rank)), at, held[0].op.call if held else None)
            if key not in by_state:
                by_state[key] = self._new(rank, mark)
                pending_ops[by_state[key]] = () if rank in at_rest else at
            self._of_rank[rank] = by_state[key]
            by_state[key].ranks.append(rank)
        self.sets = sorted(by_state.values(), key=lambda rank_set: ORDER[rank_set.mark])
        self._connect(pending_ops)
        if not graph.pending_ops:  # Stacks alone show who waits, and the verdict for whom.
            awaited = [rank_set for rank_set in self.sets if rank_set.ranks[0] in at_rest]
            for rank_set in self.sets:
                rank_set.needs = awaited if rank_set.mark is Mark.WAITING else []
        self.roots = self._measure()

    def chain(self, rank: int) -> Chain:
        """From a rank to the root, and on round the cycle if the root is in one."""
        sets = [self._of_rank[rank]]
        while sets[-1].depth:
            sets.append(next(rank_set for rank_set in sets[-1].needs if rank_set.depth == sets[-1].depth - 1))
        path = _path(sets[-1], set(sets).__contains__)
        return Chain([*sets, *path[:-1]], path[-1] if path else None)

    def _new(self, rank: int, mark: Mark) -> RankSet:
        position = self._positions.get(rank)
        if position is not None:
            where = f"{position.file.rpartition('/')[2]}:{position.line}" if position.file else ""
            return RankSet(mark, position.doing, where, position.source, self._graph.job.worlds)
        held = self._graph.leading_blockers(rank) if rank in self._graph.processes else []
        frame = place(held[0].op.call.path) if held else None
        idle = mark.label if mark is Mark.NO_EVIDENCE else ""
        doing = self._say.operation(held[0].op, details=True) if held else idle
        return RankSet(mark, doing, words.line(frame), frame.source if frame else "", self._graph.job.worlds)

    def _connect(self, pending_ops: dict[RankSet, tuple[PendingOp, ...]]) -> None:
        absent: dict[PendingOp, list[RankSet]] = {}
        for rank_set, at in pending_ops.items():
            needed: dict[RankSet, PendingOp] = {}
            for pending in at:
                if pending not in absent:
                    absent[pending] = self._sets(self._absent(pending))
                others = absent[pending]
                if pending.mismatched:
                    own = signature(pending.ops[rank_set.ranks[0]].call)
                    others = others + self._sets([r for r, op in pending.ops.items() if signature(op.call) != own])
                needed = dict.fromkeys(others, pending) | needed
            needed.pop(rank_set, None)
            rank_set.needs = sorted(needed, key=lambda other: needed[other] is not at[0])
            rank_set.behind = {other: m.waiting[rank_set.ranks[0]].op for other, m in needed.items() if m is not at[0]}

    def _absent(self, pending: PendingOp) -> list[int]:
        gone = [rank for rank in pending.ops if self._graph.state(rank) in (RankState.CRASHED, RankState.FROZEN)]
        return [*pending.missing, *(rank for held in pending.edges.values() for rank in held), *gone]

    def _sets(self, ranks: list[int]) -> list[RankSet]:
        return list(dict.fromkeys(self._of_rank[rank] for rank in ranks if rank in self._of_rank))

    def _measure(self) -> list[RankSet]:
        needed_by: dict[RankSet, list[RankSet]] = {}
        for rank_set in self.sets:
            for other in rank_set.needs:
                needed_by.setdefault(other, []).append(rank_set)
        roots: list[RankSet] = []
        culprits, suspects = ([k for k in self.sets if k.mark is mark] for mark in (Mark.CULPRIT, Mark.SUSPECT))
        for candidates in (culprits, suspects, [rank_set for rank_set in self.sets if not rank_set.needs]):
            reached = [rank_set for rank_set in candidates if rank_set.depth is None]
            roots += reached
            for rank_set in reached:
                rank_set.depth = 0
            for rank_set in reached:
                for waiter in needed_by.get(rank_set, ()):
                    if waiter.depth is None:
                        waiter.depth = (rank_set.depth or 0) + 1
                        reached.append(waiter)
        return roots


def _path(start: RankSet, arrived: Callable[[RankSet], bool]) -> list[RankSet]:
    """The shortest path of waits, without `start`. Empty if there is none."""
    paths: dict[RankSet, list[RankSet]] = {start: []}
    reached = [start]
    for rank_set in reached:
        for following in rank_set.needs if len(paths[rank_set]) < MAX_CYCLE else ():
            if arrived(following):
                return [*paths[rank_set], following]
            if following not in paths:
                paths[following] = [*paths[rank_set], following]
                reached.append(following)
    return []
