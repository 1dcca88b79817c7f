"""Keeps how much each rank has waited over the whole run, in a fixed number of columns."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from statistics import fmean, median

from msgspec.structs import replace

from ..model.timing import Activity, Timing, Waiting
from .roles import Key, Measured

MAX_COLUMNS = 60
MAX_RANKS, MAX_HOSTS = 64, 32
_UNKNOWN = 255


class History:
    def __init__(self) -> None:
        self._times: list[int] = []
        self._rows: dict[tuple[str, Key], bytearray] = {}
        self._stride = 1
        self._count = 0

    def add(self, ranks: Sequence[Measured], elapsed: float) -> None:
        """The last column always has the latest values. When the columns are full, every other one is dropped."""
        if self._count % self._stride == 0:
            if len(self._times) == MAX_COLUMNS:
                self._stride, self._count, self._times = 2 * self._stride, 0, self._times[1::2]
                self._rows = {key: row[1::2] for key, row in self._rows.items() if min(row[1::2]) != _UNKNOWN}
            self._times.append(0)
            for row in self._rows.values():
                row.append(_UNKNOWN)
        self._count += 1
        self._times[-1] = round(elapsed)
        for rank in ranks:
            key = rank.timed.host, rank.timed.key
            if key not in self._rows:
                self._rows[key] = bytearray([_UNKNOWN] * len(self._times))
            self._rows[key][-1] = round(100 * _waited(rank))

    def describe(self, timing: Timing, ranks: Sequence[Measured], slow: Collection[Key]) -> Timing:
        """Adds the stragglers' rows to `timing`, and then those of the ranks and hosts that wait least."""
        first = sorted(ranks, key=lambda rank: (rank.timed.key not in slow, -rank.busy))
        hosts: dict[str, list[Measured]] = defaultdict(list)
        for rank in first:
            hosts[rank.timed.host].append(rank)
        shown = sorted(first[:MAX_RANKS], key=lambda rank: rank.timed.key)
        return replace(
            timing,
            step=median(rank.window.step for rank in ranks),
            count=len(ranks),
            ranks=[self._waiting([rank], rank.timed.own.rank, slow) for rank in shown],
            hosts=[self._waiting(hosts[host], None, slow) for host in sorted(list(hosts)[:MAX_HOSTS])],
            times=list(self._times),
            history=self._mean(ranks[:: len(ranks) // 256 + 1]),
        )

    def _waiting(self, ranks: list[Measured], number: int | None, slow: Collection[Key]) -> Waiting:
        activities: dict[Activity, float] = defaultdict(float)
        for rank in ranks:
            for activity, share in rank.window.activities.items():
                activities[activity] += share / len(ranks)
        return Waiting(
            ranks[0].timed.host,
            number,
            round(fmean(rank.window.step for rank in ranks), 6),
            round(fmean(map(_waited, ranks)), 3),
            {activity: round(share, 3) for activity, share in activities.items()},
            self._mean(ranks),
            any(rank.timed.key in slow for rank in ranks),
        )

    def _mean(self, ranks: Sequence[Measured]) -> list[int | None]:
        columns = zip(*(self._rows[rank.timed.host, rank.timed.key] for rank in ranks), strict=True)
        known = ([value for value in column if value != _UNKNOWN] for column in columns)
        return [round(fmean(values)) if values else None for values in known]


def _waited(rank: Measured) -> float:
    return min(max(1 - rank.busy, 0.0), 1.0)
