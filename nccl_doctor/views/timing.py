"""The rows of the picture of a job's steps: how each rank and host spends a step, and how much it has waited."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from ..model.timing import Timing, Waiting, duration

NO_TIMING = "The ranks' steps have not been timed. That takes `nccl-doctor run`, and 5 s and 23 steps of the job."


class Part(NamedTuple):
    key: str
    label: str
    letter: str


PARTS = (
    Part("loader", "DataLoader", "L"), Part("forward", "forward", "F"), Part("backward", "backward", "B"),
    Part("optimizer", "optimizer", "O"), Part("checkpoint", "checkpoint", "S"), Part("gc", "garbage collection", "G"),
    Part("compile", "compilation", "K"), Part("code", "own code", "C"), Part("waiting", "waiting", "·"),
)  # fmt: skip


class Row(NamedTuple):
    name: str
    waited: float
    shares: list[tuple[Part, float]]
    history: Sequence[int | None]
    is_straggler: bool


class Table(NamedTuple):
    title: str
    rows: list[Row]


def headline(timing: Timing) -> str:
    waited = next((value for value in reversed(timing.history) if value is not None), 0)
    return f"A step takes {duration(timing.step)}. On average, a rank waits for {waited}% of it."


def span(timing: Timing) -> str:
    """The time that the histories cover."""
    seconds = timing.times[-1] - timing.times[0] if timing.times else 0
    return (
        f"{seconds} s" if seconds < 120 else f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"
    )


def tables(timing: Timing) -> list[Table]:
    """Stragglers come first. The hosts are left out if there is only one."""
    ranks = "Ranks" if len(timing.ranks) == timing.count else f"{len(timing.ranks)} of {timing.count:,} ranks"
    found = [Table("Nodes", _rows(timing.hosts))] if len(timing.hosts) > 1 else []
    found.insert(0 if len(timing.ranks) <= 16 else len(found), Table(ranks, _rows(timing.ranks)))
    return found


def parts(found: list[Table]) -> list[Part]:
    """The parts that the rows have, for a legend."""
    used = {part for table in found for row in table.rows for part, _ in row.shares}
    return [part for part in PARTS if part in used]


def squeezed(history: Sequence[int | None], columns: int) -> list[int | None]:
    """Averages neighbours, so that the history has at most this many entries."""
    count = min(columns, len(history))
    runs = (history[len(history) * at // count : len(history) * (at + 1) // count] for at in range(count))
    return [round(fmean(known)) if (known := [v for v in run if v is not None]) else None for run in runs]


def _rows(rows: list[Waiting]) -> list[Row]:
    return [_row(row) for row in sorted(rows, key=lambda row: not row.is_straggler)]


def _row(row: Waiting) -> Row:
    shares = {**{str(activity): share for activity, share in row.activities.items()}, "waiting": row.waited}
    name = row.host if row.rank is None else f"{row.rank} {row.host}"
    found = [(part, shares[part.key]) for part in PARTS if shares.get(part.key, 0) >= 0.01]
    return Row(name, row.waited, found, row.history, row.is_straggler)
