"""Makes one Job of several worlds, and gives each group that was made by hand its members."""

from collections.abc import Iterable, Sequence
from itertools import count

from msgspec.structs import replace

from ...model import Call, Device, Group, Job, Machine, Process, Transition, World
from .meetings import Meeting


def join(jobs: Sequence[Job], meetings: Iterable[Meeting]) -> Job:
    """`meetings` may have members in other jobs than these. Those count as members of which nothing is known."""
    if len(jobs) == 1 and not any(process.memberships for process in jobs[0].processes):
        return jobs[0]
    worlds = _worlds(jobs)
    size = sum(world.size for world in worlds.values())
    by_hand, outsiders = _made_by_hand(meetings, worlds, size)
    parts = [_Renumbering(job, world, by_hand).job() for job, world in worlds.items()]
    is_single = len(parts) == 1
    return replace(
        parts[-1],
        world_size=size,
        worlds=() if is_single else tuple(worlds.values()),
        outsiders=frozenset(outsiders),
        processes=[process for part in parts for process in part.processes],
        groups={key: group for part in parts for key, group in part.groups.items()},
        launched=jobs[0].launched if is_single else None,
        tasks=jobs[0].tasks if is_single else None,
        attempt=max(part.attempt for part in parts),
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
        reports=[report for part in parts for report in part.reports],
        hidden=frozenset().union(*(part.hidden for part in parts)),
        silent_nodes=[node for part in parts for node in part.silent_nodes],
        links=list(dict.fromkeys(link for part in parts for link in part.links)),
        machines=_one_per_host(machine for part in parts for machine in part.machines),
    )


def _worlds(jobs: Sequence[Job]) -> dict[Job, World]:
    if len(jobs) == 1:
        return {jobs[0]: World(0, 0, jobs[0].world_size)}
    found, first = {}, 0
    for number, job in enumerate(jobs, 1):
        # A rank with wrong settings may have a number, or a world size, beyond its world's.
        size = max([job.world_size, *(max(p.world_size or 0, (p.rank or 0) + 1) for p in job.processes)])
        found[job] = World(number, first, size, job.launched, job.tasks)
        first += size
    return found


def _made_by_hand(
    meetings: Iterable[Meeting], worlds: dict[Job, World], size: int
) -> tuple[dict[tuple[Process, str], Group], range]:
    """The group behind each id in a process's record, and the numbers that were made up for unknown members."""
    found: dict[tuple[Process, str], Group] = {}
    first = max([size, *((process.rank or 0) + 1 for job in worlds for process in job.processes)])
    unknown = count(first)
    for at, meeting in enumerate(meetings, 1):
        members = {number: member for number, member in meeting.members.items() if member.job in worlds}
        if not members:
            continue
        known = {number: worlds[job].first + (process.rank or 0) for number, (job, process, _) in members.items()}
        ranks = tuple(known[number] if number in known else next(unknown) for number in range(meeting.size))
        job, _, key = members[min(members)]
        numbers = {worlds[member.job].number for member in members.values()}
        group = replace(job.groups[key], id=f"by hand/{at}", ranks=ranks, world=min(numbers) * (len(numbers) == 1))
        found |= {(member.process, member.group): group for member in members.values()}
    return found, range(first, next(unknown))


class _Renumbering:
    """Copies one world's Job, with the numbers and the group ids of the joined one."""

    def __init__(self, job: Job, world: World, by_hand: dict[tuple[Process, str], Group]) -> None:
        self._job = job
        self._world = world
        self._by_hand = by_hand
        self._groups: dict[str, Group] = {}
        self._calls: dict[tuple[Call, str], Call] = {}

    def job(self) -> Job:
        job = self._job
        return replace(
            job,
            processes=[self._process(process) for process in job.processes],
            groups=self._groups,
            hidden=frozenset(self._ranks(job.hidden)),
            silent_nodes=[replace(node, ranks=self._ranks(node.ranks)) for node in job.silent_nodes],
            machines=[
                replace(machine, gpus=tuple(replace(gpu, ranks=self._ranks(gpu.ranks)) for gpu in machine.gpus))
                for machine in job.machines
            ],
        )

    def _ranks(self, ranks: Iterable[int]) -> tuple[int, ...]:
        return tuple(self._world.first + rank for rank in ranks)

    def _process(self, process: Process) -> Process:
        groups = {key: self._group(process, key) for key in process.groups}
        by_hand = {own.group for own in process.memberships}

        def call(old: Call) -> Call:
            return self._call(old, groups[old.group], old.group in by_hand) if old.group in groups else old

        def transition(old: Transition) -> Transition:
            source, usual = (event and call(event) for event in (old.source, old.usual))
            return replace(old, source=source, target=call(old.target), usual=usual)

        return replace(
            process,
            rank=None if process.rank is None else self._world.first + process.rank,
            world=self._world.number,
            memberships=[],
            groups=[group.id for group in groups.values()],
            ops=[replace(op, call=call(op.call)) for op in process.ops],
            counters=[replace(counters, group=groups[counters.group].id) for counters in process.counters],
            trail=list(map(transition, process.trail)),
        )

    def _group(self, process: Process, key: str) -> Group:
        if group := self._by_hand.get((process, key)):
            return self._groups.setdefault(group.id, group)
        world, old = self._world, self._job.groups[key]
        new = f"{world.number}/{key}"
        if new not in self._groups:
            ranks = old.ranks
            if isinstance(ranks, range):
                ranks = range(world.first + ranks.start, world.first + ranks.stop, ranks.step)
            else:
                ranks = self._ranks(ranks)
            self._groups[new] = replace(old, id=new, ranks=ranks, world=world.number)
        return self._groups[new]

    def _call(self, old: Call, group: Group, is_by_hand: bool) -> Call:
        if (old, group.id) not in self._calls:
            new = replace(old, group=group.id)
            if old.peer is not None:
                is_member = is_by_hand and 0 <= old.peer < len(group.ranks)
                peer = group.ranks[old.peer] if is_member else self._world.first + old.peer
                new = replace(new, peer=peer, given_peer=old.peer)
            self._calls[old, group.id] = new
        return self._calls[old, group.id]


def _one_per_host(machines: Iterable[Machine]) -> list[Machine]:
    """Each world has the same reading of a host, and knows only which of its devices it uses itself."""
    found: dict[str, Machine] = {}
    for machine in machines:
        if known := found.get(machine.host):
            machine = replace(known, gpus=_shared(known.gpus, machine.gpus), ports=_shared(known.ports, machine.ports))
        found[machine.host] = machine
    return list(found.values())


def _shared(ours: tuple[Device, ...], theirs: tuple[Device, ...]) -> tuple[Device, ...]:
    found = {device.name: device for device in ours}
    for device in theirs:
        known = found.get(device.name, replace(device, ranks=()))
        is_used = max(known.is_used, device.is_used, key=(False, None, True).index)
        found[device.name] = replace(known, ranks=known.ranks + device.ranks, is_used=is_used)
    return tuple(found.values())
