"""Records a collective or p2p call from its operator's arguments. It reads shapes and dtypes, never values."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from time import monotonic_ns
from types import FrameType
from typing import Any

from . import graphs, layout, splits
from .groups import Backend
from .guard import safely
from .layout import BATCH, ENDED_AT, RETURNED, STATE, STREAM, TICKET
from .recorder import CallType, Recorder, ThreadState
from .ring import Record

REDUCE_OPS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")
MAX_CALL_TYPES = 8192  # Limits the cache of call types, since a job's tensor shapes may vary without end.
_ENGINE = "_engine_run_backward"


class Operator:
    """A c10d operator, with the position of each argument that the probe reads, or None if it has no such argument."""

    def __init__(self, name: str, tensors: int, schema: Any) -> None:
        names = [argument.name for argument in schema.arguments]

        def position(*wanted: str) -> int | None:
            return next((names.index(name) for name in wanted if name in names), None)

        self.name = name
        self.p2p = name in ("send", "recv")
        self.tensors = tensors
        self.group = names.index("process_group")
        self.peer = position("root_rank", "dst", "src")
        self.tag = position("tag")
        self.reduce_op = position("reduce_op")
        self.async_op = position("async_op")
        self.splits = position("output_split_sizes")
        # The peer, the tag and async_op stand together, with only plain numbers between them.
        used = [at for at in (self.peer, self.tag, self.async_op) if at is not None]
        self.scalars = slice(min(used, default=0), max(used, default=-1) + 1)


class OperatorCallType(CallType):
    __slots__ = ("backend", "is_plain", "key", "numel", "operator")

    backend: Backend
    operator: Operator
    key: tuple[Any, ...]  # The key of its signature in the journal.
    numel: int  # The number of elements in its first tensor.
    # It has one tensor, and is not a barrier, an all_to_all, a p2p op or part of a batch. It takes the fastest path.
    is_plain: bool


class P2pRecord(Record):
    __slots__ = ("any_source", "backend")

    backend: Backend
    # For a recv from any source: its signature's key, to be completed once the sender is known.
    any_source: tuple[Any, ...] | None


class Groups:
    """The functions that lead from an operator's process group argument to the probe's record of that group."""

    def __init__(self, unbox: Callable[[Any], Any], key: Callable[[Any], Hashable], adopt: Callable[..., None]) -> None:
        self.unbox = unbox
        self.key = key
        self.adopt = adopt


# A call in progress. The last item is the torch object that keeps the backend's sequence number.
Begun = tuple[OperatorCallType, Record, Any]


def begin(  # noqa: C901, RUF100 (the hot path: see the docstring)
    recorder: Recorder, thread: ThreadState, operator: Operator, groups: Groups, args: tuple[Any, ...]
) -> Begun | None:
    """Records a call before torch runs it. Returns None if the call is not to be recorded now.

    This runs on every collective, so it is deliberately one long function: splitting it would add Python calls.
    Whatever is the same for all calls with these arguments is worked out once, in `_learn`.
    """
    method, thread.method = thread.method, None
    pg = groups.unbox(args[operator.group]) if method is None else method[0]
    if pg is None:
        recorder.note_gap(layout.UNSEEN_CALLS)
        return None
    first = args[operator.tensors]
    count = 1
    while type(first) is list:
        count *= len(first)
        first = first[0]
    try:
        caller = sys._getframe(2 if method is None else 3)  # Skip the probe's own frames.
    except ValueError:
        caller = None
    if operator.reduce_op is None:
        reduce_op = None
    elif method is None and recorder.backward is not None and (caller is None or caller.f_code.co_name == _ENGINE):
        # Native code in a backward pass, such as DDP's reducer, only sums. Asking for the op is the costliest step.
        reduce_op = 0
    else:
        # Reading the op from the method's options is ten times as fast as from the operator's argument, which on old
        # torch does not give it at all.
        try:
            reduce_op = hash(method[-1].reduceOp)  # type: ignore[index]
        except (AttributeError, TypeError):
            boxed = args[operator.reduce_op]
            reduce_op = ask() if (ask := getattr(boxed, "op", None)) else None
    device = first.device
    cache_key: tuple[Any, ...] = (
        operator, groups.key(pg), type(first), device, first.dtype, first.shape, count, reduce_op,
        thread.batch is None, args[operator.scalars],
    )  # fmt: skip
    call_type: OperatorCallType | None = recorder.call_types.get(cache_key) or _learn(
        recorder, groups, pg, cache_key, first, args
    )
    if call_type is None:
        return None
    backend = call_type.backend
    streams = recorder.streams if backend.rules.is_nccl else None
    if streams is not None and streams.is_capturing():
        _capture(recorder, call_type, args[operator.tensors], thread)
        return None
    if call_type.is_plain:
        record = recorder.begin(Record(), call_type, call_type.numel, thread, caller)
    else:
        record = _begin_other(recorder, call_type, args, thread, caller)
    if streams is not None:
        record.device = index = device.index
        record.fields[STREAM] = streams.current(index)
    hook = backend.hook
    if hook is not None and operator.name != "monitored_barrier":
        hook.count += 1
        if backend.is_hooked:
            record.fields[TICKET] = hook.recorded = hook.count
    return call_type, record, pg if backend.is_default else pg._get_backend(device)


def _capture(recorder: Recorder, call_type: OperatorCallType, tensors: Any, thread: ThreadState) -> None:
    """Handles a call that is being captured into a CUDA graph. Torch numbers it now, though it runs at each replay."""
    backend = call_type.backend
    if thread.batch is not None:
        thread.captured += 1
    graphs.capture(recorder, [graphs.Captured(call_type, _numel(tensors), thread.captured)])
    if backend.hook is not None:
        backend.hook.count += 1
    if call_type.operator.p2p and thread.captured <= 1:
        backend.p2p_tickets += 1


def _begin_other(
    recorder: Recorder,
    call_type: OperatorCallType,
    args: tuple[Any, ...],
    thread: ThreadState,
    caller: FrameType | None,
) -> Record:
    operator, backend, batch = call_type.operator, call_type.backend, thread.batch
    record = Record()
    if operator.p2p:
        record = p2p = P2pRecord()
        p2p.backend, p2p.any_source = backend, call_type.key if operator.peer is None else None
    recorder.begin(record, call_type, _numel(args[operator.tensors]), thread, caller)
    if operator.name == "all_to_all":
        with recorder.lock:
            safely(splits.record, recorder.ring, record.fields[layout.INDEX], len(backend.ranks), args, operator.splits)
    if operator.name == "barrier" and backend.name == "nccl":
        # From torch 2.8 on, a barrier enqueues its work and waits for it inside the call, so predict its ticket.
        record.fields[TICKET] = backend.last_ticket + 1
    if batch is not None:
        batch.append(record)
        record.fields[BATCH] = batch[-2].fields[BATCH] if len(batch) > 1 else record.fields[layout.INDEX]
    return record


def _numel(value: Any) -> int:
    return sum(map(_numel, value)) if isinstance(value, list) else int(value.numel())


def _learn(
    recorder: Recorder, groups: Groups, pg: Any, cache_key: tuple[Any, ...], first: Any, args: tuple[Any, ...]
) -> OperatorCallType | None:
    """Builds and caches the call type for these arguments. Returns None for a fake backend or a FakeTensor."""
    operator, group, kind, device, dtype, shape, count, reduce_op, is_alone, _ = cache_key
    if group not in recorder.groups:
        groups.adopt(recorder, pg)
    backend = recorder.groups[group].get(device.type)
    if backend is None or kind.__name__ == "FakeTensor":
        return None
    if backend.recorder_id is None and not backend.lacks_id:
        recorder.note_gap(layout.NO_STATUS)
    if operator.reduce_op is not None and reduce_op is None:
        recorder.note_gap(layout.NO_REDUCE_OP)
    name = operator.name
    peer = None if operator.peer is None else backend.ranks[args[operator.peer]]
    lane = "" if operator.tag is None else backend.lane(args[operator.tag], not is_alone)
    # The dispatcher leaves out trailing arguments that have their default value, and async_op defaults to True.
    sync = operator.async_op is not None and operator.async_op < len(args) and not args[operator.async_op]
    full_shape = (count, *shape) if count > 1 else tuple(shape)
    key = (name, backend.group, backend.name, lane, peer, reduce_op, sync, dtype, full_shape)
    with recorder.lock:
        is_numbered = peer is not None or not operator.p2p
        channel = backend.channel((name, peer, lane) if operator.p2p else None) if is_numbered else None
        call_type = OperatorCallType(_signature(recorder, key), channel, (name, backend, peer, reduce_op, dtype))
    call_type.backend, call_type.operator, call_type.key, call_type.numel = backend, operator, key, first.numel()
    call_type.is_plain = count == 1 and is_alone and not operator.p2p and not name.endswith(("barrier", "_to_all"))
    call_type.is_plain &= backend.is_numbered or backend.rules.is_nccl
    if len(recorder.call_types) >= MAX_CALL_TYPES:
        recorder.call_types.clear()
    recorder.call_types[cache_key] = call_type
    return call_type


def _signature(recorder: Recorder, key: tuple[Any, ...]) -> int:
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
    # Endlessly varying shapes can fill the table. The shape is then left out; the record still has the element count.
    number = recorder.journal.number("signature", key, {**value, "shape": shape})
    number = number or recorder.journal.number("signature", key[:-1], value, sys.maxsize if not lane else 40_000)
    if not number:  # Endlessly varying tags can fill it too. The agent drops a call that has no signature.
        recorder.note_gap(layout.UNSEEN_CALLS)
    return number


def returned(recorder: Recorder, thread: ThreadState, begun: Begun) -> None:
    call_type, record, native = begun
    backend, name = call_type.backend, call_type.operator.name
    if call_type.is_plain and not record.is_loose:  # The fast path, which does what the last branch does.
        if backend.is_numbered:
            backend.last_ticket = native._get_sequence_number_for_group()
        fields = record.fields
        if not backend.is_hooked:
            fields[TICKET] = backend.last_ticket
        fields[ENDED_AT], fields[STATE] = monotonic_ns(), RETURNED
        if backend.name != "gloo":  # Gloo has only queued the call, a moment ago. Other backends may have blocked.
            recorder.ring.mark(thread.id)  # type: ignore[union-attr]
    elif thread.batch is not None:
        return  # Nothing is launched until the batch ends.
    else:
        ticket = backend.ticket(native, call_type.operator.p2p)
        if not backend.is_hooked:
            record.fields[TICKET] = ticket
        if name == "monitored_barrier":
            return recorder.settle(record, layout.COMPLETED)
        recorder.settle(record, RETURNED)
    thread.latest = record
    if recorder.backward is not None and name == "all_reduce" and not thread.id:
        recorder.backward.append(record)


def raised(recorder: Recorder, begun: Begun, error: BaseException) -> None:
    call_type, record, native = begun
    recorder.settle(record, layout.FAILED, error)
    backend = call_type.backend
    if backend.is_numbered:
        refused = native._get_sequence_number_for_group() == backend.last_ticket
    else:
        refused = backend.rules.is_nccl and not type(error).__name__.startswith("Dist")
    if refused and record.channel is not None and call_type.operator.name != "monitored_barrier":
        if backend.hook is not None:
            backend.hook.count -= 1
            if backend.is_hooked:
                backend.hook.recorded -= 1
        record.channel.count -= 1  # The peers never saw this call, so the next one takes its number.
        record.fields[TICKET] = 0


def name_sender(recorder: Recorder, record: P2pRecord, work: Any) -> None:
    """Called when a recv from any source has finished. Counts it on the channel of the rank that sent."""
    assert record.any_source is not None
    sender = record.backend.ranks[work._source_rank()]
    name, group, backend, lane, _, *rest = record.any_source
    with recorder.lock:
        record.any_source = None
        record.fields[layout.SIGNATURE] = _signature(recorder, (name, group, backend, lane, sender, *rest))
        record.channel = record.backend.channel((name, sender, lane))
        if record.channel is not None:
            record.channel.count = record.fields[layout.SEQ] = record.channel.count + 1
            record.channel.latest = record.fields[layout.INDEX]
