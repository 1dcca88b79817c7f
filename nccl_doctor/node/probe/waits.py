"""Links each torch `Work` object to the calls that it stands for, and records batches and waits."""

from __future__ import annotations

from time import monotonic_ns
from typing import Any
from weakref import ref

from . import groups, layout
from . import recorder as probe
from .calls import P2pRecord, name_sender
from .guard import safely, step_aside, wrap
from .layout import ASKED, BLOCKED, ENDED_AT, NOT_WAITED, RETURNED, STATE, STREAM, WAIT
from .ring import Record

METHODS = (
    "allreduce", "allreduce_coalesced", "broadcast", "reduce", "scatter", "barrier", "monitored_barrier",
    "gather", "gather_single", "gather_into_tensor",
    "allgather", "_allgather_base", "allgather_coalesced", "allgather_into_tensor_coalesced",
    "all_gather_single", "all_gather_single_coalesced",
    "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced",
    "reduce_scatter_single", "reduce_scatter_single_coalesced",
    "alltoall", "alltoall_base", "all_to_all_single", "send", "recv", "recv_anysource",
)  # fmt: skip


def install(dist: Any) -> None:
    for name in METHODS:
        wrap(dist.ProcessGroup, name, _method)
    wrap(dist.ProcessGroup, "_start_coalescing", _start_batch)
    wrap(dist.ProcessGroup, "_end_coalescing", _end_batch)
    wrap(dist.Work, "wait", _wait)
    wrap(dist.Work, "is_completed", _is_completed)
    wrap(dist.Work, "get_future", _get_future)


def _method(original: Any) -> Any:
    def method(*args: Any, **kwargs: Any) -> Any:
        recorder = probe.active
        if recorder is None:
            return original(*args, **kwargs)
        thread = recorder.threads.own
        thread.method, thread.latest = args, None
        try:
            work = original(*args, **kwargs)
        except BaseException as error:
            step_aside(error)
            raise
        finally:
            thread.method = None
        record = thread.latest
        if record is not None:
            try:
                tie(recorder, work, [record], record.fields[STREAM])
            except BaseException as error:
                recorder.absorb(error)
        return work

    return method


def tie(recorder: probe.Recorder, work: Any, records: list[Record], stream: int = 0) -> None:
    if work is None:  # NCCL ran the call on the current stream, which is the same as waiting for it.
        recorder.set_wait(records, ASKED, stream)
    else:
        recorder.works[ref(work, recorder.works.pop)] = records
        for record in records:
            record.fields[WAIT] = NOT_WAITED


def _start_batch(original: Any) -> Any:
    def start(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if probe.active is not None:
            probe.active.threads.own.batch = []
        return result

    return start


def _end_batch(original: Any) -> Any:
    def end(*args: Any, **kwargs: Any) -> Any:
        recorder = probe.active
        if recorder is None or recorder.threads.own.batch is None:
            return original(*args, **kwargs)
        records = take_batch(recorder)
        try:
            work = original(*args, **kwargs)
        except BaseException as error:
            recorder.guarded(failed, recorder, records, error)
            step_aside(error)
            raise
        recorder.guarded(launched, recorder, records, args)
        recorder.guarded(tie, recorder, work, records)
        return work

    return end


def take_batch(recorder: probe.Recorder) -> list[Record]:
    thread = recorder.threads.own
    records, thread.batch, thread.captured = thread.batch or [], None, 0
    return records


def launched(recorder: probe.Recorder, records: list[Record], group_and_device: tuple[Any, ...] = ()) -> None:
    """Records that a batch has been launched, and gives its calls their ticket.

    A backend's own status has one number for the whole batch. If the hook is in use, each call already has its own.
    """

    def ticket() -> int:
        first = records[0]
        if isinstance(first, P2pRecord):
            return 0 if first.backend.is_hooked else first.backend.ticket(None, True)
        pg, device = group_and_device
        backend = recorder.groups[groups.key(pg)][device.type]
        number = int(backend.ticket(pg._get_backend(device), False))
        return 0 if backend.is_hooked else number

    number = safely(ticket)
    for record in records:
        record.fields[layout.TICKET] = number or record.fields[layout.TICKET]
        recorder.settle(record, RETURNED)


def _wait(original: Any) -> Any:  # noqa: C901 (on every call's path, where a helper would add a Python call)
    def wait(work: Any, *args: Any, **kwargs: Any) -> Any:  # noqa: C901
        recorder = probe.active
        if recorder is None:
            return original(work, *args, **kwargs)
        if (args or kwargs) and any((*args, *kwargs.values())):  # A timeout of zero stands for the group's own.
            return _wait_with_limit(recorder, original, work, args, kwargs)
        records = None
        try:
            records = recorder.works.get(ref(work))
            if records:
                thread, began = recorder.set_wait(records, BLOCKED), monotonic_ns()
        except BaseException as error:
            records = None
            recorder.absorb(error)
        try:
            result = original(work, *args, **kwargs)
        except BaseException as error:
            recorder.guarded(failed, recorder, records or [], error)
            step_aside(error)
            raise
        if records:
            try:
                now, clock = monotonic_ns(), recorder.clock
                if clock is not None and not thread:
                    clock.waited += now - began
                    clock.wait_ended = now
                for record in records:
                    if type(record) is P2pRecord and record.any_source is not None:
                        name_sender(recorder, record, work)
                    fields = record.fields
                    fields[ENDED_AT], fields[STATE], fields[WAIT] = now, RETURNED, ASKED
                recorder.ring.mark(thread)  # type: ignore[union-attr]
            except BaseException as error:
                recorder.absorb(error)
        return result

    return wait


def _wait_with_limit(recorder: probe.Recorder, original: Any, work: Any, args: Any, kwargs: Any) -> Any:
    """The program can go on when the time is up, so this is recorded like a poll, and its expiry is no failure."""
    safely(_note, work, layout.POLLED)
    try:
        result = original(work, *args, **kwargs)
    except BaseException as error:
        if not safely(_has_expired, error):
            recorder.guarded(lambda raised: failed(recorder, recorder.works.get(ref(work), []), raised), error)
        step_aside(error)
        raise
    recorder.guarded(_finish_wait, recorder, work)
    return result


def _has_expired(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "Operation timed out" in str(error)


def _finish_wait(recorder: probe.Recorder, work: Any) -> None:
    records = recorder.works.get(ref(work), [])
    recorder.set_wait(records, ASKED)
    for record in records:
        if type(record) is P2pRecord and record.any_source is not None:
            name_sender(recorder, record, work)
        recorder.settle(record, RETURNED)


def failed(recorder: probe.Recorder, records: list[Record], error: BaseException) -> None:
    for record in records:
        record.fields[WAIT] = NOT_WAITED
        recorder.settle(record, layout.FAILED, error)


def _is_completed(original: Any) -> Any:
    def is_completed(work: Any) -> Any:
        done = original(work)
        if not done:
            safely(_note, work, layout.POLLED)
        return done

    return is_completed


def _get_future(original: Any) -> Any:
    def get_future(work: Any) -> Any:
        safely(_note, work, layout.UNSEEN)
        return original(work)

    return get_future


def _note(work: Any, wait: int) -> None:
    recorder = probe.active
    records = None if recorder is None else recorder.works.get(ref(work))
    if recorder is not None and records and records[0].fields[WAIT] == NOT_WAITED:
        recorder.set_wait(records, wait)
