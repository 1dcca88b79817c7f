"""Reads a run directory, and chooses for each node the snapshot that can still be trusted."""

import time
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from ...errors import DoctorError
from ...model import Job, Outcome, SilentNode
from ...node.rundir_paths import NodeDir, RunDir
from ...rundir import schema
from ...rundir.schema import Heartbeat, Part, Snapshot, StoredProcess, peek, read
from .build_job import jobs_of
from .link_warnings import link_warnings

ABANDONED_AFTER = 60.0


def read_run(run: RunDir, outcome: Outcome | None = None) -> list[Job]:
    """One Job for each world that the command started, oldest first. If it started none, a single Job without ranks.

    During a run, the launcher passes the `outcome` that it is about to store. Otherwise the stored one is read.
    """
    return jobs_of([load(run, outcome)])


def load(run: RunDir, outcome: Outcome | None = None) -> Part:
    live = outcome is not None
    manifest = schema.read_manifest(run) if outcome is None else None
    outcome = outcome or read(run.outcome, Outcome)
    damaged: list[str] = []
    # Read deaths.json first: a node agent removes it only after it has written a newer snapshot.
    found = [(node, _read(node.deaths, damaged), _read(node.snapshot, damaged)) for node in run.node_dirs()]
    is_open = outcome.state == "running" and not live and not outcome.final
    part = Part(schema.FORMAT, outcome, manifest.run if manifest else "", manifest.job if manifest else "")
    for node, snapshot, is_fresh in _choose(found, outcome, is_open):
        if snapshot is not None:
            part.snapshots.append(
                snapshot if is_fresh else _what_has_ended(snapshot, outcome.unheard.get(node.path.name))
            )
            part.warnings += link_warnings(run, node)
        if not is_fresh:
            _add_unanswered_node(part, node, snapshot, damaged)
    if (outcome.reported or outcome.stalled) and not live:
        damaged += _lost(run, found, damaged)
    if damaged and not any(snapshot.processes for snapshot in part.snapshots) and not live:
        raise DoctorError("; ".join(damaged))
    part.notes += [f"Skipped: {text}." for text in damaged]
    part.damaged = bool(damaged)
    if is_open:
        part.outcome = _present_outcome(run, part)
    return part


def _lost(run: RunDir, found: list[tuple[NodeDir, Snapshot | None, Snapshot | None]], known: list[str]) -> list[str]:
    """The launcher has seen a stall, so there were snapshots. Lists those that are gone."""
    if not found:
        return [f"{run.nodes} is missing or empty"]
    answered = (node for node, _, snapshot in found if snapshot is None and not node.snapshot.exists())
    missing = [f"{node.snapshot} is missing" for node in answered if _had_ranks(node)]
    return [text for text in missing if text not in known]


def _had_ranks(node: NodeDir) -> bool:
    beat = peek(node.heartbeat, Heartbeat)
    return beat is None or bool(beat.ranks and beat.answered)


def _present_outcome(run: RunDir, part: Part) -> Outcome:
    """Corrects a stored outcome that still says "running", in case the launcher was killed."""
    outcome = part.outcome
    ranks = [process for snapshot in part.snapshots for process in snapshot.processes if process.join]
    if ranks and all(process.ended is not None for process in ranks):
        return replace(outcome, state="exited")
    if _is_abandoned(run):
        return outcome.interrupted() if outcome.stalled else replace(outcome, abandoned=True)
    return outcome


def _read(path: Path, damaged: list[str]) -> Snapshot | None:
    try:
        return read(path, Snapshot)
    except DoctorError as error:
        if path.exists():
            damaged.append(str(error))
        return None


def _choose(
    found: list[tuple[NodeDir, Snapshot | None, Snapshot | None]], outcome: Outcome, is_open: bool
) -> Iterator[tuple[NodeDir, Snapshot | None, bool]]:
    """Yields each node with its best snapshot, and whether that snapshot is current.

    A stale snapshot must not be used as it is: its ranks would seem to lag behind the others, and get the blame.
    """
    wanted = outcome.request
    if is_open:
        wanted = max([wanted, *(snapshot.request for _, _, snapshot in found if snapshot is not None)])
    has_moved = is_open and not outcome.stalled and any(deaths is not None for _, deaths, _ in found)
    for node, deaths, snapshot in found:
        if is_open and deaths is not None:
            yield node, deaths, True
        elif snapshot is not None and snapshot.request >= wanted and not has_moved:
            yield node, snapshot, True
        else:
            yield node, deaths or snapshot, False


def _is_over(process: StoredProcess) -> bool:
    return process.ended is not None or any(event.fact == "finished" for event in process.events)


def _what_has_ended(snapshot: Snapshot, age: tuple[float, float] | None) -> Snapshot:
    """Keeps only the processes of a stale snapshot that had ended, since their state cannot have changed."""
    taken = snapshot.taken + max(age[0], 0.0) if snapshot.taken and age else snapshot.taken
    return replace(snapshot, processes=[process for process in snapshot.processes if _is_over(process)], taken=taken)


def _add_unanswered_node(part: Part, node: NodeDir, stale: Snapshot | None, damaged: list[str]) -> None:
    """Records the ranks of a node that has no current snapshot, as its last heartbeat lists them."""
    beat, outcome = peek(node.heartbeat, Heartbeat), part.outcome
    if beat is None:
        return
    name = node.path.name
    ended = {process.join.rank for process in (stale.processes if stale else ()) if process.join and _is_over(process)}
    members = tuple(rank for rank in beat.members if rank not in ended or not node.deaths.exists())
    part.hidden += members
    part.addresses.setdefault(beat.host, []).extend(beat.addresses)
    # An agent that saw a rank die and then stopped was killed with its Slurm step. Its node is not lost.
    is_lost = not beat.closed and (outcome.state == "running" or not node.deaths.exists())
    if members and name in outcome.unheard and is_lost:
        part.silent.append(SilentNode(beat.host, members, *outcome.unheard[name], name in outcome.running))
    elif stale is None and beat.ranks and not node.snapshot.exists() and (outcome.state != "running" or outcome.final):
        damaged.append(f"{node.snapshot} is missing")


def _is_abandoned(run: RunDir) -> bool:
    beats = [node.heartbeat for node in run.node_dirs() if node.heartbeat.exists()]
    if beats and all((beat := peek(path, Heartbeat)) and beat.closed for path in beats):
        return True
    return time.time() - max((path.stat().st_mtime for path in beats), default=0.0) > ABANDONED_AFTER
