"""Makes one record of each job: drops copies, and joins the run directories of nodes that shared no file system."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import msgspec

from ..errors import DoctorError
from ..node.rundir_paths import RunDir
from .record import Conclusion, Record

START_WITHIN = 900.0
"""The seconds by which one job's nodes may start apart. It is how long torchrun waits for them, and a margin."""


def one_per_job(records: Iterable[Record]) -> list[Record]:
    """The result is oldest first."""
    jobs: list[list[Record]] = []
    by_name: dict[str, list[list[Record]]] = {}
    for record in _without_followers(_without_copies(records)):
        begun = by_name.setdefault(record.job, []) if record.is_part and record.job else []
        begun[:] = [parts for parts in begun if record.started - parts[0].started <= START_WITHIN]
        # A name can be used again, as when Slurm requeues a job. The ranks tell such starts apart.
        if parts := next((parts for parts in reversed(begun) if _belongs(record, parts)), None):
            parts.append(record)
        else:
            jobs.append([record])
            begun.append(jobs[-1])
    return [parts[0] if len(parts) == 1 else _joined(parts) for parts in jobs]


def _without_copies(records: Iterable[Record]) -> list[Record]:
    """Of copies that were taken at different times, one with a verdict is kept."""
    kept: dict[object, Record] = {}
    for record in sorted(records, key=lambda record: (record.verdict is None, record.started)):
        kept.setdefault(record.id or record.paths[0], record)
    return sorted(kept.values(), key=lambda record: (record.started, record.paths))


def _without_followers(records: list[Record]) -> list[Record]:
    """With NCCL_DOCTOR_LINK, the leader's directory has the other nodes' ranks too. Theirs only add a path to it."""
    leaders = {
        process: record for record in sorted(records, key=lambda r: len(r.processes)) for process in record.processes
    }
    found = []
    for record in records:
        leader = leaders[min(record.processes)] if record.processes else record
        if record.processes < leader.processes:
            leader.paths += record.paths
        else:
            found.append(record)
    return found


def _belongs(record: Record, parts: list[Record]) -> bool:
    sizes = {part.world_size for part in (record, *parts)} - {0}
    return len(sizes) <= 1 and all(_are_apart(record, part) for part in parts)


def _are_apart(one: Record, other: Record) -> bool:
    return one.ranks.keys().isdisjoint(other.ranks) if one.ranks and other.ranks else one.hosts.isdisjoint(other.hosts)


def _joined(parts: list[Record]) -> Record:
    ranks = {rank: host for part in parts for rank, host in part.ranks.items()}
    states = {part.state for part in parts}
    return replace(
        parts[0],
        paths=sorted(path for part in parts for path in part.paths),
        state="running" if "running" in states else "ended" if "ended" in states else parts[0].state,
        hosts={host for part in parts for host in part.hosts},
        verdict=_joint_verdict(parts),
        is_part=len(ranks) < max(part.world_size for part in parts),
        ranks=ranks,
    )


def _joint_verdict(parts: list[Record]) -> Conclusion | None:
    """Each node's own verdict rests on its own ranks alone, so a job that went wrong is diagnosed again as a whole."""
    stored = [part.verdict for part in parts if part.verdict is not None]
    faults = [verdict for verdict in stored if verdict.kind != "healthy"]
    if not faults:
        return next(iter(stored), None)
    from ..analysis import assess_all  # Slow to import, and most histories never need it.
    from ..evidence.run.build_job import jobs_of
    from ..evidence.run.directory import load
    from ..evidence.run.unshared_nodes import comparable

    with suppress(DoctorError):
        verdict = assess_all(jobs_of(comparable([load(RunDir(part.paths[0])) for part in parts]))).verdict
        return msgspec.convert(verdict, Conclusion, from_attributes=True)
    return max(faults, key=lambda verdict: (bool(verdict.culprits), verdict.kind != "inconclusive"))
