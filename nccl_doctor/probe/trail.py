"""Counts the turns that a rank takes from one stop to the next: a call, a batch, a backward pass and so on.

The ring forgets a call after 2,048 more. A program has few distinct turns, so the first time that a rank went a new way
stays on record for as long as it runs.
"""

from __future__ import annotations

from collections.abc import Hashable

from . import layout
from .journal import Journal
from .ring import Ring


class Stop:
    __slots__ = ("number", "onward", "visits")

    def __init__(self, number: int) -> None:
        self.number = number
        self.visits = 0
        self.onward: dict[Stop, int] = {}  # The number of the turn to each stop that has followed this one.


class Trail:
    """Used under the recorder's lock."""

    def __init__(self, journal: Journal, ring: Ring) -> None:
        self._journal = journal
        self._ring = ring
        self._counts: list[int] = []
        self._stops: dict[Hashable, Stop] = {}
        self._nowhere = self._last = Stop(0)

    def visit(self, what: Hashable, path: int, steps: int, signature: int = 0, thread: int = 0) -> None:
        """`what` is a milestone's name or, with a `signature`, what a call has in common with others of its kind."""
        if len(self._counts) == layout.TRAIL_SLOTS:
            return
        stop = self._stops.get((what, path))
        if stop is None:
            stop = self._stops[what, path] = Stop(len(self._stops) + 1)
            self._journal.write("stop", name="" if signature else what, signature=signature, path=path)
        source = self._nowhere if thread else self._last  # A side thread's calls are counted, in no order.
        turn = source.onward.get(stop)
        if turn is None:
            turn = self._add(source, stop, steps)
        self._counts[turn] = count = self._counts[turn] + 1
        layout.FIELD.pack_into(self._ring.memory, layout.TRAIL_AT + turn * layout.FIELD.size, count)
        stop.visits += 1
        if not thread:
            self._last = stop

    def _add(self, source: Stop, stop: Stop, steps: int) -> int:
        usual = max(source.onward, key=lambda other: self._counts[source.onward[other]], default=self._nowhere)
        row = [source.number, stop.number, self._ring.calls, steps, usual.number, usual.visits]
        self._journal.write("turn", row=row, visits=source.visits)
        source.onward[stop] = turn = len(self._counts)
        self._counts.append(0)
        return turn
