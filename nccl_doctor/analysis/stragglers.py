"""Adds what the launcher found about the job's speed to a verdict. It changes neither the kind nor the blame."""

from msgspec.structs import replace

from ..model import Verdict
from ..model.timing import Timing


def with_timing(verdict: Verdict, timing: Timing | None) -> Verdict:
    """The notes on speed would only distract from a fault, so only a healthy verdict gets them."""
    if timing is None:
        return verdict
    notes = [note for note in (*timing.notes, timing.limit) if note and verdict.kind == "healthy"]
    return replace(verdict, stragglers=timing.stragglers, notes=[*verdict.notes, *notes])
