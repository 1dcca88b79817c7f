"""What keeps a rank away from the operation that others wait in."""

from ...model import Process
from ...model.backends import NCCL
from .. import phases
from ..waitgraph.graph import PendingOp, WaitGraph
from ..waitgraph.stacks import ThreadView, distributed_call
from .other_waits import is_in_opaque_call
from .servers import makes_calls


def awaits_own_gpu(graph: WaitGraph, rank: int) -> bool:
    """Whether the rank waits for its GPU with no operation unfinished, which leaves only a kernel to wait for."""
    process = graph.processes.get(rank)
    if process is None or graph.completion.unfinished[rank] or not ThreadView(process).awaits_device:
        return False
    return any(op.call.backend in NCCL for op in process.ops)


def slow_phase_advice(graph: WaitGraph, rank: int, pending: PendingOp) -> str:
    """Empty unless the rank, or those that wait for it, are in a phase that can be slow by design."""
    if _is_another_worlds_turn(graph, rank, pending):
        return "Worlds that take turns, as a trainer and an inference engine do, wait for each other by design."
    frames = ThreadView(graph.processes[rank]).frames if rank in graph.processes else ()
    return phases.slow_advice(frames, pending.call)


def _is_another_worlds_turn(graph: WaitGraph, rank: int, pending: PendingOp) -> bool:
    """Whether the waiting may end at a rank of another world that is visibly at work."""
    process = graph.processes.get(rank)
    if process is None or not process.world:
        return False
    if not pending.group.world and _is_at_work(process):
        return True
    view = ThreadView(process)
    if not view.frames or view.is_in_loader or not is_in_opaque_call(view, holds_gil=False):
        return False
    return any(
        makes_calls(other) or (_is_at_work(other) and not graph.leading_blockers(number))
        for number, other in graph.processes.items()
        if other.world != process.world and other.ending is None
    )


def _is_at_work(process: Process) -> bool:
    view = ThreadView(process)
    return (view.is_moving or view.is_busy) and not (view.awaits_device or distributed_call(view.frames))
