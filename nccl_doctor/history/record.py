"""What the history knows of one run, and how that is read from the few small files that hold it."""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from msgspec import Struct

from ..errors import DoctorError
from ..links import saved
from ..model import Cause, Confidence, Finding, Kind, Outcome
from ..node.rundir_paths import RunDir
from ..rundir import schema
from ..rundir.schema import Manifest, StoredJoin

ABANDONED_AFTER = 60.0
"""A run whose heartbeats are older than this many seconds is no longer going. `analyze` draws the same line."""

State = Literal["running", "ended", "abandoned", "damaged"]


class Conclusion(Struct, frozen=True):
    """The part of a verdict that the history needs. The rest grows with the job, and is not decoded."""

    kind: Kind
    confidence: Confidence
    summary: str
    cause: Cause = "unknown"
    culprits: list[int] = []
    hosts: list[str] = []
    findings: list[Finding] = []


@dataclass
class Record:
    paths: list[Path]
    """Several, for a job whose nodes each had a run directory of their own."""
    started: float
    command: Literal["run", "attach", "check --links"]
    state: State
    id: str = ""
    job: str = ""
    hosts: set[str] = field(default_factory=set)
    """All that took part."""
    verdict: Conclusion | None = None
    problem: str = ""
    """Why the run is `damaged`."""
    is_part: bool = False
    """The directory holds only some of its job's ranks."""
    ranks: dict[int, str] = field(default_factory=dict)
    """Each rank's host. It is read only for a part of a job, and for a verdict with several causes."""
    processes: set[tuple[str, int, float]] = field(default_factory=set)
    """The host, pid and start of each of those ranks."""
    world_size: int = 0


class _Process(Struct):
    pid: int = 0
    started: float = 0.0
    join: StoredJoin | None = None


class _Snapshot(Struct):
    host: str
    processes: list[_Process]


def read(file: Path) -> Record:
    """`file` is a run.json or a links.json."""
    is_check = file.name == saved.MEASUREMENTS
    record = Record(
        [file.parent], _written(file) or _written(file.parent), "check --links" if is_check else "run", "ended"
    )
    try:
        (_read_check if is_check else _read_run)(RunDir(file.parent), record)
    except DoctorError as error:
        record.state, record.problem = "damaged", str(error)
    return record


def _read_check(folder: RunDir, record: Record) -> None:
    found = schema.read(folder.path / saved.MEASUREMENTS, saved.Header)
    record.started, record.id, record.hosts = found.started, found.id, set(found.hosts)
    record.verdict = schema.read(folder.verdict, Conclusion)


def _read_run(run: RunDir, record: Record) -> None:
    manifest: Manifest = schema.read_manifest(run)
    record.id, record.job, record.command = manifest.run, manifest.job, "attach" if manifest.attached else "run"
    with suppress(OSError):
        record.hosts = {re.sub(r"\+\d+$", "", name) for name in os.listdir(run.nodes)}
    outcome = schema.peek(run.outcome, Outcome) or Outcome()
    if outcome.state == "running" and not outcome.final and not manifest.attached:
        record.state = "running" if _is_going(run) else "abandoned"
    if run.verdict.exists():
        record.verdict = schema.read(run.verdict, Conclusion)
    record.is_part = outcome.partial
    if record.is_part or (record.verdict and len({finding.cause for finding in record.verdict.findings}) > 1):
        _read_ranks(run, record)
    # The leader of a link has the whole job, though its own ranks reported only to its directory.
    record.is_part = record.is_part and not 0 < record.world_size <= len(record.ranks)


def _is_going(run: RunDir) -> bool:
    files = [run.manifest, *(node.heartbeat for node in run.node_dirs())]
    return any(time.time() - _written(file) < ABANDONED_AFTER for file in files)


def _read_ranks(run: RunDir, record: Record) -> None:
    for node in run.node_dirs():
        if snapshot := schema.peek(node.snapshot, _Snapshot) or schema.peek(node.deaths, _Snapshot):
            joins = [process.join for process in snapshot.processes if process.join]
            record.ranks |= {join.rank: snapshot.host for join in joins}
            record.processes |= {(snapshot.host, p.pid, p.started) for p in snapshot.processes if p.join}
            record.world_size = max([record.world_size, *(join.size for join in joins)])


def _written(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0
