"""Recognises a server that waits for its next request, such as an inference engine between two rollouts."""

import re

from ...model import Process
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
