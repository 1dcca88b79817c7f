"""What a Ray actor, and the process that calls it, are doing."""

from ...model.actors import Actor, Caller
from ..waitgraph.graph import WaitGraph
from ..words import Predicate

TRAINING_RETURNED = "returned from the training function"


def of(graph: WaitGraph, rank: int) -> Actor | None:
    return graph.processes[rank].actor if rank in graph.processes else None


def is_idle(graph: WaitGraph, rank: int) -> bool:
    actor = of(graph, rank)
    return actor is not None and actor.is_idle


def has_returned(idle: Actor, waiter: Actor) -> bool:
    """Whether the idle actor got the call that the other one waits in, and came out of it."""
    return idle.method == waiter.method and idle.calls_of(waiter.method) >= waiter.calls_of(waiter.method)


def idle_since(actor: Actor) -> Predicate:
    since = f"returned from {actor.method}()"
    return Predicate(f"has {since}, and is running no method", f"have {since}, and are running no method")


def caller_is(caller: Caller | None) -> str:
    """A clause, or nothing if the caller's line is not known."""
    if caller is None or not caller.line:
        return ""
    doing = f"waits in {caller.waits_in}" if caller.waits_in else "is"
    place = f"{caller.file.rpartition('/')[2]}:{caller.line}"
    source = f": `{caller.source}`" if caller.source else ""
    return f"{caller.label} (node {caller.host}, pid {caller.pid}) {doing} at {place}{source}"
