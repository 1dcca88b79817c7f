"""Reassembles a job whose nodes shared no file system, from each node's own run directory or console output."""

from typing import NamedTuple

from msgspec.structs import replace

from ...rundir.schema import Part, Snapshot, StoredProcess


class Named(NamedTuple):
    name: str
    part: Part


def same_jobs(parts: list[Named]) -> list[list[Named]]:
    """Groups the parts by job. Input and output are oldest first, and the nodes' last attempts are matched first."""
    groups: list[tuple[list[Named], set[int]]] = []
    for named in reversed(_without_copies(parts)):
        size, ranks = _last_world(named.part)
        fitting = [
            (members, taken)
            for members, taken in groups
            if ranks and taken.isdisjoint(ranks) and _may_join(named.part, size, members[0].part)
        ]
        if fitting:
            members, taken = max(fitting, key=lambda group: group[0][0].part.job == named.part.job)
            members.append(named)
            taken |= ranks
        else:
            groups.append(([named], ranks))
    return [members[::-1] for members, _ in reversed(groups)]


def _without_copies(parts: list[Named]) -> list[Named]:
    """With NCCL_DOCTOR_LINK, the leader's part has the other nodes' snapshots too. Keeps the latest of each node's.

    Of two equal ones it keeps the leader's, so that a part which adds nothing is left out.
    """
    ranked = [(snapshot, len(named.part.snapshots)) for named in parts for snapshot in named.part.snapshots]
    ranked.sort(key=lambda it: (len(it[0].processes), it[0].taken or 0.0, it[1]))
    best = {process: snapshot for snapshot, _ in ranked for process in _identities(snapshot)}
    found = []
    for name, part in parts:
        kept = [snapshot for snapshot in part.snapshots if all(best[it] is snapshot for it in _identities(snapshot))]
        if len(kept) == len(part.snapshots):
            found.append(Named(name, part))
        elif kept:
            found.append(Named(name, _reduced(part, kept)))
    return found


def _reduced(part: Part, snapshots: list[Snapshot]) -> Part:
    """A leader that exited before the other nodes stored "running", which was true only of them."""
    part = replace(part, snapshots=snapshots)
    if part.outcome.state == "running" and _has_ended(part):
        part.outcome = replace(part.outcome, state="exited", abandoned=False)
    return part


def _identities(snapshot: Snapshot) -> list[tuple[str, int, float]]:
    return [(snapshot.host, process.pid, process.started) for process in snapshot.processes]


def comparable(parts: list[Part]) -> list[Part]:
    """Leaves out nodes whose last snapshot shows the job still moving, if another node reported a stall after that."""
    current = [part for part in parts if part.outcome.state != "running" or part.outcome.stalled or _has_ended(part)]
    return current if any(part.outcome.reported for part in current) else parts


def _has_ended(part: Part) -> bool:
    return all(p.ended is not None for snapshot in part.snapshots for p in snapshot.processes if p.join)


def _last_world(part: Part) -> tuple[int, set[int]]:
    """The size of the part's last world, and which of that world's ranks the part has."""
    processes = [process for snapshot in part.snapshots for process in snapshot.processes]
    claims = {process.started: claim for process in processes if (claim := _claim(process))}
    if not claims:
        return 0, set()
    last = claims[max(claims, key=lambda started: (claims[started].size > 1, started))]
    return last.size, {it.rank for it in claims.values() if (it.size, it.restart) == (last.size, last.restart)}


class _Claim(NamedTuple):
    """The place in a world that a process has, or was started to have."""

    size: int
    rank: int
    restart: str | None


def _claim(process: StoredProcess) -> _Claim | None:
    restart = process.environment.get("TORCHELASTIC_RESTART_COUNT")
    if process.join:
        return _Claim(process.join.size, process.join.rank, restart)
    size, rank = (process.environment.get(name, "") for name in ("WORLD_SIZE", "RANK"))
    return _Claim(int(size), int(rank), restart) if size.isdecimal() and rank.isdecimal() else None


def _may_join(part: Part, size: int, other: Part) -> bool:
    """Whether two parts can be one job. Slurm job ids must match. An id made from an address may differ
    between nodes.
    """
    if part.job != other.job and part.job.startswith("slurm-") and other.job.startswith("slurm-"):
        return False
    return size == _last_world(other)[0]
