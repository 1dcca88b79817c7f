"""Finds where a slow rank's extra time goes."""

from statistics import median
from typing import Literal

from ..model.timing import Activity
from ..rundir.timing import Spot
from .roles import Measured, Role

Line = tuple[str, int, str]


def locate(rank: Measured, others: Role) -> tuple[Activity | Literal["everywhere"], Line | None]:
    """The activity in which the rank spends most of its extra time, and the line that has much of that."""
    more = {
        activity: share - median(other.window.activities.get(activity, 0.0) for other in others)
        for activity, share in rank.window.activities.items()
    }
    activity = max(more, key=more.__getitem__)
    if more[activity] < sum(share for share in more.values() if share > 0) / 2:
        return "everywhere", None
    spots = [(spot_excess(rank, spot, others), spot) for spot in rank.window.spots if spot.activity == activity]
    share, spot = max(spots, key=lambda pair: pair[0], default=(0.0, None))
    return activity, _line(rank, spot) if spot is not None and share >= more[activity] / 3 else None


def spot_excess(rank: Measured, spot: Spot, others: Role) -> float:
    place = _place(rank, spot)
    return spot.share - median(
        sum(theirs.share for theirs in other.window.spots if _place(other, theirs) == place) for other in others
    )


def _line(rank: Measured, spot: Spot) -> Line | None:
    return None if spot.line is None else rank.timed.lines[spot.line]


def _place(rank: Measured, spot: Spot) -> object:
    """Hosts may keep the same file under different directories."""
    line = _line(rank, spot)
    return spot.activity, line and (line[0].rpartition("/")[2], line[1])
