"""The report's table: the line that each rank is at, and what it is doing there."""

from typing import Literal, NamedTuple

from msgspec.structs import replace

from ...model import MAIN_THREAD, Event, Frame, Position, Process, Site, State
from .. import phases, words
from ..detection import sites
from ..waitgraph import exceptions
from ..waitgraph.backends import runs_ahead
from ..waitgraph.blocking import Blocker
from ..waitgraph.graph import WaitGraph
from ..waitgraph.rank_status import RankState, exit_status
from ..waitgraph.stacks import ThreadView, distributed_call, gil_holder, is_in_backward, place
from ..wording import Wording
from . import actors, other_waits

Frames = tuple[Frame, ...]
Part = Literal["culprit", "suspect", "other"]
_PARTS: tuple[Part, ...] = ("culprit", "suspect", "other")
_AWAITED = {
    "thread": "a thread", "future": "a future", "lock": "a file lock", "store": "a store key",
    "group": "a group made by hand",
}  # fmt: skip


class Activity(NamedTuple):
    text: str
    frames: Frames = ()
    is_known: bool = True
    """Otherwise the text only says that there is no evidence."""


def sites_now(graph: WaitGraph, rank: int) -> list[Site]:
    """The rank's innermost user frame, if one is known."""
    frames = _frames_now(graph, rank)
    return [replace(site, phase=phases.text(frames)) for site in sites(rank, place(frames), "now")]


def positions(say: Wording, culprits: set[int], suspects: set[int]) -> list[Position]:
    """Ranks that do the same at the same line share a row. A table that would show nothing is left out."""
    graph = say.graph
    activities = {rank: _activity(say, rank) for rank in sorted({*graph.processes, *range(graph.job.world_size)})}
    if not graph.job.tracks_processes and not any(activity.is_known for activity in activities.values()):
        return []
    rows: dict[tuple[Part, str, Frame | None, str], list[int]] = {}
    for rank, (text, frames, _) in activities.items():
        part: Part = "culprit" if rank in culprits else "suspect" if rank in suspects else "other"
        rows.setdefault((part, text, place(frames), phases.text(frames)), []).append(rank)
    found = [
        Position(ranks, part, text, frame.file, frame.line, frame.source, phase)
        if frame
        else Position(ranks, part, text)
        for (part, text, frame, phase), ranks in rows.items()
    ]
    return sorted(found, key=lambda row: (_PARTS.index(row.role), row.ranks[0]))


def _frames_now(graph: WaitGraph, rank: int) -> Frames:
    """Where the rank is or, failing that, where it was last seen."""
    process, status = graph.processes[rank], graph.statuses[rank]
    if own := _late_side_thread(graph, rank):
        return own
    blocker = next(iter(graph.leading_blockers(rank)), None)
    if actors.is_idle(graph, rank) and blocker is None and status.error is None and process.ending is None:
        return status.handling.frames if status.handling else ()
    view = ThreadView(process, blocker.op.call.thread if blocker else 0)
    at_call = blocker.op.call.frames if blocker else ()
    is_finished = status.state is RankState.FINISHED
    # A host that has run ahead of its GPU is at a line that has nothing to do with the stall.
    has_run_ahead = blocker is not None and _holds_up_gpu(graph, rank, blocker) and not view.is_on_host
    leave = next((event for event in reversed(process.events) if event.kind == "leave"), None)
    candidates = [
        status.error.frames if status.error is not None else (),
        status.exit.path if status.exit is not None else (),
        at_call if has_run_ahead and status.state not in (RankState.CRASHED, RankState.FROZEN) else (),
        () if is_finished and process.ending is not None else view.frames,
        at_call,
        leave.path if leave is not None and is_finished else (),
        process.ops[-1].call.frames if process.ops else (),
    ]
    return next((frames for frames in candidates if place(frames)), ())


def _holds_up_gpu(graph: WaitGraph, rank: int, blocker: Blocker) -> bool:
    """A mismatched call does, even if it is too new for the samples to show that anything waits for it."""
    return runs_ahead(blocker.op.call) and (blocker.certain or graph.pending_op(rank, blocker.op).mismatched)


def _late_side_thread(graph: WaitGraph, rank: int) -> Frames:
    """The stack of the side thread that holds the rank up, unless an operation blocks that thread."""
    thread = graph.late_thread(rank)
    if thread == MAIN_THREAD or any(blocker.op.call.thread == thread for blocker in graph.blockers[rank]):
        return ()
    frames = ThreadView(graph.processes[rank], thread).frames
    return frames if place(frames) and graph.state(rank) in (RankState.ALIVE, RankState.FINISHED) else ()


def _activity(say: Wording, rank: int) -> Activity:
    graph = say.graph
    if rank not in graph.processes:
        if rank in graph.job.hidden and any(rank in node.ranks for node in graph.job.silent_nodes):
            return Activity("on a node that does not answer")
        return Activity("no evidence", is_known=False)
    process, status = graph.processes[rank], graph.statuses[rank]
    frames = _frames_now(graph, rank)
    if status.state is RankState.CRASHED and status.error is not None:
        return Activity(f"raised {status.error.type}", frames)
    if status.state is RankState.FROZEN:
        return Activity("stuck in the kernel" if ThreadView(process).samples[-1].state == "D" else "stopped", frames)
    if _late_side_thread(graph, rank):
        return Activity(f"in {other_waits.thread(process, graph.late_thread(rank))}", frames)
    if status.state is not RankState.CRASHED and graph.leading_blockers(rank):
        return _in_operation(say, rank, frames)
    return _ended(say, rank, frames) or _alive(say, process, frames)


def _in_operation(say: Wording, rank: int, frames: Frames) -> Activity:
    graph = say.graph
    ops = [blocker.op for blocker in graph.leading_blockers(rank)]
    op = ops[0]
    if op.batch is not None:  # Of a batch, the p2p op to show is one whose peer has not called its counterpart.
        op = next((one for one in ops if one.batch == op.batch and graph.pending_op(rank, one).missing), op)
    text = say.operation(op, details=True)
    if any(event.kind == "timeout" for event in graph.processes[rank].events):
        text = f"timed out in {text}"
    elif op.state is State.FAILED or graph.state(rank) is RankState.PEER_ERROR:
        text = f"failed in {text}"
    return Activity(text, op.call.frames if place(op.call.path) else frames)


def _ended(say: Wording, rank: int, frames: Frames) -> Activity | None:
    process, status = say.graph.processes[rank], say.graph.statuses[rank]
    is_at_exit_call = status.exit is not None and bool(status.exit.path) and not _returned_before(process, status.exit)
    if status.state is RankState.FINISHED:
        if process.actor is not None and process.actor.is_trainer and process.actor.is_idle:
            return Activity(actors.TRAINING_RETURNED)
        if process.ending is not None:
            return Activity("finished", frames if is_at_exit_call else ())
        is_exiting = any(event.kind in ("exiting", "finished") for event in process.events)
        return Activity("exiting" if is_exiting else say.terms.shutting_down, ThreadView(process).frames)
    if status.state is RankState.PEER_ERROR:
        how = "timed out" if status.error is None or exceptions.is_timeout(status.error) else "lost a peer"
        if status.error is None and all(event.kind != "timeout" for event in process.events):
            how = "waited for its peers"
        inside = _inside(status.error.frames) if status.error is not None else ""
        return Activity(f"{how} in {inside}" if inside else how, frames)
    if process.ending is None or (status.state is RankState.TERMINATED and ThreadView(process).frames):
        return None
    text = words.end_state(exit_status(process))
    if process.ending.imposed:
        text = "ended by Ray" if process.actor else "ended by the launcher"
    elif process.killed_for_memory:
        text = "killed by Ray"
    return Activity(f"{text}, last seen at" if frames and not is_at_exit_call else text, frames)


def _returned_before(process: Process, exit_call: Event) -> bool:
    """Whether the exit call is multiprocessing's own, which comes after the program's end."""
    return any(event.kind == "finished" and (event.time or 0) <= (exit_call.time or 0) for event in process.events)


def _alive(say: Wording, process: Process, frames: Frames) -> Activity:
    view = ThreadView(process)
    if process.actor is not None and process.actor.is_idle:
        return Activity("running no method", frames)
    if view.train_barrier:
        return Activity(f"in {view.train_barrier}", frames)
    if gil_holder(process) is not None:
        return Activity("holding the GIL", frames)
    if view.is_in_loader:
        return Activity("waiting for its DataLoader", frames)
    if not say.graph.job.records_waits and (inside := _inside(view.frames)):
        return Activity(f"in {say.sampled_call(process.inside) if process.inside else inside}", frames)
    if wait := next((wait for wait in process.other_waits if wait.thread == MAIN_THREAD), None):
        return Activity(f"waiting for {_AWAITED[wait.kind]}", frames)
    if process.records_waits:
        return Activity("in no collective" if process.joined else "has not joined", frames)
    if not process.lists_every_call and not process.ops:
        return _from_stack_alone(say.graph, process, frames)
    has_only_calls = process.lists_every_call and not process.records_completion
    text = "made no further call" if has_only_calls else "nothing unfinished"
    return Activity(f"{text}, last seen at" if frames and not view.frames else text, frames)


def _from_stack_alone(graph: WaitGraph, process: Process, frames: Frames) -> Activity:
    view, is_sampled = ThreadView(process), graph.job.compares_samples and bool(process.samples)
    if not view.stacks:
        if is_sampled and view.samples:
            return Activity(f"in state {view.samples[-1].state}", frames)
        return Activity("logged no wait", frames, is_known=False)
    if is_sampled and (view.waits_natively or view.waits_on_store):
        return Activity("waiting", frames)
    return Activity("waiting for its GPU" if view.awaits_device and not process.on_cpu else "in no collective", frames)


def _inside(frames: Frames) -> str:
    return distributed_call(frames) or ("backward" if is_in_backward(frames) else "")
