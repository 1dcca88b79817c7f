"""Sums up a rank's latest slices as a `rundir.timing.Window`."""

from __future__ import annotations

import math
from collections.abc import Reversible, Sequence
from typing import Any, NamedTuple

from ...probe import layout
from .idle_gpu import Line
from .places import Place, Places
from .slices import Slice, Spot

MIN_SHARE = 0.025  # A line with less of the time is left out.
MAX_SPOTS = 6
BLOCKS = 9


class Span(NamedTuple):
    """The least that a window holds."""

    seconds: float
    steps: int
    slices: int = BLOCKS


class Fields(NamedTuple):
    """Those of a `rundir.timing.Window`, in its order. A spot has its line itself, and not yet an index."""

    first: int
    last: int
    step: float
    median_step: float
    steps: list[float]
    busy: list[float]
    error: float
    synced: float
    activities: dict[str, float]
    spots: list[list[Any]]
    pauses: list[Any] | None
    status: tuple[int, int]


def latest(slices: Reversible[Slice], span: Span) -> list[Slice]:
    """The fewest of the latest slices that fill the span, oldest first. Empty if there are too few."""
    found: list[Slice] = []
    seconds = steps = 0.0
    for one in reversed(slices):
        found.append(one)
        seconds, steps = seconds + one.seconds, steps + one.steps
        if seconds >= span.seconds and steps >= span.steps and len(found) >= span.slices:
            return found[::-1]
    return []


class Window:
    def __init__(self, slices: Sequence[Slice], places: Places) -> None:
        self._slices = slices
        self._places = places
        self._seconds = sum(one.seconds for one in slices)
        self._steps = sum(one.steps for one in slices)
        self.step = self._seconds / self._steps
        self.busy = sum(one.busy for one in slices) / self._steps  # In seconds per step.
        self._weights: dict[Spot, float] = {}
        self._since: dict[Spot, float] = {}
        for one in slices:
            for spot, weight in one.weights.items():
                self._weights[spot] = self._weights.get(spot, 0.0) + weight
                self._since[spot] = self._since.get(spot, 0.0) + one.since[spot]
        self._spent = [sum(times) for times in zip(*(one.spent for one in slices))]
        self._shares = self._share_out()
        self.synced = sum(share for (_, place), share in self._shares.items() if place.is_sync)

    def _share_out(self) -> dict[Spot, float]:
        """The clock gives each segment's share of the time. The samples only divide that among the segment's places."""
        shares = {}
        for segment, spent in enumerate(self._spent):
            own = {spot: weight for spot, weight in self._weights.items() if spot[0] == segment}
            own = own or {(segment, Place(layout.SEGMENT_ACTIVITIES.get(segment, layout.CODE))): 1.0}
            scale = spent / self._seconds / sum(own.values())
            shares.update({spot: weight * scale for spot, weight in own.items()})
        return shares

    def fields(self, in_workers: Line | None) -> Fields:
        """`in_workers` is the line at which the DataLoader's workers have been seen."""
        thirds = _split(self._slices, 3)
        durations = sorted(duration for one in self._slices for duration in one.durations)
        activities = [0.0] * len(layout.ACTIVITIES)
        for (_, place), share in self._shares.items():
            activities[place.activity] += share
        readings = sum(one.readings for one in self._slices)
        return Fields(
            first=self._slices[0].first,
            last=self._slices[-1].first + self._slices[-1].steps,
            step=round(self.step, 6),
            median_step=round(durations[len(durations) // 2], 6),
            steps=[round(seconds / steps, 6) for seconds, steps, _ in thirds],
            busy=[round(busy / seconds, 3) for seconds, _, busy in thirds],
            error=round(self._error(), 3),
            synced=round(self.synced, 3),
            activities={
                name: round(share, 3)
                for name, share in zip(layout.ACTIVITIES, activities)
                if name != "call" and share > 0.004
            },
            spots=self._spots(in_workers),
            pauses=self._pauses(),
            status=(readings, sum(one.inside for one in self._slices)),
        )

    def _error(self) -> float:
        """The standard error of the share in which the rank is busy, from how much that varies within the window."""
        times = [busy / steps for _, steps, busy in _split(self._slices, BLOCKS)]
        mean = sum(times) / len(times)
        return math.sqrt(sum((time - mean) ** 2 for time in times) / (len(times) - 1) / len(times)) / self.step

    def _spots(self, in_workers: Line | None) -> list[list[Any]]:
        syncs = [spot for spot, share in self._shares.items() if spot[1].is_sync and share >= MIN_SHARE]
        merged: dict[tuple[int, Line | None, bool], float] = {}
        for spot, share in self._shares.items():
            place = spot[1]
            if place.activity != layout.CALL:
                line = in_workers or place.line if place.is_for_workers else place.line
                key = place.activity, line, share >= MIN_SHARE / 4 and any(self._follows(spot, sync) for sync in syncs)
                merged[key] = merged.get(key, 0.0) + share
        largest = sorted(merged.items(), key=lambda item: -item[1])[:MAX_SPOTS]
        return [
            [layout.ACTIVITIES[activity], line, round(share, 3), follows]
            for (activity, line, follows), share in largest
            if share >= MIN_SHARE
        ]

    def _follows(self, spot: Spot, sync: Spot) -> bool:
        """Whether the spot comes after this wait for the GPU, and before the next step's first kernels."""
        (segment, place), (synced_in, synced_at) = spot, sync
        # A DataLoader marks where the next step begins. Otherwise only the source can say.
        if self._spent[layout.LOADING] and synced_in >= layout.AFTER_BACKWARD:
            is_later = segment > synced_in or (segment == synced_in and self._offset(spot) > self._offset(sync))
            if is_later or segment == layout.LOADING:
                return True
        return self._places.finds_gpu_idle(place, synced_at)

    def _offset(self, spot: Spot) -> float:
        return self._since[spot] / self._weights[spot] if spot in self._weights else 0.0

    def _pauses(self) -> list[Any] | None:
        """The fields of a `rundir.timing.Pauses`, or None if the rank has had fewer than two, or little else."""
        paused = sum(one.paused for one in self._slices)
        if sum(bool(one.paused) for one in self._slices) < 2 or paused == self._steps:
            return None
        pause = sum(one.pause for one in self._slices)
        unpaused = sum(one.unpaused for one in self._slices) / paused
        shortest = min(duration for one in self._slices for duration in one.durations)
        excess = [0.0] * len(layout.ACTIVITIES)
        for (_, place), weight in self._weights.items():
            excess[place.activity] -= weight * paused / self._steps
        for one in self._slices:
            for activity, weight in one.paused_in.items():
                excess[activity] += weight
        excess[layout.CALL] = -math.inf
        waited = 1 - unpaused / self.step - pause / self._seconds
        if self.synced:  # A pause may hide behind the GPU's work, so only steps that were shorter show its cost.
            waited = min(waited, 1 - shortest / self.step)
        return [layout.ACTIVITIES[excess.index(max(excess))], round(pause / paused, 4), round(waited, 3)]


def _split(slices: Sequence[Slice], parts: int) -> list[tuple[float, int, float]]:
    """The seconds, steps and busy seconds in each of several runs of slices.

    A long pause makes only one slice, so it falls into one part however long it is.
    """
    parts = min(parts, len(slices))
    runs = (slices[len(slices) * n // parts : len(slices) * (n + 1) // parts] for n in range(parts))
    return [(sum(s.seconds for s in run), sum(s.steps for s in run), sum(s.busy for s in run)) for run in runs]
