"""Reads a rank's `.timing` file, and cuts its steps into *slices* of at least a quarter of a second."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from struct import Struct

from ...probe import layout
from .places import Place, Places

WARM_UP = 5  # The first steps allocate memory, create communicators and tune kernels.
MIN_SECONDS = 0.25
MAX_SLICES = 256
MAX_SAMPLES = 256  # If an unfinished step has more, those at the same place are merged.
# A step has a pause if the rank's own work takes this many seconds, and this share of the step, longer than usual.
MIN_PAUSE, MIN_PAUSE_SHARE = 0.02, 0.2

Row = tuple[int, ...]
Spot = tuple[int, Place]  # A segment, and a place in it.


class Slice:
    """Whole steps. All times are in seconds."""

    __slots__ = (
        "busy", "durations", "first", "inside", "pause", "paused", "paused_in", "readings", "seconds", "since",
        "spent", "steps", "unpaused", "weights",
    )  # fmt: skip

    def __init__(self, first: int) -> None:
        self.first = first  # The steps that came before.
        self.steps = 0
        self.seconds = 0.0
        self.busy = 0.0  # The time in which the rank did not wait.
        self.durations: list[float] = []  # The time per step in each row.
        self.spent = [0.0] * len(layout.SEGMENTS)  # By the clock, without the waits that it measures.
        self.weights: dict[Spot, float] = {}  # By the samples.
        self.since: dict[Spot, float] = {}  # The samples' times since their segment began, multiplied by their weights.
        self.readings = self.inside = 0  # Readings of NCCL's status, and how many found the GPU inside a collective.
        self.paused = 0  # The steps with a pause.
        self.pause = self.unpaused = 0.0  # Their pauses, and the rest of their time.
        self.paused_in: dict[int, float] = {}  # Their samples' weights, by activity.


class SliceReader:
    def __init__(self, path: str, places: Places) -> None:
        self._path = path
        self._places = places
        self.slices: deque[Slice] = deque(maxlen=MAX_SLICES)
        self.count = 0  # How many slices there have been.
        self.event = 0
        self._header = (0, 0, 0, 0)
        self._status = (0, 0)
        self._last: Row | None = None
        self._samples: deque[Row] = deque()
        self._open: Slice | None = None
        self._own: deque[float] = deque(maxlen=32)
        self._waiting = [0.0] * len(layout.SEGMENTS)  # The share of each segment's latest samples that were waits.

    def read(self, has_gpu: bool) -> None:
        try:
            with open(self._path, "rb", buffering=0) as file:
                data = file.read(layout.TIMING_SIZE)
        except OSError:
            return
        if len(data) < layout.TIMING_SIZE:
            return
        before, self._header = self._header, layout.TIMING_HEADER.unpack_from(data)
        rows, samples = ((before[at], self._header[at]) for at in (layout.ROWS_WRITTEN, layout.SAMPLES_WRITTEN))
        self._samples.extend(_new(data, layout.SAMPLE, layout.SAMPLES_AT, layout.SAMPLE_SLOTS, *samples))
        for row in _new(data, layout.ROW, layout.ROWS_AT, layout.ROW_SLOTS, *rows):
            self._add(row, has_gpu)
        if len(self._samples) > MAX_SAMPLES:
            self._samples = deque(_merged(self._samples))

    def _add(self, row: Row, has_gpu: bool) -> None:
        last, self._last = self._last, row
        ended, steps, event, *spent = row
        samples = []
        while self._samples and self._samples[0][0] <= ended:
            samples.append(self._samples.popleft())
        if event != self.event:
            self.event, self._open = event, None
            self.slices.clear()
        elif last is not None and WARM_UP <= last[1] < steps:
            times = [max(now - then, 0) / 1e9 for now, then in zip(spent, last[3:])]
            self._extend(last[1], steps - last[1], (ended - last[0]) / 1e9, times, samples, has_gpu)

    def _extend(
        self, first: int, steps: int, seconds: float, times: list[float], samples: list[Row], has_gpu: bool
    ) -> None:
        one = self._open = self._open or Slice(first)
        one.steps += steps
        one.seconds += seconds
        one.durations.append(seconds / steps)
        one.spent = [total + time for total, time in zip(one.spent, times)]
        activities: dict[int, float] = {}
        for _, nanoseconds, segment, since, number in samples:
            if (place := self._places.get(number, has_gpu)) is not None:
                spot, weight = (segment, place), nanoseconds / 1e9
                one.weights[spot] = one.weights.get(spot, 0.0) + weight
                one.since[spot] = one.since.get(spot, 0.0) + weight * since / 1e9
                activities[place.activity] = activities.get(place.activity, 0.0) + weight
        # On a GPU, most segments may hold a wait that the clock does not see.
        own = times[layout.LOADING] + activities.get(layout.GC, 0.0) if has_gpu else sum(times)
        self._note_pause(one, steps, seconds, own, activities)
        if one.seconds >= MIN_SECONDS:
            self._close(one)

    def _note_pause(self, one: Slice, steps: int, seconds: float, own: float, activities: dict[int, float]) -> None:
        self._own.append(own / steps)
        pause = min(own - steps * sorted(self._own)[len(self._own) // 4], seconds)
        if pause >= max(MIN_PAUSE, MIN_PAUSE_SHARE * seconds):
            one.paused += steps
            one.pause += pause
            one.unpaused += seconds - pause
            for activity, weight in activities.items():
                one.paused_in[activity] = one.paused_in.get(activity, 0.0) + weight

    def _close(self, one: Slice) -> None:
        sampled, waiting = [0.0] * len(one.spent), [0.0] * len(one.spent)
        for (segment, place), weight in one.weights.items():
            sampled[segment] += weight
            waiting[segment] += weight * (place.activity == layout.CALL)
        self._waiting = [part / whole if whole else old for part, whole, old in zip(waiting, sampled, self._waiting)]
        one.busy = sum(time * (1 - share) for time, share in zip(one.spent, self._waiting))
        before, self._status = self._status, (self._header[layout.READINGS], self._header[layout.IN_COLLECTIVE])
        one.readings, one.inside = self._status[0] - before[0], self._status[1] - before[1]
        self.slices.append(one)
        self.count += 1
        self._open = None


def _merged(samples: Iterable[Row]) -> list[Row]:
    """One sample for each segment and place, which stands for all of them and counts towards the next row."""
    totals: dict[tuple[int, int], tuple[int, int]] = {}
    for _, nanoseconds, segment, since, number in samples:
        weight, weighted = totals.get((segment, number), (0, 0))
        totals[segment, number] = weight + nanoseconds, weighted + nanoseconds * since
    return [
        (0, weight, segment, weighted // max(weight, 1), number)
        for (segment, number), (weight, weighted) in totals.items()
    ]


def _new(data: bytes, entry: Struct, start: int, slots: int, before: int, now: int) -> Iterable[Row]:
    """The entries of a ring buffer since the last read. The oldest few are skipped: they may be changing."""
    return (entry.unpack_from(data, start + n % slots * entry.size) for n in range(max(before, now - slots + 8), now))
