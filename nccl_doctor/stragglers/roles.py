"""Sorts the ranks into roles. Only ranks of one role are compared."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..rundir.timing import NodeTiming, RankTiming, Window

Key = tuple[str, int]
"""A rank's world, and its number there."""


class Timed(NamedTuple):
    host: str
    own: RankTiming
    lines: Sequence[tuple[str, int, str]]

    @property
    def key(self) -> Key:
        return self.own.world, self.own.rank


class Measured(NamedTuple):
    """A rank, with one of its windows."""

    timed: Timed
    window: Window
    busy: float


Role = list[Measured]
"""The ranks of one role, from the least busy to the busiest."""


def timed_ranks(nodes: Iterable[tuple[str, NodeTiming]]) -> list[Timed]:
    return [Timed(host, rank, node.lines) for host, node in nodes for rank in node.ranks if rank.windows]


def by_world(ranks: Iterable[Timed]) -> list[list[list[Timed]]]:
    """The ranks of each role of each world."""
    worlds: dict[str, list[Timed]] = defaultdict(list)
    for timed in ranks:
        worlds[timed.own.world].append(timed)
    return [_by_role(members) for members in worlds.values()]


def measure(role: Iterable[Timed], level: int) -> Role:
    """`level` picks a window, from 0 for the shortest. Ranks that do not have it yet are left out."""
    windows = ((timed, timed.own.windows[level]) for timed in role if level < len(timed.own.windows))
    return sorted((Measured(*pair, sum(pair[1].activities.values())) for pair in windows), key=lambda one: one.busy)


def typical(role: Role) -> Role:
    """A few ranks around the lower median. They are typical for as long as no more than half of the role is slow."""
    middle = max(len(role) - 2, 0) // 2
    return role[max(middle - 4, 0) : middle + 1]


def _by_role(ranks: list[Timed]) -> list[list[Timed]]:
    stages = _stages(ranks)
    roles: dict[tuple[int, int], list[Timed]] = defaultdict(list)
    for timed in ranks:
        roles[timed.own.role, stages.get(timed.own.rank, 0)].append(timed)
    return list(roles.values())


def _stages(ranks: list[Timed]) -> dict[int, int]:
    """Each rank's position among the ranks that p2p ops connect it to.

    A pipeline's inner stages run the same lines on different layers, so their code does not tell them apart.
    """
    linked: dict[int, set[int]] = defaultdict(set)
    for timed in ranks:
        for peer in timed.own.peers:
            linked[timed.own.rank].add(peer)
            linked[peer].add(timed.own.rank)
    stages: dict[int, int] = {}
    for first in linked:
        pipeline, added = set[int](), set() if first in stages else {first}
        while added:
            pipeline |= added
            added = {peer for rank in added for peer in linked[rank]} - pipeline
        stages.update((rank, stage) for stage, rank in enumerate(sorted(pipeline)))
    return stages
