"""Says what a straggler costs, where and since when."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ..model import name_ranks
from ..model.timing import duration
from .delays import Delay

FROM_THE_START = 10
MAX_SENTENCES = 4
WHERE_ALL = {
    "gc": "in garbage collection",
    "checkpoint": "in saving a checkpoint",
    "loader": "in the DataLoader",
    "backward": "in the backward pass",
    "forward": "in the forward pass",
    "optimizer": "in the optimizer",
    "code": "in the job's own code",
}
_WHERE = {
    **WHERE_ALL,
    "loader": "in its DataLoader",
    "backward": "in its backward pass",
    "forward": "in its forward pass",
    "optimizer": "in its optimizer",
    "code": "in its own code",
    "everywhere": "spread over all its work, as on a slow or busy CPU",
    "gpu": "on its GPU, which NCCL's status shows to be the last at the collectives",
    "throttled": "in waiting for the GPUs",
}


class Slow(NamedTuple):
    """A delay, followed over time."""

    delay: Delay
    slowdown: float
    since: int
    """The step at which it began."""
    clock: str
    """The time of day at which it began."""
    until: int | None = None


def times(slowdown: float) -> str:
    return f"{slowdown:.{2 if slowdown < 1.195 else 1 if slowdown < 9.95 else 0}f}"


def why(slow: Slow, subject: str = "", has_worlds: bool = False) -> str:
    """Such as `rank 2 (gpu-a01) makes each step 1.6 times as long: 31 ms a step in its DataLoader, at data.py:40`."""
    delay, timed = slow.delay, slow.delay.rank.timed
    world = f" of the world of {timed.own.world.partition('/')[0]} ranks" if has_worlds else ""
    subject = subject or f"rank {timed.own.rank}{world} ({timed.host})"
    at = f", at {delay.line[0].rpartition('/')[2]}:{delay.line[1]}" if delay.line else ""
    throttled = f" Its GPU is throttled by {timed.own.throttled}." if timed.own.throttled else ""
    since = "the first steps" if slow.since <= FROM_THE_START else f"about step {slow.since} ({slow.clock})"
    when = (
        f"It has done so since {since}" if slow.until is None else f"It did so from {since} to about step {slow.until}"
    )
    return (
        f"{subject} {'makes' if slow.until is None else 'made'} each step {'up to ' * delay.is_upper_bound}"
        f"{times(slow.slowdown)} times as long: {duration(delay.cost * delay.rank.window.step)} a step "
        f"{_WHERE[delay.where]}{at}.{throttled} {when}."
    )


def summaries(slow: Collection[Slow], ranks_on: Mapping[str, int], has_worlds: bool) -> list[str]:
    """`slow` is sorted from the worst. `ranks_on` is the number of ranks on each host."""
    hosts: dict[str, list[Slow]] = defaultdict(list)
    for one in slow:
        hosts[one.delay.rank.timed.host].append(one)
    found = []
    for host, own in hosts.items():
        if len(own) == ranks_on.get(host) and len(own) > 1:
            ranks = name_ranks(one.delay.rank.timed.own.rank for one in own)
            found.append(why(own[0], f"host {host} (all of {ranks})"))
        else:
            found += [why(one, has_worlds=has_worlds) for one in own]
    more = len(found) - MAX_SENTENCES
    return found if more <= 1 else [*found[:MAX_SENTENCES], f"{more} more are under `stragglers` in verdict.json."]
