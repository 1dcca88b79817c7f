"""Where each rank stands, and what it is doing there."""

from typing import Literal

from ..model import Call, Frame, Position, State
from . import failures, words
from .fates import Fate, exit_status
from .graph import Graph
from .stacks import View, distributed_call, gil_holder, is_in_backward, place

_UNHEARD = ("not heard from", "not heard waiting")


def now(graph: Graph, rank: int) -> Frame | None:
    """The rank's innermost user frame: where it stands or, failing that, where it was last seen."""
    process, standing = graph.processes[rank], graph.standings[rank]
    held = graph.leading_holds(rank)
    thread = held[0].op.call.thread if held else 0
    leave = next((event for event in reversed(process.events) if event.kind == "leave"), None)
    candidates = [
        standing.error.frames if standing.error is not None else (),
        standing.exit.path if standing.exit is not None else (),
        View(process, thread).frames if standing.fate is not Fate.FINISHED or process.ending is None else (),
        held[0].op.call.path if held else (),
        leave.path if leave is not None and standing.fate is Fate.FINISHED else (),
        process.ops[-1].call.path if process.ops else (),
    ]
    return next((frame for frames in candidates if (frame := place(frames))), None)


def positions(graph: Graph, culprits: set[int], suspects: set[int]) -> list[Position]:
    rows: dict[tuple[Literal["culprit", "suspect", "other"], str, Frame | None], list[int]] = {}
    said: dict[tuple[Call, int | None], str] = {}
    for rank in sorted({*graph.processes, *range(graph.job.world_size)}):
        role: Literal["culprit", "suspect", "other"]
        role = "culprit" if rank in culprits else "suspect" if rank in suspects else "other"
        rows.setdefault((role, *_describe(graph, rank, said)), []).append(rank)
    if not graph.job.watched and all(doing in _UNHEARD for _, doing, _ in rows):
        return []
    found = [
        Position(ranks, role, doing, *((frame.file, frame.line, frame.source) if frame else (None, None, "")))
        for (role, doing, frame), ranks in rows.items()
    ]
    return sorted(found, key=lambda row: (("culprit", "suspect", "other").index(row.role), row.ranks[0]))


def _inside(frames: tuple[Frame, ...]) -> str:
    return distributed_call(frames) or "backward" * is_in_backward(frames)


def _describe(graph: Graph, rank: int, said: dict[tuple[Call, int | None], str]) -> tuple[str, Frame | None]:
    """`said` keeps the words for each operation, since listing a large group takes time."""
    if rank not in graph.processes:
        silent = any(rank in node.ranks for node in graph.job.silent_nodes) if rank in graph.job.hidden else False
        return "on a node that does not answer" if silent else _UNHEARD[0], None
    process, standing = graph.processes[rank], graph.standings[rank]
    frame = now(graph, rank)
    if standing.fate is Fate.CRASHED and standing.error is not None:
        return f"raised {standing.error.type}", frame
    if standing.fate is Fate.FROZEN:
        return "stopped" if View(process).samples[-1].state != "D" else "stuck in the kernel", frame
    held = graph.leading_holds(rank)
    if held and standing.fate is not Fate.CRASHED:
        op = held[0].op
        failed = op.state is State.FAILED or standing.fate is Fate.VICTIM
        if (op.call, op.seq) not in said:
            said[op.call, op.seq] = words.operation(op, graph.job)
        timed_out = any(event.kind == "timeout" for event in process.events)
        return ("timed out in " if timed_out else "failed in " * failed) + said[op.call, op.seq], place(
            op.call.path
        ) or frame
    last_seen = "" if standing.exit is not None and standing.exit.path else ", last seen at"
    if standing.fate is Fate.FINISHED:
        return (
            "finished" if process.ending is not None else "left the world",
            frame if not last_seen else None,
        )
    if standing.fate is Fate.VICTIM:
        how = "timed out" if standing.error is None or failures.is_timeout(standing.error) else "lost a peer"
        inside = standing.error is not None and _inside(standing.error.frames)
        return (f"{how} in {inside}" if inside else how), frame
    view = View(process)
    if process.ending is not None and not (standing.fate is Fate.ENDED and view.frames):
        if process.ending.imposed:
            return "ended by the launcher" + (last_seen if frame else ""), frame
        text = words.ending(exit_status(process)).removeprefix("was ")
        return text + (last_seen if frame else ""), frame
    if gil_holder(process) is not None:
        return "holding the GIL", frame
    if view.is_in_loader:
        return "waiting for its DataLoader", frame
    if not graph.job.watched and (inside := _inside(view.frames)):
        return f"in {words.inside(process.inside) if process.inside else inside}", frame
    if process.basis == "fragments" and not process.ops:
        if graph.job.attached and view.samples and (not view.stacks or view.waits_natively or view.waits_on_store):
            return "waiting" if view.stacks else f"in state {view.samples[-1].state}", frame
        return ("in no collective" if view.stacks else _UNHEARD[1]), frame
    if process.basis != "probe":
        after = ", last seen at" if frame and not view.frames else ""
        return ("made no further call" if process.basis == "calls" else "nothing unfinished") + after, frame
    return "in no collective" if process.joined else "has not joined", frame
