"""Reads a run directory."""

import time

from msgspec.structs import replace

from ..errors import DoctorError
from ..model import Job, Outcome
from ..rundir import RunDir, Snapshot, read
from .identity import Seen, launcher_was_signalled, worlds
from .snapshots import Shared, read_processes

ABANDONED_AFTER = 60.0


def read_run(run: RunDir, outcome: Outcome | None = None) -> list[Job]:
    """One Job for each world that the command started, oldest first; one without ranks if it started none.

    The launcher gives the `outcome` that it is about to store.
    """
    live = outcome is not None
    if outcome is None:
        run.check_format()
        outcome = run.read_outcome()
    shared = Shared()
    everyone: list[Seen] = []
    notes: list[str] = []
    damaged: list[str] = []
    for node in run.node_dirs():
        # deaths.json is left only where the launcher did not get to close the run. It is then the newer.
        path = node.deaths if not live and outcome.state == "running" and node.deaths.exists() else node.snapshot
        if not path.exists():
            if outcome.state != "running" and node.heartbeat.exists():
                damaged.append(f"{path} is missing")
            continue
        try:
            snapshot = read(path, Snapshot)
            everyone += [Seen(*pair) for pair in read_processes(snapshot, shared)]
            notes += snapshot.notes
        except DoctorError as error:
            damaged.append(str(error))
        except (KeyError, IndexError, ValueError) as error:
            damaged.append(f"{path} is damaged: it refers to {error}, which it does not hold")
    if damaged and not everyone and not live:
        raise DoctorError("; ".join(damaged))
    notes += [f"Skipped: {text}." for text in damaged]
    found = worlds(everyone)
    if outcome.state == "running" and not live:
        ended = bool(found) and all(seen.process.ending for world in found for seen in world.members)
        outcome = replace(outcome, state="exited") if ended else replace(outcome, abandoned=_is_abandoned(run))
    if outcome.state == "exited" and found and launcher_was_signalled(found[-1], everyone):
        outcome = outcome.interrupted()
    jobs = [
        Job(world.size, [seen.process for seen in world.members], shared.groups, world.launched, outcome, notes)
        for world in found
    ]
    return jobs or [Job(0, [], outcome=outcome, notes=notes)]


def _is_abandoned(run: RunDir) -> bool:
    beats = [node.heartbeat.stat().st_mtime for node in run.node_dirs() if node.heartbeat.exists()]
    return time.time() - max(beats, default=0.0) > ABANDONED_AFTER
