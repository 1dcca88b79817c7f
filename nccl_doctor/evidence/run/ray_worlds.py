"""Completes the worlds of a Ray job: with the actors that have not joined, and with the process that calls them."""

from msgspec.structs import replace

from ...model import MAIN_THREAD, Frame, Process
from ...model.actors import Caller
from .worlds import SeenProcess, World

_WAITS = {"get": "ray.get", "wait": "ray.wait"}


def add_absent_actors(world: World, free: list[SeenProcess]) -> None:
    """Looks for the missing ranks among `free`, the processes that are in no world or have left theirs.

    Only an actor of the members' class can be one. Which of several is which rank is not known.
    """
    missing = [rank for rank in range(world.size) if rank not in world.by_rank]
    kinds = {seen.stored.ray.kind for seen in world.members if seen.stored.ray and seen.process.actor}
    alike = [seen for seen in free if seen.process.actor and seen.stored.ray and seen.stored.ray.kind in kinds]
    if not missing or not world.is_starting:
        return
    alike = [seen for seen in alike if seen.stored.ended is None or (not world.is_alive and _lived_with(seen, world))]
    if len(alike) == len(missing) == 1:
        world.add(_as_absent(alike[0], missing[0]))
        return
    names = tuple(sorted(actor.name for seen in alike if (actor := seen.process.actor) and actor.is_idle))
    for seen in world.members:
        if seen.process.actor:
            seen.process.actor = replace(seen.process.actor, unjoined=names)


def _lived_with(seen: SeenProcess, world: World) -> bool:
    return all(seen.overlaps(other) for other in world.members if other.process.host == seen.process.host)


def _as_absent(seen: SeenProcess, rank: int) -> SeenProcess:
    """The process without what it did in an earlier world."""
    old = seen.process
    events = [event for event in old.events if event.kind != "leave"]
    blank = Process(old.host, old.pid, rank, joined=False, events=events, ending=old.ending, samples=old.samples)
    blank.actor, blank.seen_at, blank.parent = old.actor, old.seen_at, old.parent
    return SeenProcess(replace(seen.stored, groups=[]), blank)


def add_callers(world: World, everyone: list[SeenProcess]) -> None:
    """Of the processes that have called the world's actors, one that is waiting in the user's code says most."""
    actors = [seen for seen in world.members if seen.process.actor and seen.stored.ray]
    ids = {seen.stored.ray.id for seen in actors if seen.stored.ray}
    members = {(seen.process.host, seen.process.pid) for seen in world.members}
    callers = [
        _caller(seen)
        for seen in everyone
        if seen.stored.ray and not ids.isdisjoint(seen.stored.ray.called)
        if (seen.process.host, seen.process.pid) not in members
    ]
    best = max(callers, key=lambda it: (bool(it.line), bool(it.waits_in), it.label != "the driver"), default=None)
    for seen in actors:
        assert seen.process.actor is not None
        seen.process.actor = replace(seen.process.actor, caller=best)


def _caller(seen: SeenProcess) -> Caller:
    process = seen.process
    is_driver = seen.stored.ray is not None and seen.stored.ray.role == "driver"
    label = "the driver" if is_driver else f"actor {process.actor.name}" if process.actor else "a task"
    stacks = sorted(process.samples[-1].stacks, key=lambda it: it.thread != MAIN_THREAD) if process.samples else []
    for stack in sorted(stacks, key=lambda stack: not _waits_in(stack.frames)):
        if own := next((frame for frame in stack.frames if frame.origin == "user"), None):
            place = own.file, own.line, own.function, own.source
            return Caller(label, process.host, process.pid, *place, _waits_in(stack.frames))
    return Caller(label, process.host, process.pid)


def _waits_in(frames: tuple[Frame, ...]) -> str:
    inside = (frame.function for frame in frames if frame.file.endswith("/ray/_private/worker.py"))
    return next((_WAITS[function] for function in inside if function in _WAITS), "")


def note_dismissals(world: World, everyone: list[SeenProcess]) -> None:
    """Marks the deaths that are only Ray's clearing up, once the driver has left or the whole world is gone."""
    left = {s.process.host: s.stored.ray.left or s.stored.ended for s in everyone if s.stored.ray and s.is_driver}
    for seen in world.members:
        ending, ray = seen.process.ending, seen.stored.ray
        if ending is None or ray is None or ray.out_of_memory or seen.is_driver:
            continue
        # ray.kill makes a worker exit with 1 from native code. No exit call of the user's is then on record.
        by_ray = ending.status in (0, 1) and not any(
            event.kind == "exit" and event.path for event in seen.process.events
        )
        driver_left = left.get(seen.process.host)
        if (by_ray and not world.is_alive) or (driver_left is not None and driver_left <= (ending.time or 0.0)):
            seen.process.ending = replace(ending, imposed=True)
