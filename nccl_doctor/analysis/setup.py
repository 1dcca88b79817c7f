"""Faults of set-up: how ranks joined the world, and in what order they made groups."""

from collections import Counter
from collections.abc import Hashable, Mapping

from ..model import Finding, Op, State, format_ranks, name_ranks
from . import words
from .durations import Durations
from .fates import Fate
from .graph import Graph, Meeting
from .root import Root, sites
from .stacks import place

_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


def odd_ones(values: Mapping[int, Hashable]) -> set[int] | None:
    """The ranks that differ from the most common value; None if there is a tie for that."""
    (usual, most), *rest = Counter(values.values()).most_common(2)
    return None if rest and rest[0][1] == most else {rank for rank, value in values.items() if value != usual}


def joining(graph: Graph, durations: Durations) -> list[Root]:
    """Ranks whose settings cannot form one world. Anything else that goes wrong then follows from this."""
    meetings = list(graph.meetings.values())
    if not meetings:
        return []
    claims = Counter(process.rank for process in graph.job.processes if process.joined)
    twice = sorted(rank for rank, count in claims.items() if rank is not None and count > 1)
    sizes = {rank: p.world_size for rank, p in graph.processes.items() if p.world_size}
    addresses = {rank: _address(p.address) for rank, p in graph.processes.items() if p.address}
    unmet = [m for m in meetings if m.call.name == "init_process_group" and not m.lacking]
    if twice:
        finding = Finding(
            "rendezvous", "likely", f"Start-up failed: more than one process claims {name_ranks(twice)}.",
            suspects=twice, cause="code", fix="Give each process its own RANK, from 0 to the world size less one.",
        )  # fmt: skip
    elif len(set(sizes.values())) > 1:
        finding = _differing(graph, sizes, "world size", "Start every rank with the same WORLD_SIZE.")
    elif unmet and len(set(addresses.values())) > 1:
        finding = _differing(graph, addresses, "address", "Give every rank the same MASTER_ADDR and MASTER_PORT.")
    else:
        return []
    paused = max(durations.longest(meeting) for meeting in meetings)
    running = graph.job.outcome.state == "running"
    return [Root(finding, meetings, paused, durations.patience(meetings) - paused if running else 0.0)]


def _address(address: str) -> str:
    host, _, port = address.rpartition(":")
    return f"localhost:{port}" if host in _LOOPBACK else address


def _differing(graph: Graph, values: Mapping[int, Hashable], what: str, fix: str) -> Finding:
    odd = odd_ones(values)
    said = words.grouped({rank: str(value) for rank, value in values.items()})
    subject = f"{words.who(odd, graph.processes)} joined with a different" if odd else "ranks disagree on the"
    return Finding(
        "rendezvous",
        "likely",
        f"Start-up failed: {subject} {what}.",
        sorted(odd or ()),
        [] if odd else sorted(values),
        "code",
        words.sentence(words.listed(f"{words.verb(ranks, 'has', 'have')} {value}" for ranks, value in said)),
        fix,
    )


def group_order(graph: Graph, durations: Durations) -> list[Root]:
    """Torch names groups by counting new_group calls, so one extra call renames all of a rank's later ones."""
    groups = graph.job.groups
    created = {
        rank: {(groups[key].generation, groups[key].name): key for key in process.groups}
        for rank, process in graph.processes.items()
    }
    meetings = [meeting for meeting in graph.meetings.values() if _is_renamed(meeting, created)]
    if not meetings:
        return []
    names = dict.fromkeys(name for history in created.values() for name in history if name[1].isdecimal())
    for name in sorted(names, key=lambda name: (name[0], int(name[1]))):
        made = {rank: history[name] for rank, history in created.items() if name in history}
        if len(set(made.values())) > 1:
            break
    else:
        return []
    parties = {rank for meeting in meetings for rank in meeting.group.ranks}
    odd = odd_ones(made)
    # Where no majority made one group, as when each rank makes only its own, no rank is the odd one.
    culprits = odd if odd and len(odd) * 2 < len(made) else set()
    holds = [(rank, hold.op) for meeting in meetings for rank, hold in meeting.waiting.items()]
    running = graph.job.outcome.state == "running"
    proven = (graph.job.watched and not running) or any(graph.is_settled(rank, op) for rank, op in holds)
    paused = max(durations.longest(meeting) for meeting in meetings)
    said = words.grouped({rank: f"[{format_ranks(groups[key].ranks)}]" for rank, key in made.items()})
    alive = any(graph.fate(rank) is Fate.ALIVE for rank, _ in holds)
    subject = words.who(culprits, graph.processes) if culprits else "ranks"
    finding = Finding(
        "group-order",
        "proven" if proven else "likely",
        f"{'Deadlock' if alive else 'Failure'}: {subject} created process groups in "
        + ("a different order from the others." if culprits else "different orders."),
        sorted(culprits),
        [] if culprits else sorted(parties),
        "code",
        words.sentence(
            f"new_group call #{name[1]} made " + words.listed(f"{of} on {name_ranks(r)}" for r, of in said)
        ).replace("New_group", "The new_group", 1),
        CREATION_FIX,
    )
    extra = [
        site
        for rank in sorted(culprits)
        for op in graph.processes[rank].ops
        if op.call.name == "new_group" and op.call.group == made[rank]
        for site in sites(rank, place(op.call.path), "diverged")
    ]
    return [Root(finding, meetings, paused, 0.0 if proven else durations.patience(meetings) - paused, extra)]


CREATION_FIX = "Call new_group for every group on every rank, members or not, and in one order."


def _is_renamed(meeting: Meeting, created: dict[int, dict[tuple[int, str], str]]) -> bool:
    name, key = (meeting.group.generation, meeting.group.name), meeting.group.id
    if any(created.get(rank, {}).get(name, key) != key for rank in meeting.lacking):
        return True
    # Two groups of one name share their keys in the store, so their members can connect to the wrong peers.
    op: Op = next(iter(meeting.waiting.values())).op
    tangled = op.call.name == "new_group" and not meeting.lacking and op.state is State.FAILED
    return tangled and any(history.get(name, key) != key for history in created.values())
