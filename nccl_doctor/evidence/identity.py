"""Resolves who is who: which processes form one world, and which rank a process that never joined is."""

from typing import NamedTuple

from ..model import Process
from ..probe.node import RANK_VARIABLES
from ..rundir import StoredProcess


class Seen(NamedTuple):
    stored: StoredProcess
    process: Process

    @property
    def restart(self) -> str:
        return self.stored.environment.get("TORCHELASTIC_RESTART_COUNT", "")

    @property
    def launcher_rank(self) -> int | None:
        environment = self.stored.environment
        value = next((environment[name] for name in RANK_VARIABLES if name in environment), "")
        return int(value) if value.isdecimal() else None

    def outlived(self, other: "Seen") -> bool:
        """Whether this process was still there when the other one started."""
        ended = self.stored.ended
        return ended is None or (self.process.host == other.process.host and ended > other.stored.started)


class World:
    def __init__(self, first: Seen) -> None:
        self.members = [first]
        self.by_rank = {first.process.rank: first}

    def add(self, seen: Seen) -> None:
        self.members.append(seen)
        self.by_rank[seen.process.rank] = seen

    @property
    def size(self) -> int:
        sizes = [seen.process.world_size for seen in self.members if seen.process.world_size]
        return max(sorted(set(sizes)), key=sizes.count) if sizes else len(self.members)

    @property
    def launched(self) -> int | None:
        """torchrun starts its ranks only once all nodes have met, so its world size can be trusted."""
        first = self.members[0]
        size = first.stored.environment.get("WORLD_SIZE", "")
        return int(size) if first.restart and size.isdecimal() else None


def worlds(everyone: list[Seen]) -> list[World]:
    """Oldest first. Restarts, commands run one after another, and helpers with a group of their own differ."""
    found: list[World] = []
    joined = sorted((seen for seen in everyone if seen.process.joined), key=lambda seen: seen.stored.started)
    parents = {(seen.process.host, seen.process.pid): seen for seen in joined}
    for seen in joined:
        parent = parents.get((seen.process.host, seen.stored.parent))
        world = next((w for w in reversed(found) if _belongs(seen, w, parent, strictly=True)), None)
        world = world or next((w for w in reversed(found) if _belongs(seen, w, parent, strictly=False)), None)
        if world is None:
            found.append(World(seen))
        else:
            world.add(seen)
    outsiders = [seen for seen in everyone if not seen.process.joined]
    if not found:
        return _before_any_join(outsiders)
    for world in found:
        _add_absentees(world, outsiders)
    return found


def launcher_was_signalled(world: World, everyone: list[Seen]) -> bool:
    """Whether the ranks' parent, such as torchrun, was itself ended from outside."""
    parents = {(seen.process.host, seen.stored.parent) for seen in world.members}
    for seen in everyone:
        if (seen.process.host, seen.process.pid) in parents and not seen.process.joined:
            errors = {event.error.type for event in seen.process.events if event.error is not None}
            if errors & {"SignalException", "KeyboardInterrupt"} or (seen.stored.status or 0) < 0:
                return True
    return False


def _belongs(seen: Seen, world: World, parent: Seen | None, strictly: bool) -> bool:
    first, process = world.members[0], seen.process
    if first.restart != seen.restart or 1 in (process.world_size, first.process.world_size):
        return False
    same_address = first.process.address == process.address
    holder = world.by_rank.get(process.rank)
    if holder is not None:  # Two processes that claim one rank at once are a fault of this world.
        return same_address and holder is not parent and holder.outlived(seen) and _is_starting(world)
    if strictly:
        return same_address and any(member.outlived(seen) for member in world.members)
    # One host has many names, and a rank with a wrong address is still meant for this world.
    return first.process.world_size == process.world_size and (
        first.stored.parent == seen.stored.parent or any(member.outlived(seen) for member in world.members)
    )


def _is_starting(world: World) -> bool:
    return bool(world.members[0].process.address) or len(world.by_rank) < world.size


def _add_absentees(world: World, outsiders: list[Seen]) -> None:
    missing = [rank for rank in range(world.size) if rank not in world.by_rank]
    if not missing:
        return
    first = world.members[0]
    candidates = [seen for seen in outsiders if seen.restart == first.restart]
    if all(seen.launcher_rank == seen.process.rank for seen in world.members):
        parents = {(seen.process.host, seen.stored.parent) for seen in world.members}
        pids = {(seen.process.host, seen.process.pid) for seen in candidates}
        # Children inherit the variable, so a sibling of the other ranks comes first, then the topmost.
        candidates.sort(
            key=lambda seen: (
                (seen.process.host, seen.stored.parent) not in parents,
                (seen.process.host, seen.stored.parent) in pids,
            )
        )
        for seen in candidates:
            if seen.launcher_rank in missing and seen.launcher_rank not in world.by_rank:
                _name(seen, seen.launcher_rank, world)
        missing = [rank for rank in missing if rank not in world.by_rank]
    # No variable says: take the ranks' siblings in the order they were started, if that fits all who joined.
    siblings = [
        seen
        for seen in (*world.members, *(seen for seen in candidates if seen.process.rank is None))
        if (seen.process.host, seen.stored.parent) == (first.process.host, first.stored.parent)
    ]
    unknown = [seen for seen in siblings if seen.process.rank is None]
    siblings.sort(key=lambda seen: seen.process.pid)
    if len(missing) == len(unknown) == 1:
        _name(unknown[0], missing[0], world)
    elif len(siblings) == world.size and all(s.process.rank in (None, i) for i, s in enumerate(siblings)):
        for rank in missing:
            _name(siblings[rank], rank, world)


def _name(seen: Seen, rank: int | None, world: World) -> None:
    if seen.process.rank is None:
        seen.process.rank = rank
        world.add(seen)


def _before_any_join(outsiders: list[Seen]) -> list[World]:
    """A rank can crash before anyone has joined. Only torchrun's variables are sure to mean ranks."""
    found: dict[str, World] = {}
    for seen in sorted(outsiders, key=lambda seen: seen.stored.started):
        size = seen.stored.environment.get("WORLD_SIZE", "")
        if "RANK" in seen.stored.environment and seen.launcher_rank is not None and size.isdecimal():
            world = found.get(seen.restart)
            if world is None or seen.launcher_rank not in world.by_rank:
                seen.process.rank, seen.process.world_size = seen.launcher_rank, int(size)
                if world is None:
                    found[seen.restart] = World(seen)
                else:
                    world.add(seen)
    return list(found.values())
