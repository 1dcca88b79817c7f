"""The part of a heartbeat that sums up the ranks' latest steps. Only a running job's launcher reads it.

A *share* is a fraction of a window's time. A rank is *busy* when it waits neither for other ranks nor for its GPU.
"""

from msgspec import Struct

from ..model.timing import Activity


class Spot(Struct, frozen=True, array_like=True, gc=False):
    """A line at which a rank is busy."""

    activity: Activity
    line: int | None
    """An index into `NodeTiming.lines`."""
    share: float
    follows_sync: bool
    """The rank has just waited for its GPU, and has not begun the next step. So the GPU is idle meanwhile."""


class Pauses(Struct, frozen=True, array_like=True, gc=False):
    """Some of the rank's steps have much more of its own work than the others."""

    activity: Activity
    seconds: float
    """The length of a pause."""
    waited: float
    """The share that the rank spends waiting in its other steps, beyond what it does in those with a pause."""


class Window(Struct, frozen=True, array_like=True, gc=False):
    """A rank's latest steps."""

    first: int
    """How many steps came before."""
    last: int
    step: float
    """The mean seconds per step."""
    median_step: float
    steps: tuple[float, float, float]
    """The seconds per step in each third of the window."""
    busy: tuple[float, float, float]
    """The busy share in each third."""
    error: float
    """The standard error of the busy share."""
    synced: float
    """The share in which the rank waits for its GPU."""
    activities: dict[Activity, float]
    spots: list[Spot]
    pauses: Pauses | None
    status: tuple[int, int]
    """How often NCCL's status was read, and how often the GPU was then inside a collective."""


class RankTiming(Struct, frozen=True, array_like=True, gc=False):
    rank: int
    world: str
    """Tells the job's worlds apart."""
    role: int
    """A checksum of what the rank does in every step."""
    peers: list[int]
    """The ranks with which it regularly has p2p ops."""
    has_gpu: bool
    fastest: tuple[float, float]
    """The fewest seconds per step that its shortest window has had, and for how many of them it was busy."""
    throttled: str
    """What throttles its GPU."""
    windows: list[Window]
    """From the shortest to the longest. There are more of them as the job goes on."""


class NodeTiming(Struct, frozen=True):
    ranks: list[RankTiming]
    lines: list[tuple[str, int, str]]
    """File, line and function."""
