"""What the probe's thread does for the search for stragglers: it picks the event that ends a step, and takes samples.

The clock alone cannot tell work from waiting on a GPU, where a rank waits in `loss.item()` and not in its collectives.
Samples of the main thread's stack can, and they also give the line.
"""

from __future__ import annotations

import gc
import os
import sys
import time
from collections import deque
from functools import partial
from itertools import cycle

from . import layout
from .recorder import Recorder
from .stack_places import Places
from .status import Status
from .step_clock import StepClock
from .transitions import Event

MEAN_GAP = 31_000_000  # Nanoseconds between samples.
_GOLDEN = 0.6180339887498949  # Its multiples vary the gaps evenly, so that samples never fall in step with the job.
_PREFERRED = {"update": 0, "backward": 1, "batch": 2, "": 3}
LEFT_BEHIND = 20  # An event takes over from one that is as good once it has had this many visits, and that one none.


def start_clock(recorder: Recorder) -> None:
    # Without the GIL, another thread's frames cannot be read safely while it runs.
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    if recorder.clock is None and has_gil and os.environ.get(layout.STRAGGLERS_VARIABLE) != "0":
        recorder.clock = StepClock(recorder.stem)


class StepWatch:
    def __init__(self, recorder: Recorder, clock: StepClock, status: Status) -> None:
        self._recorder = recorder
        self._clock = clock
        self._status = status
        self._places = Places(recorder)
        self._collections = _watch_collections()
        self._event: Event | None = None
        self._visits: dict[Event, int] = {}  # The visits when a step was last seen to have ended.
        self._steps = self._rounds = 0

    def watch(self, seconds: float) -> bool:
        """Takes samples for about this long. Returns False at once if the rank has no steps yet."""
        self._rounds += 1
        if self._event is None or self._rounds % 8 == 0 or self._clock.steps < LEFT_BEHIND:
            self._choose_event()
        if self._event is None:
            return False
        if (is_inside := self._status.is_in_collective()) is not None:
            self._clock.words[layout.IN_COLLECTIVE] += is_inside
            self._clock.words[layout.READINGS] += 1
        until = time.monotonic_ns() + int(seconds * 1e9) - MEAN_GAP // 2
        while time.monotonic_ns() < until:
            self._sample()
        return True

    def _choose_event(self) -> None:
        recorder, clock, current = self._recorder, self._clock, self._event
        assert recorder.transitions is not None
        has_stepped, self._steps = clock.steps != self._steps, clock.steps
        if has_stepped and current is not None and current.name == "update":
            self._visits = {}
            return
        with recorder.lock:
            visits = {event: n for event, n in recorder.transitions.main_visits().items() if event.name in _PREFERRED}
            self._visits = visits if has_stepped or not self._visits else self._visits
            if (chosen := _better(current, visits, self._visits)) is not None:
                if current is not None:
                    current.on_visit = None
                self._event, self._visits, chosen.on_visit = chosen, visits, clock.end_step
                clock.event, clock.steps = chosen.number, visits[chosen]

    def _sample(self) -> None:
        clock = self._clock
        count = clock.words[layout.SAMPLES_WRITTEN]
        gap = int(MEAN_GAP * (0.5 + count * _GOLDEN % 1))
        due = time.monotonic_ns() + gap
        time.sleep(gap / 1e9)
        # A collection holds the GIL, so a sample that falls due during one is taken just after it.
        is_collecting = next((has_ended for has_ended, at in tuple(self._collections) if at >= due), False)
        now, segment, since = time.monotonic_ns(), clock.segment, clock.since
        place = self._places.number(segment, is_collecting)
        # A late sample also stands for the time by which it is late.
        weight = MEAN_GAP + now - due
        at = layout.SAMPLES_AT + count % layout.SAMPLE_SLOTS * layout.SAMPLE.size
        layout.SAMPLE.pack_into(clock.memory, at, now, weight, segment, max(now - since, 0), place)
        clock.words[layout.SAMPLES_WRITTEN] = count + 1


def _better(current: Event | None, visits: dict[Event, int], before: dict[Event, int]) -> Event | None:
    """The event that should end a step from now on, unless that is the current one."""
    own = len(_PREFERRED) if current is None else _PREFERRED[current.name]
    found = [event for event, n in visits.items() if n >= (2 if event.name else 4) and _PREFERRED[event.name] < own]
    found = found or [
        event
        for event, n in visits.items()
        if _PREFERRED[event.name] == own and n - before.get(event, 0) >= LEFT_BEHIND
    ]
    best = min((_PREFERRED[event.name] for event in found), default=None)
    # Of a loop's calls, the rarest may be for logging, and the most frequent in an inner loop.
    found = sorted((event for event in found if _PREFERRED[event.name] == best), key=visits.__getitem__)
    return found[len(found) // 2] if found else None


def _watch_collections() -> deque[tuple[bool, int]]:
    """Keeps the times of the latest garbage collections: two entries when one begins, and two when it has ended.

    The callback runs no Python code. Otherwise a signal handler of the job could run inside it, and the collector would
    swallow the handler's exception. `max` merely calls `key` once for each of the callback's two arguments.
    """
    times: deque[tuple[bool, int]] = deque(maxlen=256)
    entries = zip(cycle((False, False, True, True)), iter(time.monotonic_ns, -1))
    gc.callbacks.append(partial(max, key=partial(next, map(bool, map(times.append, entries)))))
    return times
