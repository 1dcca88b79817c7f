"""Records groups that the job made by hand, outside torch's registry, as `ProcessGroupGloo(store, rank, size)`.

A member of such a group knows only its own number in it. Each records that number, and the address and prefix of the
group's store. `analysis.worlds.meetings` works out the members from the records of all the job's processes.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from . import groups, layout, waits
from . import recorder as probe
from .guard import safely, step_aside, wrap
from .ring import Channel, Record

# A backend's methods, which do not go through torch's dispatcher.
_METHODS = {
    "allreduce": "all_reduce", "broadcast": "broadcast", "reduce": "reduce", "gather": "gather", "scatter": "scatter",
    "allgather": "all_gather", "_allgather_base": "all_gather",
    "reduce_scatter": "reduce_scatter", "_reduce_scatter_base": "reduce_scatter",
    "alltoall": "all_to_all", "alltoall_base": "all_to_all", "barrier": "barrier", "send": "send", "recv": "recv",
}  # fmt: skip

Declare = Callable[[int, int, str], int]
"""Writes a group to the journal, given the process's rank in it, its size and its store's address."""

# A PrefixStore does not tell its prefix, so each is noted when it is made.
_prefixes: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class _Backend:
    def __init__(self, address: str) -> None:
        self.address = address
        self.group = 0  # Its number in the journal, once it has one.
        self.call_types: dict[tuple[Any, ...], probe.CallType] = {}
        self.channels: dict[tuple[Any, ...], Channel] = {}


class Handmade:
    def __init__(self, declare: Declare) -> None:
        self._declare = declare
        self._backends: weakref.WeakKeyDictionary[Any, _Backend] = weakref.WeakKeyDictionary()
        self._wrapped: set[type] = set()

    def install(self) -> None:
        native = sys.modules["torch._C._distributed_c10d"]
        names = (name for name in dir(native) if name.startswith(("ProcessGroupGloo", "ProcessGroupNCCL")))
        for backend in {getattr(native, name) for name in names}:  # A class can have two names.
            wrap(backend, "__init__", self._init)
        wrap(native.PrefixStore, "__init__", _init_prefix_store)

    def _init(self, original: Any) -> Any:
        def init(*args: Any, **kwargs: Any) -> None:
            try:
                original(*args, **kwargs)
            except BaseException as error:
                step_aside(error)
                raise
            if not sys._getframe(1).f_code.co_filename.endswith("distributed_c10d.py"):
                safely(self._made, args[0], args[1] if len(args) > 1 else kwargs.get("store"))

        return init

    def _made(self, native: Any, store: Any) -> None:
        if native.name() == "gloo":
            groups.skip_gloo_id()
        self._backends[native] = _Backend(address_of(store))
        if type(native) not in self._wrapped:  # A job that makes no backend by hand gets none of these wrappers.
            self._wrapped.add(type(native))
            for method, name in _METHODS.items():
                wrap(type(native), method, lambda original, name=name: self._method(original, name))  # type: ignore[misc]
        if probe.active is not None or native.size() > 1:
            self._declared(native)

    def _declared(self, native: Any) -> _Backend | None:
        backend = self._backends.get(native)
        if backend is not None and not backend.group:
            backend.group = self._declare(native.rank(), native.size(), backend.address)
        return backend

    def _method(self, original: Any, name: str) -> Any:
        def method(*args: Any, **kwargs: Any) -> Any:
            recorder = probe.active
            record = None if recorder is None else safely(self._begin, recorder, name, args)
            if recorder is None or record is None:
                return original(*args, **kwargs)
            try:
                work = original(*args, **kwargs)
            except BaseException as error:
                recorder.guarded(waits.failed, recorder, [record], error)
                step_aside(error)
                raise
            safely(recorder.settle, record, layout.RETURNED)
            safely(waits.tie, recorder, work, [record])
            return work

        return method

    def _begin(self, recorder: probe.Recorder, name: str, args: tuple[Any, ...]) -> Record | None:
        """Records the call without its tensors' sizes, which each overload of a method has in another place."""
        backend = self._declared(args[0])
        if backend is None:
            return None
        peer = args[2] if name in ("send", "recv") else None
        key = (name, backend.group, peer)
        with recorder.lock:
            if key not in backend.call_types:
                value = {"name": name, "group": backend.group, "backend": args[0].name().lower(), "peer": peer}
                signature = recorder.journal.number("signature", key, value, sys.maxsize)
                channel = backend.channels.setdefault(() if peer is None else key, Channel())
                backend.call_types[key] = probe.CallType(signature, channel, key)
        return recorder.begin(Record(), backend.call_types[key], 0, recorder.threads.own, sys._getframe())


def _init_prefix_store(original: Any) -> Any:
    def init(*args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        except BaseException as error:
            step_aside(error)
            raise
        safely(_note_prefix, args[0], *args[1:], *(kwargs[name] for name in ("prefix", "store") if name in kwargs))

    return init


def _note_prefix(store: Any, prefix: str, inner: Any) -> None:
    _prefixes[store] = f"{_prefixes.get(inner, '')}/{prefix}"


def address_of(store: Any) -> str:
    """The same text on every member that uses this store. Its host is left out, since a host has many names."""
    prefix = _prefixes.get(store, "")
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "path", None) or getattr(store, "port", "")) + prefix
