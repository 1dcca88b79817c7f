"""The worlds of a job that runs several at once, such as a trainer's and an inference engine's."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from msgspec import Struct


class World(Struct, frozen=True):
    """One world's share of a Job that holds several. Such a Job numbers its ranks through, world after world."""

    number: int
    """From 1. It is 0 if the Job has no other world."""
    first: int
    """The Job's number for this world's rank 0."""
    size: int
    launched: int | None = None
    tasks: int | None = None
    """This and `launched` are as in `Job`."""

    @property
    def ranks(self) -> range:
        return range(self.first, self.first + self.size)


class Membership(Struct, frozen=True):
    """A process's place in a group that it made by hand. It knows nothing of the other members."""

    group: str
    """The group's id. That `Group`, and the peers of the calls on it, use the group's own numbers for its members."""
    store: str
    """The same on all processes that met at one store, under one prefix."""
    number: int


def world_of(worlds: Sequence[World], rank: int) -> World:
    return worlds[bisect_right(worlds, rank, key=lambda world: world.first) - 1]


def by_world(worlds: Sequence[World], ranks: Iterable[int]) -> dict[int | None, list[int]]:
    """Sorts a Job's ranks by the number of their world, each with the number that it has there."""
    found: dict[int | None, list[int]] = {}
    for rank in sorted(set(ranks)):
        world = world_of(worlds, rank)
        found.setdefault(world.number, []).append(rank - world.first)
    return found
