"""What logs say about a job as a whole, or about a host, and where they say it."""

from typing import Literal

from msgspec import Struct


class Citation(Struct, frozen=True, gc=False):
    file: str
    line: int | None = None
    entry: int | None = None
    """The `record_id`, in a Flight Recorder dump."""

    def __str__(self) -> str:
        entry = "" if self.entry is None else f" (entry {self.entry})"
        return self.file + ("" if self.line is None else f":{self.line}") + entry


Topic = Literal[
    # The job was set up wrongly.
    "same-gpu", "port", "interface", "shared-memory", "versions", "ranks",
    # Start-up did not complete, for a reason that the message does not give.
    "unmet", "no-store", "local-interface",
    # It names ranks that did not come, that may not have, that do not answer, or that are gone.
    "absent", "maybe-absent", "unresponsive", "dead",
    # The transport failed, the reporter's own adapter did, or the other end went away.
    "link", "adapter", "peer-gone",
    # The driver reports a GPU, a CUDA call failed, memory ran out, a node failed, or torch's own watchdog hangs.
    "gpu", "cuda", "memory", "node", "wedged",
    # Ranks disagreed, something is stuck, or the job was ended from outside.
    "mismatch", "stuck", "cancelled",
]  # fmt: skip


class Report(Struct, frozen=True):
    topic: Topic
    text: str
    cited: Citation
    host: str = ""
    """Where it was noticed."""
    peer: str = ""
    """The host, or failing that the address, that it is about."""
    ranks: tuple[int, ...] = ()
    """The global ranks that it is about."""


class Level(Struct, frozen=True):
    """The members of a communicator that have launched one kind of collective equally often."""

    launched: int
    members: int
    ranks: tuple[int, ...]
    """Those of them whose global rank is known."""
    nameless: tuple[tuple[str, int], ...] = ()
    """The host and pid of the others that are listed."""


class Tally(Struct, frozen=True):
    """How far a communicator's members were in one kind of collective, in one RAS report."""

    communicator: str
    name: str
    levels: tuple[Level, ...]
    """Lowest first."""
    cited: Citation
