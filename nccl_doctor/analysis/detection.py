"""What a rule returns: a decision, the facts behind it, and when to report it. It holds no text."""

from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple, Protocol

from ..model import Cause, Certainty, Citation, Confidence, Device, Frame, Kind, Machine, Role, Site, World
from . import words
from .waitgraph.graph import PendingOp
from .wording import Wording


class Text(NamedTuple):
    """A finding in words."""

    lead: str
    """`Deadlock`, `Stall`, `Crash` and so on, or nothing."""
    what: str
    """A clause that says what happened."""
    why: str = ""
    fix: str = ""

    @property
    def summary(self) -> str:
        return words.sentence(f"{self.lead}: {self.what}" if self.lead else self.what)


class Fact(Protocol):
    """What a rule found. Each rule has its own types, which are put into words only once the verdict is decided."""

    def describe(self, say: Wording) -> Text: ...


class Caveat(Protocol):
    """An assumption or a limit of a finding, which becomes one of the verdict's notes."""

    def note(self) -> str: ...


class Part(NamedTuple):
    """A GPU or a port, with the node that it is in."""

    machine: Machine
    device: Device
    worlds: tuple[World, ...] = ()
    """Those of the job, for naming the device's ranks."""


class Stall(NamedTuple):
    """The waiting that a fault causes."""

    pending_ops: Sequence[PendingOp] = ()
    paused: float = 0.0
    """How many seconds ranks have waited with nothing advancing."""
    due_in: float = 0.0
    """How many more seconds they must wait before the fault is reported. With 0 or less, it is reported now."""


@dataclass(frozen=True)
class Detection:
    fact: Fact
    kind: Kind
    confidence: Confidence
    _: KW_ONLY
    culprits: Collection[int] = ()
    suspects: Collection[int] = ()
    cause: Cause = "unknown"
    hosts: Collection[str] = ()
    """Hosts that are implicated without a rank."""
    devices: Sequence[Part] = ()
    """The GPUs and ports that the fact describes. The verdict's warnings and notes describe the others."""
    evidence: Sequence[Citation] = ()
    sites: Sequence[Site] = ()
    """Lines of interest, besides the line that each culprit and suspect is at now."""
    stall: Stall = field(default_factory=Stall)
    caveats: Sequence[Caveat] = ()
    may_be_slow: bool = False
    """The culprit only has not arrived yet, so waiting longer could end the stall."""
    leads: bool = False
    """It names no culprit, yet is as sure a cause as a detection that does."""
    weak_blame: bool = False
    """The culprits were picked on weak evidence, however sure the hang is."""
    rule: str = ""
    """The name of the rule that made it. `Rule` fills this in."""

    @property
    def blame(self) -> Certainty:
        if not self.culprits:
            return "undecided"
        return "certain" if self.confidence == "proven" and not self.weak_blame else "likely"

    @property
    def is_due(self) -> bool:
        return self.stall.due_in <= 0


def culprits_of(found: Sequence[Detection]) -> set[int]:
    return {rank for detection in found for rank in detection.culprits}


def sites(rank: int, frame: Frame | None, role: Role) -> list[Site]:
    """A list of one site, or of none if the frame is not known."""
    if frame is None:
        return []
    return [Site(rank, frame.file, frame.line, frame.function, frame.source, role)]
