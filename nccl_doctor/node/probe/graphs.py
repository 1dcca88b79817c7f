"""Records calls in CUDA graphs. A captured call does not run when it is made, so it is recorded at each replay."""

from __future__ import annotations

import sys
import weakref
from time import monotonic_ns
from typing import Any, NamedTuple

from . import layout
from .layout import ASKED, BATCH, ENDED_AT, RETURNED, STATE, STREAM, WAIT, WAITED_AT
from .recorder import CallType, Recorder
from .ring import Record


class Captured(NamedTuple):
    call_type: CallType
    numel: int
    in_batch: int
    """The call's position in its batch, from 1; 0 if it is not in a batch."""


_calls: weakref.WeakKeyDictionary[Any, list[Captured]] = weakref.WeakKeyDictionary()
_capturing: weakref.WeakSet[Any] = weakref.WeakSet()


def begin_capture(recorder: Recorder, graph: Any, _: Any) -> None:
    _calls[graph] = []
    _capturing.add(graph)


def end_capture(recorder: Recorder, graph: Any, _: Any) -> None:
    _capturing.discard(graph)


def capture(recorder: Recorder, calls: list[Captured]) -> None:
    """Adds calls to the graph that is being captured.

    Autograd's thread adds to a capture that another thread began, so the thread does not identify the graph. If several
    captures are in progress, the calls go unrecorded.
    """
    if len(_capturing) == 1:
        _calls[next(iter(_capturing))] += calls
    else:
        recorder.note_gap(layout.GRAPHS)


def hand_over(recorder: Recorder, graph: Any, _: Any) -> None:
    """The job has taken the raw graph handle, with which it can launch the graph without the probe seeing it."""
    if _calls.get(graph):
        recorder.note_gap(layout.GRAPHS)


def replay(recorder: Recorder, graph: Any, _: Any) -> None:
    """Records the graph's calls. This runs after the launch, so it does not delay the GPU.

    The calls may be on parallel branches of the graph, so all of them are treated as waited for only at its end.
    """
    calls = _calls.get(graph)
    ring, streams, thread = recorder.ring, recorder.streams, recorder.threads.own
    if not calls or ring is None or streams is None:
        return
    if streams.is_capturing():
        return capture(recorder, calls)
    with recorder.lock:
        first = recorder.begin(Record(), calls[0].call_type, calls[0].numel, thread, sys._getframe(1))
        path, stream, now = first.fields[layout.PATH], streams.current(None), monotonic_ns()
        end = ring.calls + len(calls)
        launched = []
        for place, (call_type, numel, in_batch) in enumerate(calls):
            record = Record() if place else first
            if place:
                ring.add(record, call_type.channel, call_type.signature, numel, path, thread.id, recorder.steps)
            fields = record.fields
            fields[STREAM], fields[WAITED_AT], fields[ENDED_AT] = stream, end, now
            fields[STATE], fields[WAIT] = RETURNED, ASKED
            if in_batch:
                fields[BATCH] = ring.calls + 1 - in_batch
            launched.append(fields)
        streams.await_calls(launched, stream)
