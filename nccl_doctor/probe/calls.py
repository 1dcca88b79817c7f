"""Records every collective and p2p call, from a kernel on torch's `c10d::*` operators.

At the BackendSelect key the kernel sees direct calls, DDP's reducer, functional collectives and compiled
code alike, on any device. It reads shapes and types, never values.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from . import layout
from . import recorder as probe
from .groups import Backend
from .guard import safely
from .ring import Record

# Each operator's name, and the argument whose size all members must agree on.
OPERATORS = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "broadcast_": ("broadcast", 0),
    "reduce_": ("reduce", 0),
    "allgather_": ("all_gather", 0),
    "_allgather_base_": ("all_gather", 0),
    "allgather_coalesced_": ("all_gather", 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 0),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "gather_": ("gather", 1),
    "scatter_": ("scatter", 0),
    "alltoall_": ("all_to_all", 1),
    "alltoall_base_": ("all_to_all", 1),
    "barrier": ("barrier", 0),
    "monitored_barrier_": ("monitored_barrier", 0),
    "send": ("send", 0),
    "recv_": ("recv", 0),
    "recv_any_source_": ("recv", 0),
}
REDUCE_OPS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")

_libraries: list[Any] = []  # A kernel lasts only as long as its library.


class Operator(NamedTuple):
    """Where an operator has each argument; None where it has not."""

    name: str
    p2p: bool
    tensors: int
    group: int
    peer: int | None
    tag: int | None
    reduce_op: int | None
    async_op: int | None


class P2pRecord(Record):
    backend: Backend
    any_source: tuple[Any, ...] | None = None  # Its signature's key, for when the sender becomes known.


def install(torch: Any, adopt: Callable[[probe.Recorder, Any], None]) -> None:
    library = torch.library.Library("c10d", "IMPL")
    _libraries.append(library)
    for name in OPERATORS:
        safely(_install_kernel, torch, library, name, adopt)


def _install_kernel(torch: Any, library: Any, schema_name: str, adopt: Any) -> None:
    overload = getattr(torch.ops.c10d, schema_name).default
    names = [argument.name for argument in overload._schema.arguments]

    def position(*wanted: str) -> int | None:
        return next((names.index(name) for name in wanted if name in names), None)

    name, tensors = OPERATORS[schema_name]
    operator = Operator(
        name,
        name in ("send", "recv"),
        tensors,
        names.index("process_group"),
        position("root_rank", "dst", "src"),
        position("tag"),
        position("reduce_op"),
        position("async_op"),
    )
    redispatch = overload.redispatch
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    unbox = torch.distributed.ProcessGroup.unbox

    def begin(recorder: probe.Recorder, args: tuple[Any, ...]) -> tuple[Record, Backend, Any] | None:
        pg = unbox(args[operator.group])
        if pg.group_name not in recorder.groups:
            adopt(recorder, pg)
        return _begin(recorder, operator, pg, args)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = probe.active
        begun = None if recorder is None else safely(begin, recorder, args)
        if begun is None:
            return redispatch(keys & below, *args, **kwargs)
        try:
            result = redispatch(keys & below, *args, **kwargs)
        except BaseException as error:
            safely(_raised, recorder, operator, *begun, error)
            raise
        safely(_returned, recorder, operator, *begun)
        return result

    library.impl(schema_name, kernel, "BackendSelect", with_keyset=True)


def _begin(
    recorder: probe.Recorder, operator: Operator, pg: Any, args: tuple[Any, ...]
) -> tuple[Record, Backend, Any] | None:
    tensors = _flatten(args[operator.tensors])
    first = tensors[0]
    device = first.device
    backend = recorder.groups[pg.group_name].get(device.type)
    if backend is None or type(first).__name__ == "FakeTensor":
        return None
    batch = recorder.thread.batch
    peer = None if operator.peer is None else backend.ranks[args[operator.peer]]
    lane = "" if operator.tag is None else backend.lane(args[operator.tag], batch is not None)
    reduce_op = None if operator.reduce_op is None else args[operator.reduce_op].op()
    # Trailing arguments that have their default are left out, and async_op's is True.
    sync = operator.async_op is not None and operator.async_op < len(args) and not args[operator.async_op]
    shape = (len(tensors), *first.shape) if len(tensors) > 1 else tuple(first.shape)
    key = (operator.name, backend.group, backend.name, lane, peer, reduce_op, sync, first.dtype, shape)

    record: Record
    with recorder.lock:
        if operator.p2p:
            record = p2p = P2pRecord()
            p2p.backend = backend
            if peer is None:
                p2p.any_source = key
            else:
                record.channel = backend.channel((operator.name, peer, lane))
        else:
            record = Record()
            record.channel = backend.channel(None)
        record.signature = recorder.journal.known("signature").get(key) or _signature(recorder, key)
    record.kind = (operator.name, backend, peer, reduce_op, key[7])
    record.numel = first.numel() if len(tensors) == 1 else sum(tensor.numel() for tensor in tensors)
    if batch:
        record.batch = batch[0].index
    recorder.begin(record)
    if batch is not None:
        record.batch = record.batch or record.index
        batch.append(record)
        recorder.set_wait([record], layout.UNSEEN)
    return record, backend, pg._get_backend(device)


def _flatten(value: Any) -> list[Any]:
    if not isinstance(value, list):
        return [value]
    return [tensor for inner in value for tensor in inner] if isinstance(value[0], list) else value


def _signature(recorder: probe.Recorder, key: tuple[Any, ...]) -> int:
    name, group, backend, lane, peer, reduce_op, sync, dtype, shape = key
    value = {
        "name": name,
        "group": group,
        "backend": backend,
        "lane": lane,
        "peer": peer,
        "reduce_op": None if reduce_op is None else REDUCE_OPS[min(reduce_op, len(REDUCE_OPS) - 1)],
        "sync": sync,
        "dtype": str(dtype).rpartition(".")[2],
    }
    # Shapes that vary without end would fill the table. The record still has the number of elements.
    number = recorder.journal.number("signature", key, {**value, "shape": shape})
    return number or recorder.journal.number("signature", key[:-1], value, sys.maxsize if not lane else 40_000)


def _returned(recorder: probe.Recorder, operator: Operator, record: Record, backend: Backend, native: Any) -> None:
    thread = recorder.thread
    thread.latest = record
    if thread.batch is not None:
        return  # Nothing is launched until the batch ends.
    record.ticket = safely(backend.ticket, native, operator.p2p) or 0
    if recorder.backward is not None and operator.name == "all_reduce" and not record.thread:
        recorder.backward.append(record)
    recorder.settle(record, layout.COMPLETED if operator.name == "monitored_barrier" else layout.RETURNED)


def _raised(
    recorder: probe.Recorder,
    operator: Operator,
    record: Record,
    backend: Backend,
    native: Any,
    error: BaseException,
) -> None:
    recorder.settle(record, layout.FAILED, error)
    refused = native._get_sequence_number_for_group() == backend.last_ticket
    if refused and record.channel is not None and operator.name != "monitored_barrier":
        record.channel.count -= 1  # Peers never saw it, so the next call takes its number.


def name_sender(recorder: probe.Recorder, record: P2pRecord, work: Any) -> None:
    """A receive from any source has ended: count it on the channel of the rank that sent."""
    assert record.any_source is not None
    sender = record.backend.ranks[work._source_rank()]
    name, group, backend, lane, _, *rest = record.any_source
    with recorder.lock:
        record.any_source = None
        record.signature = _signature(recorder, (name, group, backend, lane, sender, *rest))
        record.channel = record.backend.channel((name, sender, lane))
        if record.channel is not None:
            record.channel.count = record.seq = record.channel.count + 1
            record.channel.latest = record.index
