"""Finds the worlds of a run, and works out the rank of each process that never called `init_process_group`."""

from . import ray_worlds
from .worlds import SeenProcess, World, joined_worlds


def worlds(everyone: list[SeenProcess]) -> list[World]:
    """Returns the worlds, oldest first."""
    found = joined_worlds([seen for seen in everyone if seen.process.joined])
    outsiders = [seen for seen in everyone if not seen.process.joined]
    if not found:
        return _before_any_join(outsiders)
    for world in found:
        _add_absentees(world, outsiders)
    if any(seen.stored.ray for seen in everyone):
        _complete_under_ray(found, everyone)
    return found


def _complete_under_ray(found: list[World], everyone: list[SeenProcess]) -> None:
    in_use = {id(s.stored) for world in found if not all(s.is_released for s in world.members) for s in world.members}
    free = [seen for seen in everyone if id(seen.stored) not in in_use]
    for world in found:
        ray_worlds.add_absent_actors(world, free)
        ray_worlds.add_callers(world, everyone)
        ray_worlds.note_dismissals(world, everyone)


def restarts(found: list[World]) -> list[list[int]]:
    """For each time that the last torchrun started its ranks, the indexes in `found` of the worlds that they made.

    The result is empty if torchrun started them only once.
    """
    launchers = [{(s.process.host, s.stored.parent) for s in world.members if s.restart} for world in found]
    last = next(filter(None, reversed(launchers)), set())
    starts: list[list[int]] = []
    for at in (at for at, parents in enumerate(launchers) if parents & last):
        start = next((start for start in starts if any(_side_by_side(found[at], found[it]) for it in start)), None)
        if start is None:
            starts.append([at])
        else:
            start.append(at)
    return starts if len(starts) > 1 else []


def _side_by_side(one: World, other: World) -> bool:
    """Whether these two worlds were made at the same time, by different ranks of one torchrun start."""
    if not {seen.launcher_rank for seen in one.members}.isdisjoint(seen.launcher_rank for seen in other.members):
        return False
    theirs = {(seen.process.host, seen.stored.parent, seen.restart): seen for seen in other.members}
    pairs = ((seen, theirs.get((seen.process.host, seen.stored.parent, seen.restart))) for seen in one.members)
    return any(sibling and seen.overlaps(sibling) for seen, sibling in pairs)


def launcher_was_signalled(world: World, everyone: list[SeenProcess]) -> bool:
    """Whether the ranks' parent process, such as torchrun, was itself ended by a signal."""
    parents = {(seen.process.host, seen.stored.parent) for seen in world.members}
    for seen in everyone:
        if (seen.process.host, seen.process.pid) in parents and not seen.process.joined:
            errors = {event.error.type for event in seen.process.events if event.error is not None}
            if errors & {"SignalException", "KeyboardInterrupt"} or (seen.stored.status or 0) < 0:
                return True
    return False


def _add_absentees(world: World, outsiders: list[SeenProcess]) -> None:
    """Finds the world's missing ranks among the processes that never joined, and adds them to it."""
    if not _missing_ranks(world):
        return
    on_host = {seen.process.host: seen for seen in world.members}
    candidates = [seen for seen in outsiders if _is_like(seen, on_host.get(seen.process.host), world)]
    if all(seen.launcher_rank == seen.process.rank for seen in world.members):
        _assign_by_variable(world, candidates)
    if not world.first.is_ray_worker:  # Ray hands out its processes in any order.
        _assign_by_start_order(world, candidates)


def _missing_ranks(world: World) -> list[int]:
    return [rank for rank in range(world.size) if rank not in world.by_rank]


def _assign_by_variable(world: World, candidates: list[SeenProcess]) -> None:
    """Uses the rank in each candidate's environment, such as `RANK`."""
    parents = {_parent(seen) for seen in world.members}
    pids = {(seen.process.host, seen.process.pid) for seen in candidates}
    wanted, variables = set(_missing_ranks(world)), {seen.rank_variable for seen in world.members}
    # Child processes inherit the variable. Prefer a sibling of the other ranks, and then a process over its children.
    for seen in sorted(candidates, key=lambda seen: (_parent(seen) not in parents, _parent(seen) in pids)):
        if seen.rank_variable in variables and seen.launcher_rank in wanted:
            _assign(seen, seen.launcher_rank, world)


def _assign_by_start_order(world: World, candidates: list[SeenProcess]) -> None:
    """Numbers the ranks' sibling processes in the order that they started, if that fits every rank that joined."""
    missing = _missing_ranks(world)
    unranked = [seen for seen in candidates if seen.process.rank is None]
    siblings = [seen for seen in (*world.members, *unranked) if _parent(seen) == _parent(world.first)]
    if len(siblings) != world.size:
        return
    unknown = [seen for seen in siblings if seen.process.rank is None]
    siblings.sort(key=lambda seen: seen.process.pid)
    if len(missing) == len(unknown) == 1:
        _assign(unknown[0], missing[0], world)
    elif all(seen.process.rank in (None, position) for position, seen in enumerate(siblings)):
        for rank in missing:
            _assign(siblings[rank], rank, world)


def _parent(seen: SeenProcess) -> tuple[str, int]:
    return seen.process.host, seen.stored.parent


def _is_like(seen: SeenProcess, neighbour: SeenProcess | None, world: World) -> bool:
    """Whether a process that has not joined was started together with this world's ranks.

    `neighbour` is a member of the world on the same host, if there is one.
    """
    if neighbour is not None:
        return (seen.restart, seen.step) == (neighbour.restart, neighbour.step)
    # Restart counts can differ between nodes, so a live process fits a live world regardless. One that has ended may be
    # from an earlier attempt.
    is_current = seen.restart == world.first.restart or (world.is_alive and seen.stored.ended is None)
    return seen.step == world.first.step and bool(seen.restart) == bool(world.first.restart) and is_current


def _assign(seen: SeenProcess, rank: int | None, world: World) -> None:
    if seen.process.rank is None and rank not in world.by_rank:
        seen.process.rank = rank
        world.add(seen)


def _before_any_join(outsiders: list[SeenProcess]) -> list[World]:
    """Builds worlds for a job that crashed before any rank joined. Only `RANK` and `WORLD_SIZE` are trusted
    for that.
    """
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
