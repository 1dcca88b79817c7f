"""Recognises a server that waits for its next request, such as an inference engine between two rollouts."""

import re
from collections.abc import Iterable

from ...model import NOTICEABLE, Process
from ..waitgraph.graph import WaitGraph
from ..waitgraph.stacks import ThreadView

_LISTENS = re.compile(
    r"/(selectors|socketserver)\.py$|/asyncio/(base_events|runners)\.py$|/(uvloop|zmq|grpc)/"
    r"|/multiprocessing/(connection|queues)\.py$"
)
_WAITS_FOR_ELSE = re.compile(r"/subprocess\.py$|/multiprocessing/process\.py$|/torch/")  # These use selectors too.
_RECEIVES = re.compile(r"\.(accept|recv\w*|wait_for_termination)\(")


def is_idle_server(process: Process) -> bool:
    """Whether the process has never trained, and its main thread waits on an event loop, a socket or a pipe."""
    view = ThreadView(process)
    if process.steps or process.loaders or not process.joined or not view.frames or view.is_busy:
        return False
    top = view.frames[0]
    if any(_WAITS_FOR_ELSE.search(frame.file) for frame in view.frames[:4]):
        return False
    if top.origin == "user":
        return bool(_RECEIVES.search(top.source))
    return bool(_LISTENS.search(top.file)) or (top.file.endswith("/socket.py") and top.function == "accept")


def idle_among(graph: WaitGraph, ranks: Iterable[int]) -> set[int]:
    """Only a job of several worlds has servers. In a single world, a rank that waits on a socket is simply absent."""
    if not graph.job.worlds:
        return set()
    return {rank for rank in ranks if rank in graph.processes and is_idle_server(graph.processes[rank])}


def waiting_across_worlds(graph: WaitGraph) -> set[int]:
    spanning = (pending for pending in graph.pending_ops.values() if not pending.group.world)
    return {rank for pending in spanning for rank in pending.waiting} if graph.job.worlds else set()


def others_go_on(graph: WaitGraph, servers: Iterable[int]) -> bool:
    """Whether a world without any of these servers is making calls, and so may yet send them a request."""
    worlds = {graph.processes[rank].world for rank in servers}
    return any(
        makes_calls(other) for other in graph.processes.values() if other.world not in worlds and not other.ending
    )


def makes_calls(process: Process) -> bool:
    return min(process.quiet.values(), default=NOTICEABLE) < NOTICEABLE / 2
