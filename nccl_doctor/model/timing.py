"""How long a job's steps take, and who waits for whom. Run directories and bundles store these types."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Activity = Literal["gc", "compile", "checkpoint", "loader", "backward", "forward", "optimizer", "code"]
"""What a rank does when it is not waiting. `code` is the user's own code, outside all the others."""


class Straggler(Struct, frozen=True):
    """A rank that lengthens the job's steps by 10% or more."""

    rank: Annotated[int, Meta(description="The global rank.")]
    host: Annotated[str, Meta(description="Its host.")]
    slowdown: Annotated[float, Meta(description="The step's time over what it would be without this rank's delay.")]
    why: Annotated[str, Meta(description="How much time it loses, where, and since when, for a person.")]
    file: Annotated[str | None, Meta(description="The path of the line at which it loses most, if known.")] = None
    line: Annotated[int | None, Meta(description="That line's number, if known.")] = None


class Waiting(Struct, frozen=True):
    """How a rank spends its latest steps or, with no `rank`, the average of a host's ranks."""

    host: str
    rank: int | None
    step: float
    """Seconds per step."""
    waited: float
    """The share of the time in which it waits for other ranks or for its GPU."""
    activities: dict[Activity, float]
    """The shares of the rest."""
    history: list[int | None]
    """`waited` in percent, for each of `Timing.times`."""
    is_straggler: bool = False


class Timing(Struct, frozen=True):
    stragglers: list[Straggler] = []
    summaries: list[str] = []
    """The stragglers in sentences. A host whose ranks are all slow has one sentence."""
    notes: list[str] = []
    """Delays that name no rank, and stragglers that have recovered."""
    limit: str = ""
    """What this job's timing cannot show."""
    step: float = 0.0
    """Seconds per step, of the median rank."""
    count: int = 0
    """How many ranks have been timed. `ranks` and `hosts` hold only those that wait least."""
    ranks: list[Waiting] = []
    hosts: list[Waiting] = []
    times: list[int] = []
    """The seconds since the launcher began, for each entry of a history."""
    history: list[int | None] = []
    """The average of all ranks."""


def duration(seconds: float) -> str:
    """Such as `31 ms` or `1.2 s`."""
    if seconds >= 0.9995:
        return f"{seconds:.{1 if seconds < 9.95 else 0}f} s"
    return f"{seconds * 1000:.{0 if seconds >= 0.00995 else 1 if seconds >= 0.000995 else 2}f} ms"
