"""Builds the Jobs of a run, from one run directory or from the separate run directories of its nodes."""

import signal
from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from ...errors import DoctorError
from ...model import NOTICEABLE, Event, Failure, Gathering, Job, Link, Machine, Outcome, Report, name_hosts, name_ranks
from ...rundir.schema import Part, Snapshot
from ..machines.build import machine_of
from ..machines.gpus import GpuUser
from . import handmade
from .assign_ranks import launcher_was_signalled, restarts, worlds
from .snapshots import Shared, read_processes
from .worlds import SeenProcess, World


def jobs_of(parts: list[Part]) -> list[Job]:
    """One Job for each world, oldest first. If no world was started, a single Job without ranks."""
    shared = Shared()
    snapshots = [snapshot for part in parts for snapshot in part.snapshots]
    notes = _spy_notes(snapshots) + [note for snapshot in snapshots for note in snapshot.notes]
    notes += [note for part in parts for note in part.notes]
    for process in (process for snapshot in snapshots for process in snapshot.processes):
        handmade.number_groups(process)
    intact = len(notes)
    everyone = _all_processes(snapshots, shared, notes)
    for seen in everyone:
        seen.process.started, seen.process.memberships = seen.stored.started, handmade.memberships(seen)
    outcome = _joint([part.outcome for part in parts])
    found = worlds(everyone)
    if outcome.state == "exited" and found and launcher_was_signalled(found[-1], everyone):
        outcome = outcome.interrupted()
    for part in parts:
        _add_device_errors(found, part.outcome.device_errors)
    hosts = _hosts(parts)
    jobs = [
        Job(
            world.size, [seen.process for seen in world.members], shared.groups, world.launched, outcome,
            [*notes, *_left_behind(world, found)], reports=_warnings(world, parts, hosts),
            hidden=_hidden(world, found, parts, outcome), links=_links(world, hosts), tasks=world.tasks, hosts=hosts,
            machines=_machines(world, snapshots), superseded=any(map(world.was_left_for, found)),
        )
        for world in found
    ]  # fmt: skip
    jobs = jobs or [Job(0, [], outcome=outcome, notes=notes, hosts=hosts)]
    for built in jobs:
        built.lost_evidence = len(notes) > intact or any(part.damaged for part in parts)
    for number, start in enumerate(restarts(found), 1):
        for at in start:
            jobs[at].attempt = number
    jobs[-1].gatherings = _waiting_launchers(everyone)
    for node in (node for part in parts for node in part.silent):
        job = next((job for job in reversed(jobs) if job.hidden.issuperset(node.ranks)), None)
        if job is not None:
            job.silent_nodes.append(node)
    return jobs


def _all_processes(snapshots: list[Snapshot], shared: Shared, notes: list[str]) -> list[SeenProcess]:
    everyone: list[SeenProcess] = []
    damaged = []
    for snapshot in snapshots:
        try:
            everyone += [SeenProcess(*pair) for pair in read_processes(snapshot, shared)]
        except (KeyError, IndexError, ValueError) as error:
            damaged.append(f"the snapshot of {snapshot.host} is damaged: it refers to {error}, which it does not hold")
    if damaged and not everyone:
        raise DoctorError("; ".join(damaged))
    notes += [f"Skipped: {text}." for text in damaged]
    return everyone


def _spy_notes(snapshots: list[Snapshot]) -> list[str]:
    refused = spy_refused((snapshot.host, snapshot.spy_problem) for snapshot in snapshots)
    return [f"{refused}, so the stacks that the ranks reported themselves were used."] if refused else []


def _joint(outcomes: list[Outcome]) -> Outcome:
    """Combines the outcomes of several nodes' run directories.

    Each node samples at its own time. If one node has reported a stall, the others' pauses count as long enough too.
    """
    if len(outcomes) == 1:
        return outcomes[0]
    first = min(outcomes, key=lambda o: (("running", "interrupted", "exited", "unknown").index(o.state), not o.status))
    patience = min(NOTICEABLE if outcome.reported else outcome.patience for outcome in outcomes)
    timings = [outcome.timing for outcome in outcomes if outcome.timing is not None]
    timing = max(timings, key=lambda timing: (len(timing.stragglers), timing.count), default=None)
    return replace(first, patience=patience, timing=timing)


def _hosts(parts: list[Part]) -> dict[str, str]:
    pairs = [(address, host) for part in parts for host, found in part.addresses.items() for address in found]
    pairs += [(address, s.host) for part in parts for s in part.snapshots for address in (*s.addresses, s.host)]
    return by_address(pairs)


def by_address(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Maps addresses to hosts. An address that several hosts have, such as Docker's bridge, is left out."""
    distinct = set(pairs)
    counts = Counter(address for address, _ in distinct)
    return {address: host for address, host in distinct if counts[address] == 1}


def spy_refused(found: Iterable[tuple[str, str]]) -> str:
    """Describes py-spy's failures, given each host with its error or "". Returns "" if there were none."""
    problems = {host: problem for host, problem in found if problem}
    first = next(iter(problems.values()), "").rstrip(".")
    return first and f"py-spy could not read a rank on {name_hosts(problems)} ({first})"


def _hidden(world: World, found: list[World], parts: list[Part], outcome: Outcome) -> frozenset[int]:
    """The ranks without evidence that may be running where no node agent of this run can see them."""
    missing = frozenset(range(world.size)).difference(world.by_rank)
    if missing and outcome.state == "exited" and outcome.status == 0 and any(map(world.was_left_for, found)):
        return frozenset()  # The missing ranks were seen in a later world.
    # A second call, or a first call on gloo, proves that all ranks joined. The missing ones then exist somewhere.
    calls = (op for seen in world.members for op in seen.process.ops if not op.call.is_creation)
    if not missing or outcome.peer or any(op.call.backend == "gloo" or (op.seq or 0) > 1 for op in calls):
        return missing
    return missing.intersection(rank for part in parts for rank in part.hidden)


def _left_behind(world: World, found: list[World]) -> list[str]:
    """Notes the ranks that are still in an earlier world. Which of them should join this one is not known."""
    earlier = [] if world.is_whole else [old for old in found if old.is_alive and old.was_left_for(world)]
    ranks = {old: [rank for rank in old.by_rank if rank is not None] for old in earlier}
    return [
        f"Still in the earlier world of {old.size} ranks: {name_ranks(ranks[old])}, as numbered in that world."
        for old in earlier
    ]


def _links(world: World, hosts: dict[str, str]) -> list[Link]:
    found = {(seen.process.host, address) for seen in world.members for address in seen.stored.unreached}
    return sorted(
        {Link(host, hosts.get(address, address), address in hosts) for host, address in found},
        key=lambda link: (link.host, link.peer),
    )


def _machines(world: World, snapshots: list[Snapshot]) -> list[Machine]:
    """The nodes on which this world has ranks."""
    users = {
        id(seen.stored): GpuUser(seen.process.rank, seen.process.pid, seen.stored.gpus)
        for seen in world.members
        if seen.process.rank is not None
    }
    return [
        machine_of(snapshot.host, snapshot.readings, own)
        for snapshot in snapshots
        if snapshot.readings and (own := [users[id(stored)] for stored in snapshot.processes if id(stored) in users])
    ]


def _add_device_errors(found: list[World], errors: dict[int, str]) -> None:
    """Gives each error to the last process with its rank that was aborted, unless the node agent has found it too."""
    aborted = {
        process.rank: process
        for process in (seen.process for world in found for seen in world.members)
        if process.rank in errors and process.ending and process.ending.status in (None, -signal.SIGABRT)
        if not any(event.kind == "finished" for event in process.events)
    }
    for rank, process in aborted.items():
        if process.ending and not any(event.kind == "crash" for event in process.events):
            process.events.append(Event("crash", process.ending.time, Failure("RuntimeError", errors[rank])))


def _warnings(world: World, parts: list[Part], hosts: dict[str, str]) -> list[Report]:
    """The link warnings of this world's ranks. They are matched by short host name, which is what NCCL prints."""
    members = {(seen.process.host.partition(".")[0], seen.process.pid): seen.process.host for seen in world.members}
    return [
        Report(warning.topic, warning.text, warning.cited, members[key], hosts.get(warning.peer, warning.peer))
        for part in parts
        for warning in part.warnings
        if (key := (warning.host.partition(".")[0], warning.pid)) in members
    ]


def _waiting_launchers(everyone: list[SeenProcess]) -> list[Gathering]:
    return [
        Gathering(seen.process.host, it.address, it.nodes, max(seen.stored.quiet.values(), default=0.0), it.node)
        for seen in everyone
        if (it := seen.stored.gathering) is not None
    ]
