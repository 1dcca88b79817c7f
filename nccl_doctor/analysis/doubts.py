"""Reasons not to blame a rank that logs or dumps show as absent. They do not record every kind of waiting."""

from ..model import Process
from .backends import runs_ahead
from .fates import Fate
from .graph import Graph, Meeting
from .stacks import View, distributed_call

FIND_ITS_PLACE = (
    "Read the end of that rank's own output. Next time, `nccl-doctor run -- COMMAND` shows the line where it stands."
)


def is_waiting(graph: Graph, rank: int) -> bool:
    """Whether anything shows that the rank waits for its peers."""
    process = graph.processes.get(rank)
    if process is None:
        return False
    return bool(graph.holds[rank]) or graph.fate(rank) is Fate.VICTIM or bool(distributed_call(View(process).frames))


def about_absence(graph: Graph, rank: int, meeting: Meeting, others: int) -> bool:
    """`others` counts the other ranks that seem to be absent."""
    process = graph.processes[rank]
    present = len(graph.ledger.members(meeting.slot)) - len(meeting.free) - len(meeting.unheard)
    if len(meeting.free) > max(present, 1) or meeting.group.guessed:
        return True
    if View(process).frames:  # Its stack shows that it is in no call.
        return False
    if process.basis == "calls":
        return not graph.has_timeout and not _others_stopped_alike(graph, meeting)
    if process.basis == "fragments":  # It may wait in another group, and not have timed out yet.
        return others > 0 and len(meeting.free) * 4 > present
    if not runs_ahead(meeting.call):  # Gloo's sends and receives leave no entry.
        return process.blind or others > 0
    if not any(hold.firm for hold in meeting.waiting.values()) and meeting.is_aligned and others:
        return True
    return _may_be_connecting(graph, process, meeting, others)


def _others_stopped_alike(graph: Graph, meeting: Meeting) -> bool:
    """NCCL's log is buffered, so any rank's last lines may be lost. Several logs rarely end at one call by chance."""
    counts = {graph.ledger.histories[rank].counts[meeting.slot.channel] for rank in meeting.waiting}
    return len(meeting.waiting) > 1 and len(counts) == 1 and len(meeting.free) == 1


def _may_be_connecting(graph: Graph, process: Process, meeting: Meeting, others: int) -> bool:
    """A rank that makes a communicator waits for its peers before there is any entry. That happens early in a job."""
    first_use = meeting.slot.seq == 1 or (meeting.is_aligned and not process.ops)
    is_early = first_use or 0 < len(process.ops) == len(
        {(op.call.group, op.call.name, op.call.peer) for op in process.ops}
    )
    no_dumps = len(graph.processes) < graph.job.world_size
    return is_early and _has_few_calls(process) and (others > 0 or no_dumps)


def _has_few_calls(process: Process) -> bool:
    return all((op.seq or 0) <= 2 or op.aligned for op in process.ops)
