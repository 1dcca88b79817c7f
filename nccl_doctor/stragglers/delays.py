"""Finds the ranks that are busy while the others of their role wait, and how much of the step that costs."""

import math
from collections.abc import Collection, Iterator
from statistics import median
from typing import Literal, NamedTuple

from ..model.timing import Activity
from . import causes
from .roles import Measured, Role, typical

LEVELS = 3  # How many windows a rank has.
MIN_SLOWDOWN = 1.1
MIN_COST = 1 - 1 / MIN_SLOWDOWN
# A delay must be this many standard errors above zero. A large job has millions of windows a day.
SURE = 5.0
# The least of a window's delay that each of its thirds must show: in the shortest window, and in the longer ones.
STEADY, RECURRING = 0.6, 0.4
HOST_BOUND = 0.05  # A rank that waits for less of its time is ahead of its GPU only rarely.
MIN_READINGS = 40


class Delay(NamedTuple):
    rank: Measured
    level: int
    cost: float
    """The share of the step that the job would save without it."""
    where: Activity | Literal["everywhere", "gpu", "throttled"]
    line: tuple[str, int, str] | None = None
    is_upper_bound: bool = False


def find(roles: list[Role], level: int, loggers: Collection[int]) -> Iterator[Delay]:
    """`roles` are those of one world. `loggers` are the ranks that may be expected to write logs now and then."""
    usual = [typical(role)[-1].busy for role in roles]
    for at, role in enumerate(roles):
        heaviest = max(usual[:at] + usual[at + 1 :], default=0.0)
        others = typical(role)
        for rank in role[len(role) // 2 :] if len(role) > 1 else ():
            is_logger = rank.timed.own.rank in loggers
            if rank.busy - usual[at] >= MIN_COST and (delay := _on_host(rank, others, heaviest, level, is_logger)):
                yield from [delay] if level == LEVELS - 1 or not _may_be_bad_luck(delay, role) else []
        yield from _on_gpu(role, level)


def excess(rank: Measured, role: Role) -> float:
    """By what share of the step the rank is behind the others, on its host or on its GPU."""
    return max(rank.busy - typical(role)[-1].busy, _lateness(rank, _usual_inside(role)))


def growth(rank: Measured) -> float:
    """The share of the step that the rank's fastest steps did without, by the fastest third of the window."""
    return 1 - rank.timed.own.fastest[0] / min(rank.window.steps)


def has_slowed_on_gpu(rank: Measured) -> bool:
    """Whether the step has grown, and the rank spends most of that waiting for its GPU."""
    return min(growth(rank), rank.window.synced) >= MIN_COST and _grown(rank) < growth(rank) / 2


def _on_host(rank: Measured, others: Role, heaviest: float, level: int, is_logger: bool) -> Delay | None:
    window, usual = rank.window, others[-1]
    more = rank.busy - usual.busy
    error = median(other.window.error for other in others) * math.sqrt(1 + 1 / len(others))
    least = min(busy - median(other.window.busy[at] for other in others) for at, busy in enumerate(window.busy))
    least -= usual.busy - median(other.busy for other in others)
    if more < SURE * error or least < (RECURRING if level else STEADY) * more:
        return None
    where, line = causes.locate(rank, others)
    is_occasional = window.step - window.median_step >= 0.6 * more * window.step
    if where == "compile" or (is_logger and is_occasional and where in ("code", "everywhere")):
        return None
    # A role that is heavier anyway, such as a pipeline's last stage, hides a delay until the delay outgrows it.
    beyond_roles = rank.busy - max(usual.busy, heaviest)
    proven = max(min(more, _grown(rank)), min(beyond_roles, _exposed(rank, others)))
    is_upper_bound = proven - 2 * error < MIN_COST
    cost = beyond_roles if is_upper_bound and 1 - rank.busy < HOST_BOUND else proven
    return Delay(rank, level, cost, where, line, is_upper_bound) if cost - 2 * error >= MIN_COST else None


def _may_be_bad_luck(delay: Delay, role: Role) -> bool:
    """Whether the less busy ranks have pauses like this delay. For a while, most of them may then fall on one rank."""
    seconds = delay.cost * delay.rank.window.step
    windows = (
        window
        for other in role[: min(len(role) // 2 + 1, 16)]
        if other is not delay.rank
        for window in other.timed.own.windows
    )
    pauses = (window.pauses for window in windows if window.pauses is not None)
    return any(found.activity == delay.where and 0.75 * seconds <= found.seconds <= 4 * seconds for found in pauses)


def _grown(rank: Measured) -> float:
    """The share by which both the step and the rank's own work have grown since the job was at its fastest."""
    step, busy = rank.timed.own.fastest
    return min(1 - step / rank.window.step, rank.busy - busy / rank.window.step)


def _exposed(rank: Measured, others: Role) -> float:
    """The most of the rank's extra work that is known not to overlap with the work of its GPU."""
    if not rank.timed.own.has_gpu:
        return 1.0
    after_sync = sum(max(causes.spot_excess(rank, spot, others), 0) for spot in rank.window.spots if spot.follows_sync)
    return max(after_sync, _lateness(rank, _usual_inside(others)))


def _on_gpu(role: Role, level: int) -> Iterator[Delay]:
    """Ranks whose hosts keep up, and whose GPUs do not."""
    usual, busy = _usual_inside(role), typical(role)[-1].busy
    throttled = sum(bool(rank.timed.own.throttled) for rank in role)
    for rank in role if len(role) > 1 and (usual or throttled) else ():
        late = _lateness(rank, usual)
        if late >= MIN_COST and rank.busy - busy < late / 2:
            yield Delay(rank, level, late, "gpu")
        elif rank.timed.own.throttled and 2 * throttled <= len(role) and has_slowed_on_gpu(rank):
            yield Delay(rank, level, 1 - rank.timed.own.fastest[0] / rank.window.step, "throttled")


def _usual_inside(role: Role) -> float:
    """The upper median of the shares that the GPUs spend inside collectives, or 0 if NCCL's status does not say."""
    statuses = (rank.window.status for rank in role)
    shares = sorted(inside / readings for readings, inside in statuses if readings >= MIN_READINGS)
    return shares[len(shares) // 2] if shares else 0.0


def _lateness(rank: Measured, usual: float) -> float:
    """The GPU that gets to a collective last spends the least time inside it. 0 unless the difference is sure."""
    readings, inside = rank.window.status
    if readings < MIN_READINGS:
        return 0.0
    own = inside / readings
    mean = (own + usual) / 2
    late = usual - own
    return late if late > SURE * math.sqrt(2 * mean * (1 - mean) / readings) else 0.0
