"""Ties each Work to the calls it stands for, and records batches and waits."""

from __future__ import annotations

from typing import Any

from . import layout
from . import recorder as probe
from .calls import P2pRecord, name_sender
from .guard import safely, wrap
from .ring import Record

METHODS = (
    "allreduce", "allreduce_coalesced", "broadcast", "reduce", "gather", "scatter", "barrier",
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
        thread = recorder.thread
        thread.latest = None
        work = original(*args, **kwargs)
        if thread.latest is not None and thread.batch is None:
            safely(_tie, recorder, work, [thread.latest])
        return work

    return method


def _tie(recorder: probe.Recorder, work: Any, records: list[Record]) -> None:
    if work is None:  # NCCL ran it on the current stream, which is a wait in itself.
        recorder.set_wait(records, layout.ASKED)
    else:
        recorder.works[work] = records
        recorder.set_wait(records, layout.NOT_WAITED)


def _start_batch(original: Any) -> Any:
    def start(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if probe.active is not None:
            probe.active.thread.batch = []
        return result

    return start


def _end_batch(original: Any) -> Any:
    def end(*args: Any, **kwargs: Any) -> Any:
        recorder = probe.active
        if recorder is None or recorder.thread.batch is None:
            return original(*args, **kwargs)
        records, recorder.thread.batch = recorder.thread.batch, None
        try:
            work = original(*args, **kwargs)
        except BaseException as error:
            safely(_failed, recorder, records, error)
            raise
        safely(_launched, recorder, args, records, work)
        return work

    return end


def _launched(recorder: probe.Recorder, args: tuple[Any, ...], records: list[Record], work: Any) -> None:
    def ticket() -> int:
        pg, device = args
        backend = recorder.groups[pg.group_name][device.type]
        return int(backend.ticket(pg._get_backend(device), isinstance(records[0], P2pRecord)))

    number = safely(ticket) or 0
    for record in records:
        record.ticket = number
        recorder.settle(record, layout.RETURNED)
    _tie(recorder, work, records)


def _records(work: Any) -> tuple[probe.Recorder, list[Record]] | None:
    recorder = probe.active
    records = None if recorder is None else recorder.works.get(work)
    return (recorder, records) if recorder is not None and records else None


def _wait(original: Any) -> Any:
    def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        tied = safely(_records, work)
        if tied is None:
            return original(work, *args, **kwargs)
        recorder, records = tied
        safely(recorder.set_wait, records, layout.BLOCKED)
        try:
            result = original(work, *args, **kwargs)
        except BaseException as error:
            safely(_failed, recorder, records, error)
            raise
        safely(_waited, recorder, records, work)
        return result

    return wait


def _waited(recorder: probe.Recorder, records: list[Record], work: Any) -> None:
    for record in records:
        if isinstance(record, P2pRecord) and record.any_source is not None:
            safely(name_sender, recorder, record, work)
        record.wait = layout.ASKED
        recorder.settle(record, layout.RETURNED)


def _failed(recorder: probe.Recorder, records: list[Record], error: BaseException) -> None:
    for record in records:
        record.wait = layout.NOT_WAITED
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
    tied = _records(work)
    if tied is not None and tied[1][0].wait == layout.NOT_WAITED:
        tied[0].set_wait(tied[1], wait)
