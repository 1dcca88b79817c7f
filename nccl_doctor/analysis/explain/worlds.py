"""Tells a job's worlds apart for a person, since their numbers say nothing."""

from ...model import Process, WorldSummary, name_hosts
from .. import words
from ..wording import Wording


def summaries(say: Wording) -> list[WorldSummary]:
    job = say.graph.job
    members: dict[int, list[Process]] = {world.number: [] for world in job.worlds}
    for process in job.processes if job.worlds else ():
        members[process.world].append(process)
    ranks = {(process.host, process.pid): rank for rank, process in say.graph.processes.items()}
    found = []
    for world in job.worlds:
        own = members[world.number]
        hosts = sorted({process.host for process in own})
        parents = {ranks.get((process.host, process.parent), -1) for process in own} - {-1, *world.ranks}
        clauses = (
            f"{words.count(world.size, 'rank')}{_program(own)} on {name_hosts(hosts)}",
            f"started by {say.ranks(parents)}" if parents else "",
            f"met at {own[0].address}" if own[0].address and world.size > 1 else "",
        )
        found.append(WorldSummary(world.number, world.size, hosts, ", ".join(filter(None, clauses))))
    return found


def _program(processes: list[Process]) -> str:
    """` of train.py`, by the outermost frame of a call."""
    paths = (op.call.path for process in processes[:1] for op in reversed(process.ops) if op.call.path)
    outermost = next((frame for path in paths for frame in reversed(path) if frame.origin == "user"), None)
    return f" of {outermost.file.rpartition('/')[2]}" if outermost else ""
