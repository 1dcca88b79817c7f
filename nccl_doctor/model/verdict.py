"""What the analysis concludes. `Verdict`, as JSON, is the public verdict.json."""

from typing import Literal

from msgspec import Struct

from .reports import Citation

Kind = Literal[
    "collective-mismatch",
    "uneven-steps",
    "p2p-mismatch",
    "group-order",
    "missing-rank",
    "rank-died",
    "rank-frozen",
    "device-stall",
    "network",
    "rendezvous",
    "inconclusive",
    "healthy",
]
Confidence = Literal["proven", "likely", "unknown"]
Cause = Literal["code", "machine", "unknown"]
Role = Literal["now", "diverged", "thread", "worker"]


class Site(Struct, frozen=True):
    rank: int
    file: str
    line: int
    function: str
    source: str = ""
    role: Role = "now"
    phase: str = ""


class Position(Struct, frozen=True):
    """Ranks that are in the same state at the same line."""

    ranks: list[int]
    role: Literal["culprit", "suspect", "other"]
    doing: str
    file: str | None = None
    line: int | None = None
    source: str = ""
    phase: str = ""
    """What a framework is doing for that line."""


class Finding(Struct, frozen=True):
    """One root of the waiting."""

    kind: Kind
    confidence: Confidence
    summary: str
    culprits: list[int] = []
    suspects: list[int] = []
    cause: Cause = "unknown"
    why: str = ""
    fix: str = ""
    hosts: list[str] = []
    """Hosts that it implicates without naming a rank."""
    evidence: list[Citation] = []


class Attempt(Struct, frozen=True):
    """One of the attempts or jobs that the evidence holds."""

    number: int
    name: str
    kind: Kind
    summary: str
    chosen: bool


class Verdict(Struct, frozen=True, kw_only=True):
    schema: int = 1
    kind: Kind
    confidence: Confidence
    summary: str
    culprits: list[int] = []
    suspects: list[int] = []
    hosts: list[str] = []
    cause: Cause = "unknown"
    sites: list[Site] = []
    why: str = ""
    fix: str = ""
    positions: list[Position] = []
    findings: list[Finding] = []
    notes: list[str] = []
    attempts: list[Attempt] = []
    """Empty unless there are several."""
    warnings: list[str] = []
    """Faults that did not stop the job."""


class Assessment(Struct, frozen=True):
    """A verdict, and what the watchdog needs to know beside it."""

    verdict: Verdict
    waits: frozenset[tuple[int, int]] = frozenset()
    """The (rank, index) of the calls at the root of the stall. When one is gone, the job has moved."""
    paused: float = 0.0
    """How long ranks have been waiting with nothing advancing."""
    due_in: float | None = None
    """Seconds until the verdict would change if nothing moved."""
    silent: bool = False
    """Nothing is pending at all."""
    deserted: bool = False
    """The command still runs, and its ranks have ended in failure. That is no progress."""
