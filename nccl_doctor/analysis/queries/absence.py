"""What keeps a rank away from the operation that others wait in."""

from ...model.backends import NCCL
from .. import phases
from ..waitgraph.graph import PendingOp, WaitGraph
from ..waitgraph.stacks import ThreadView


def awaits_own_gpu(graph: WaitGraph, rank: int) -> bool:
    """Whether the rank waits for its GPU with no operation unfinished, which leaves only a kernel to wait for."""
    process = graph.processes.get(rank)
    if process is None or graph.completion.unfinished[rank] or not ThreadView(process).awaits_device:
        return False
    return any(op.call.backend in NCCL for op in process.ops)


def slow_phase_advice(graph: WaitGraph, rank: int, pending: PendingOp) -> str:
    """Empty unless the rank, or those that wait for it, are in a framework phase that can be slow by design."""
    frames = ThreadView(graph.processes[rank]).frames if rank in graph.processes else ()
    return phases.slow_advice(frames, pending.call)
