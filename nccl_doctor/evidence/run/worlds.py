"""Sorts the processes that called `init_process_group` into worlds.

Hosts' clocks differ, so times are compared only within one host. Each host's processes are grouped first. The hosts'
groups are then matched by their ranks, rendezvous address and Slurm step.
"""

from collections import Counter
from typing import NamedTuple

from ...model import Process, State, Wait
from ...node.probe.local_dir import RANK_VARIABLES
from ...rundir.schema import StoredProcess

_LOOPBACK = ("localhost", "127.", "::1", "[::1]")

Join = tuple[int, int]
"""Identifies a world that a process joined: its size, and a count of the worlds of that size that the
process joined.
"""


class SeenProcess(NamedTuple):
    stored: StoredProcess
    process: Process

    @property
    def restart(self) -> str:
        """torchrun's restart count. It is empty for an engine, which only inherits that of the rank that spawned it."""
        return "" if self.stored.spawner else self.stored.environment.get("TORCHELASTIC_RESTART_COUNT", "")

    @property
    def step(self) -> tuple[str | None, ...]:
        return tuple(self.stored.environment.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))

    @property
    def rank_variable(self) -> str:
        return next((name for name in RANK_VARIABLES if name in self.stored.environment), "")

    @property
    def launcher_rank(self) -> int | None:
        return self.number(self.rank_variable)

    @property
    def joins(self) -> list[Join]:
        return [(group.size, group.generation) for group in self.stored.groups if group.desc == "world"]

    @property
    def is_driver(self) -> bool:
        return self.stored.ray is not None and self.stored.ray.role == "driver"

    @property
    def is_ray_worker(self) -> bool:
        return self.stored.ray is not None and not self.is_driver

    @property
    def is_released(self) -> bool:
        """It is a Ray worker that has left its world, and may be given another."""
        left = [event.time for event in self.stored.events if event.fact == "leave"]
        return self.is_ray_worker and bool(left) and all(call.called_at <= left[-1] for call in self.stored.calls[-1:])

    def number(self, variable: str) -> int | None:
        value = self.stored.environment.get(variable, "")
        return int(value) if value.isdecimal() else None

    def outlived(self, other: "SeenProcess") -> bool:
        """Whether this process was still running when the other one, on the same host, started."""
        return self.stored.ended is None or self.stored.ended > other.stored.started

    def overlaps(self, other: "SeenProcess") -> bool:
        return self.outlived(other) and other.outlived(self)


class World:
    def __init__(self, first: SeenProcess) -> None:
        self.first = first
        self.members: list[SeenProcess] = []
        self.by_rank: dict[int | None, SeenProcess] = {}
        self.hosts: set[str] = set()
        self.is_alive = False
        self._sizes: Counter[int] = Counter()
        self._current: set[Join] = set()
        self._former: set[Join] = set()
        self.add(first)

    def add(self, seen: SeenProcess) -> None:
        self.members.append(seen)
        self.by_rank[seen.process.rank] = seen
        self.hosts.add(seen.process.host)
        self.is_alive |= seen.stored.ended is None
        if seen.process.world_size:
            self._sizes[seen.process.world_size] += 1
        if joins := seen.joins:
            self._current.add(joins[-1])
            self._former.update(join for join in joins if join[0] != joins[-1][0])

    def was_left_for(self, other: "World") -> bool:
        """Whether this world's ranks stayed behind when the rest left it to make `other`, a world of a
        different size.
        """
        return not self._current.isdisjoint(other._former)

    def has_parted_from(self, other: "World") -> bool:
        return self.was_left_for(other) or other.was_left_for(self)

    @property
    def size(self) -> int:
        return max(sorted(self._sizes), key=self._sizes.__getitem__, default=len(self.members))

    @property
    def is_whole(self) -> bool:
        return len(self.by_rank) >= self.size

    @property
    def is_starting(self) -> bool:
        """No member has made a call since init_process_group."""
        return all(op.call.is_creation for seen in self.members for op in seen.process.ops[-1:])

    @property
    def is_resting(self) -> bool:
        """All members are living Ray actors that are running no method."""
        return all(s.process.actor and s.process.actor.is_idle and s.stored.ended is None for s in self.members)

    @property
    def launched(self) -> int | None:
        """How many ranks the launcher is known to have started.

        torchrun starts its ranks only once all nodes have met, so its `WORLD_SIZE` can be trusted.
        """
        return self.first.number("WORLD_SIZE") if self.first.restart else self.tasks

    @property
    def tasks(self) -> int | None:
        """How many processes srun or mpirun started, if each is one rank."""
        if self.first.stored.spawner or self.first.is_ray_worker:
            return None
        for rank, count in (("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")):
            if not self.first.restart and all(seen.number(rank) == seen.process.rank for seen in self.members):
                # A step with a single task may be a program that starts the other ranks itself.
                return None if self.first.number(count) == 1 else self.first.number(count)
        return None


def joined_worlds(joined: list[SeenProcess]) -> list[World]:
    """Returns the worlds, oldest first.

    Each restart, each of several commands run in turn, and each helper with its own process group has its own world.
    """
    found = _grouped([seen for seen in joined if not seen.is_released])
    released = sorted((seen for seen in joined if seen.is_released), key=lambda seen: -seen.stored.started)
    past = _grouped([seen for seen in released if not _returns_to(found, seen)])
    # What is left of a past world, whose other members have moved on, shows nothing.
    current = [world for world in found if world.is_whole or not world.is_resting] or found
    return [world for world in past if world.is_whole or not found] + current


def _returns_to(found: list[World], seen: SeenProcess) -> bool:
    """Adds a Ray worker that has left its world to that world, if other ranks are still in it."""
    for world in reversed(found):
        has_room = seen.process.rank not in world.by_rank and seen.process.world_size == world.size
        is_past = world.is_starting and not World(seen).is_starting
        if has_room and _port(seen) == _port(world.first) and not is_past:
            world.add(seen)
            return True
    return False


def _port(seen: SeenProcess) -> str:
    return seen.process.address.rpartition(":")[2]


def _are_apart_under_ray(one: SeenProcess, other: SeenProcess) -> bool:
    """All of Ray's workers on a node have one parent and one environment, so those do not tell worlds apart."""
    if not (one.is_ray_worker or other.is_ray_worker):
        return False
    return _port(one) != _port(other) or _has_rejoined_without(one, other) or _has_rejoined_without(other, one)


def _has_rejoined_without(one: SeenProcess, other: SeenProcess) -> bool:
    """Whether the first is still in init_process_group, while the other has finished a collective of some world."""
    is_joining = [op.state for op in one.process.ops] == [State.CALLED]
    done = (op for op in other.process.ops if op.state is State.COMPLETED or op.wait is Wait.ASKED)
    return is_joining and any(not op.call.is_creation and not op.call.is_p2p for op in done)


def _grouped(joined: list[SeenProcess]) -> list[World]:
    by_host: dict[str, list[SeenProcess]] = {}
    by_address: dict[str, list[SeenProcess]] = {}
    for seen in sorted(joined, key=lambda seen: (seen.process.host, seen.stored.started)):
        by_host.setdefault(seen.process.host, []).append(seen)
        by_address.setdefault(seen.process.address, []).append(seen)
    found: list[World] = []
    unfilled: list[World] = []
    for on_host in sorted((_of_one_host(own, by_address) for own in by_host.values()), key=len, reverse=True):
        for partial in on_host:
            fitting = [] if partial.is_whole else [world for world in unfilled if _fits(partial, world)]
            if fitting:
                world = max(fitting, key=lambda world: _likeness(partial, world))
                for seen in partial.members:
                    world.add(seen)
            else:
                found.append(partial)
                if not partial.is_whole:
                    unfilled.append(partial)
    return found


def _fits(partial: World, world: World) -> bool:
    """Whether one host's ranks can be part of a world that has other hosts' ranks."""
    ours, theirs = partial.first, world.first
    if ours.process.host in world.hosts or bool(ours.restart) != bool(theirs.restart) or partial.has_parted_from(world):
        return False
    if _are_apart_under_ray(ours, theirs):
        return False
    address = ours.process.address
    same_address, same_step = address == theirs.process.address, ours.step == theirs.step
    if (ours.stored.spawner or theirs.stored.spawner) and (not same_address or address.startswith(_LOOPBACK)):
        return False  # Each node may well have engines of its own.
    if not world.by_rank.keys().isdisjoint(partial.by_rank):  # Two processes claim one rank.
        together = partial.is_alive == world.is_alive and not ours.restart
        return same_address and same_step and together and bool(address) and not address.startswith(_LOOPBACK)
    if partial.size != world.size:
        return same_address and same_step and not ours.restart
    return same_address or same_step


def _likeness(partial: World, world: World) -> tuple[bool, ...]:
    """A sort key for the best of several worlds that fit. In a tie, the caller takes the oldest.

    Restart counts are not compared, because torchrun counts a restart only on a node that had a failure of its own.
    """
    ours, theirs = partial.first, world.first
    same_address = ours.process.address == theirs.process.address
    return ours.step == theirs.step, same_address, partial.is_alive == world.is_alive


def _of_one_host(joined: list[SeenProcess], by_address: dict[str, list[SeenProcess]]) -> list[World]:
    found: list[World] = []
    parents = {seen.process.pid: seen for seen in joined}
    for seen in joined:
        parent, alone = parents.get(seen.stored.parent), World(seen)
        open_to_it = [world for world in reversed(found) if not alone.has_parted_from(world)]
        world = next((w for w in open_to_it if _belongs(seen, w, parent, strictly=True)), None)
        loosely = (w for w in open_to_it if _belongs(seen, w, parent, strictly=False))
        world = world or next((w for w in loosely if not _meet_apart(seen, w.first, by_address)), None)
        if world is None:
            found.append(alone)
        else:
            world.add(seen)
    return found


def _meet_apart(one: SeenProcess, other: SeenProcess, by_address: dict[str, list[SeenProcess]]) -> bool:
    """Whether the two processes use different rendezvous addresses on purpose.

    If every rank of a world has arrived at one of the addresses, that address is no mistake, and its world is full.
    """
    if one.process.address == other.process.address:
        return False
    for seen in (one, other):
        peers = (
            peer for peer in by_address[seen.process.address] if peer.process.world_size == seen.process.world_size
        )
        ranks = {peer.process.rank for peer in peers if peer.process.host != seen.process.host or peer.overlaps(seen)}
        if len(ranks) == seen.process.world_size:
            return True
    return False


def _belongs(seen: SeenProcess, world: World, parent: SeenProcess | None, strictly: bool) -> bool:
    first, process = world.first, seen.process
    if first.restart != seen.restart or 1 in (process.world_size, first.process.world_size):
        return False
    if _are_apart_under_ray(first, seen):
        return False
    same_address = first.process.address == process.address
    holder = world.by_rank.get(process.rank)
    if first.stored.spawner != seen.stored.spawner and not (same_address and process.address and holder is None):
        return False  # The engines of several ranks make one world only if they meet at one address.
    # Two live processes that claim the same rank are a fault of this world, not a sign of a second one.
    if holder is not None:
        is_starting = bool(first.process.address) or not world.is_whole
        return same_address and holder is not parent and holder.outlived(seen) and is_starting
    overlaps = any(member.outlived(seen) for member in world.members)
    if strictly:
        return same_address and overlaps
    # One host can have many names, and a rank with a wrong address is still meant for this world.
    is_sibling = first.stored.parent == seen.stored.parent and not seen.restart and not seen.is_ray_worker
    return first.process.world_size == process.world_size and (overlaps or is_sibling)
