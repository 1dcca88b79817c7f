"""What is known of a process that is a Ray actor."""

from msgspec import Struct


class Caller(Struct, frozen=True, omit_defaults=True):
    """The process that calls an actor's methods, and the user's line that it is at."""

    label: str
    """`the driver`, `actor Runner` or `a task`."""
    host: str
    pid: int
    file: str = ""
    line: int = 0
    function: str = ""
    source: str = ""
    waits_in: str = ""
    """`ray.get` or `ray.wait`, if it is inside one of them."""


class Actor(Struct, frozen=True, omit_defaults=True):
    name: str
    """The name that the job gave the actor, or else the name of its class."""
    is_idle: bool = False
    """It is known to be running none of its methods."""
    method: str = ""
    """The method that it is running or, if it is idle, ran last."""
    counts: tuple[tuple[str, int], ...] = ()
    """How many calls of each method it has begun."""
    is_trainer: bool = False
    """It is a worker of Ray Train, whose training function has started."""
    caller: Caller | None = None
    out_of_memory: str = ""
    """If Ray's memory monitor killed it: how much of the node's memory was in use."""
    unjoined: tuple[str, ...] = ()
    """The names of idle actors of its class that have joined no world, if their ranks are not known."""

    def calls_of(self, method: str) -> int:
        return dict(self.counts).get(method, 0)
