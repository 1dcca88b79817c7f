"""Counts how often each event in a rank's program follows each other event.

An *event* is a call, a batch, a backward pass or the like, at one place in the source. A *transition* is a pair of
consecutive events. The stored files call them "stop" and "turn".

The ring buffer forgets a call after 2,048 more. But a program has few distinct transitions, so they can all be kept. If
a rank skips a call in step 5, the new transition that this creates is still on record in step 50,000.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

from . import layout
from .journal import Journal
from .ring import Ring


class Event:
    __slots__ = ("incoming", "name", "number", "on_visit", "outgoing")

    def __init__(self, number: int, name: str = "") -> None:
        self.number = number
        self.name = name  # Empty for a call.
        self.on_visit: Callable[[], None] | None = None  # Called when the main thread gets here.
        self.incoming: list[int] = []  # The numbers of the transitions that lead to this event.
        self.outgoing: dict[Event, int] = {}  # The number of the transition to each event that has followed this one.


class Transitions:
    """Use this class under the recorder's lock."""

    def __init__(self, journal: Journal, ring: Ring) -> None:
        self._journal = journal
        self._ring = ring
        self._counts = ring.words[layout.TRANSITIONS_AT // layout.FIELD.size :]
        self._size = 0
        self._events: dict[Hashable, Event] = {}
        self._no_event = self._last = Event(0)

    def event(self, what: Hashable, path: int, signature: int = 0) -> Event | None:
        """Finds or creates an event. Returns None if there is no room for more.

        `what` is a name such as "backward" or, for a call with a `signature`, its `CallType.kind`.
        """
        event = self._events.get((what, path))
        if event is None and self._size < layout.TRANSITION_SLOTS:
            name = "" if signature else str(what)
            self._journal.write("stop", name=name, signature=signature, path=path)
            event = self._events[what, path] = Event(len(self._events) + 1, name)
        return event

    def visit(self, event: Event, steps: int, thread: int) -> None:
        if thread:  # A background thread's calls are counted, but their order is not recorded.
            source = self._no_event
        else:
            source, self._last = self._last, event
            if event.on_visit is not None:
                event.on_visit()
        transition = source.outgoing.get(event)
        if transition is None:
            self._add(source, event, steps)
        else:
            self._counts[transition] += 1

    def main_visits(self) -> dict[Event, int]:
        """How often the main thread has got to each event."""
        aside = {event: self._counts[transition] for event, transition in self._no_event.outgoing.items()}
        return {event: self._visits(event) - aside.get(event, 0) for event in self._events.values()}

    def _add(self, source: Event, event: Event, steps: int) -> None:
        if self._size == layout.TRANSITION_SLOTS:
            return
        usual = max(source.outgoing, key=lambda other: self._counts[source.outgoing[other]], default=self._no_event)
        row = [source.number, event.number, self._ring.calls, steps, usual.number, self._visits(usual)]
        self._journal.write("turn", row=row, visits=self._visits(source))
        source.outgoing[event] = self._size
        event.incoming.append(self._size)
        self._counts[self._size] = 1
        self._size += 1

    def _visits(self, event: Event) -> int:
        return sum(self._counts[transition] for transition in event.incoming)
