"""Reads a run directory."""

from ..errors import DoctorError
from ..model import Job, Outcome
from ..rundir import RunDir, Snapshot, read
from .identity import Seen, worlds
from .snapshots import Shared, read_processes


def read_run(run: RunDir, outcome: Outcome | None = None) -> list[Job]:
    """One Job for each world that the command started, oldest first; one without ranks if it started none."""
    if outcome is None:
        run.check_format()
        outcome = run.read_outcome()
    shared = Shared()
    everyone: list[Seen] = []
    notes: list[str] = []
    damaged: list[str] = []
    for node in run.node_dirs():
        if not node.snapshot.exists():
            continue
        try:
            snapshot = read(node.snapshot, Snapshot)
            everyone += [Seen(*pair) for pair in read_processes(snapshot, shared)]
            notes += snapshot.notes
        except DoctorError as error:
            damaged.append(str(error))
        except (KeyError, IndexError, ValueError) as error:
            damaged.append(f"{node.snapshot} is damaged: it refers to {error}, which it does not hold")
    if damaged and not everyone:
        raise DoctorError("; ".join(damaged))
    notes += [f"Skipped: {text}." for text in damaged]
    jobs = [
        Job(
            world.size,
            [seen.process for seen in world.members],
            shared.groups,
            world.launched,
            outcome,
            notes,
        )
        for world in worlds(everyone)
    ]
    return jobs or [Job(0, [], outcome=outcome, notes=notes)]
