"""Measures how long the main thread's steps take, and how much of that it waits for calls.

A *step* lasts from one visit of an event to the next: an optimizer's update if the program has one, and otherwise a
backward pass, a batch or a call. A *segment* is the part of a step between two such milestones. Only the main thread
changes the totals, which it copies to the `.timing` file at the end of a step.
"""

from __future__ import annotations

from time import monotonic_ns

from . import layout, local_dir

MIN_ROW = 25_000_000  # Steps of fewer nanoseconds share a row, so that the file holds several seconds of them.
_ROWS = layout.ROWS_WRITTEN


class StepClock:
    __slots__ = (
        "_due", "_spent", "event", "memory", "segment", "since", "steps", "wait_ended", "waited",
        "words",
    )  # fmt: skip

    def __init__(self, stem: str) -> None:
        self.memory = local_dir.map_file(stem + layout.TIMING, layout.TIMING_SIZE)
        self.words = self.memory.cast("Q")
        self.event = 0  # The number of the event that ends a step.
        self.steps = 0
        self.segment = layout.AFTER_UPDATE
        self.since = monotonic_ns()  # When this segment began.
        self.waited = 0  # The nanoseconds of waiting that no row has yet, and that are still in this segment's time.
        self.wait_ended = 0
        self._due = 0
        # The time in each segment, without waits. The current segment's total lacks the present time.
        self._spent = [0] * len(layout.SEGMENTS)
        self._spent[self.segment] = -self.since

    def enter(self, segment: int) -> None:
        now = monotonic_ns()
        self._settle(now)
        self._spent[segment] -= now
        self.segment, self.since = segment, now

    def end_step(self) -> None:
        self.steps += 1
        now = monotonic_ns()
        if now >= self._due:
            self._due = now + MIN_ROW
            self._write_row(now)

    def _settle(self, now: int) -> None:
        waited, self.waited = self.waited, 0
        self._spent[self.segment] += now - waited

    def _write_row(self, now: int) -> None:
        self._settle(now)
        spent = [max(total, 0) for total in self._spent]
        self._spent[self.segment] -= now
        rows = self.words[_ROWS]
        at = layout.ROWS_AT + rows % layout.ROW_SLOTS * layout.ROW.size
        layout.ROW.pack_into(self.memory, at, now, self.steps, self.event, *spent)
        self.words[_ROWS] = rows + 1
