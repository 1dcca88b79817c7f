"""Records `init_process_group`, and the creation and destruction of process groups."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import parse_qs, urlsplit

from . import groups, layout, local_dir
from . import recorder as probe
from .guard import Arguments, around, safely
from .handmade import Handmade, address_of
from .ring import Channel, Record


class Creation:
    def __init__(self, c10d: Any, become_rank: Callable[[], probe.Recorder]) -> None:
        self._c10d = c10d
        self._become_rank = become_rank
        self._worlds: Counter[int] = Counter()
        self._size = 0
        self._world = 0  # While init_process_group runs: the default group's number in the journal.
        self._count = 0
        self._restore_pythonpath: Callable[[], None] = lambda: None

    def install(self) -> None:
        around(self._c10d, "init_process_group", self._join)
        around(self._c10d, "_new_process_group_helper", self._create)
        around(self._c10d, "split_group", self._split)
        around(self._c10d, "destroy_process_group", self._destroy)
        safely(Handmade(self._declare_handmade).install)

    def _join(self, arguments: Arguments) -> Any:
        if self._c10d.is_initialized() or arguments["backend"] == "fake":
            return None
        recorder = self._become_rank()
        rank, size, address = _identity(arguments)
        self._worlds[size] += 1
        self._size = size
        self._write_join(recorder, rank, size, address)
        self._world = self._declare(recorder, "0", None, arguments["timeout"], desc="world")
        record = begin(recorder, "init_process_group", self._world)

        def after(_: Any, error: BaseException | None) -> None:
            self._world = 0
            end(recorder, record, error)
            # A process in a world of one may yet start the real job, whose ranks need the probe.
            if error is None and self._c10d.get_world_size() > 1:
                self._restore_pythonpath = local_dir.hide_probe_from_children()
            if error is None and (rank, size) != (self._c10d.get_rank(), self._c10d.get_world_size()):
                self._size = self._c10d.get_world_size()
                recorder.journal.write("join", rank=self._c10d.get_rank(), size=self._size, address=address)

        return after

    def _create(self, arguments: Arguments) -> Any:
        ranks: Sequence[int] = list(arguments["global_ranks_in_group"])
        if arguments["backend"] == "fake" or (probe.active is None and (ranks or arguments["group_size"] < 2)):
            return None
        recorder, record = self._as_rank(), None
        if self._world:
            group = self._world
            recorder.journal.write("timeout", group=group, seconds=arguments["timeout"].total_seconds())
        elif not ranks:  # The job called this private function itself, with a store and members of its own.
            name, timeout = str(arguments["group_name"]), arguments["timeout"]
            address = f"{address_of(arguments['store'])}/{name}"
            group = self._declare_handmade(arguments["group_rank"], arguments["group_size"], address, name, timeout)
        else:
            eager = self._splits_world(arguments)
            name, desc = arguments["group_name"], arguments.get("group_desc")
            group = self._declare(recorder, name, ranks, arguments["timeout"], desc, eager)
            if eager or self._c10d.get_rank() in ranks:
                record = begin(recorder, "new_group", group)

        def after(result: Any, error: BaseException | None) -> None:
            if record is not None:
                end(recorder, record, error)
            pg = result[0] if isinstance(result, tuple) else result
            if isinstance(pg, self._c10d.ProcessGroup):
                groups.register(recorder, pg, group, ranks or range(pg.size()))

        return after

    def _splits_world(self, arguments: Arguments) -> bool:
        """Whether new_group will split the world's communicator. Ranks outside the new group take part in a
        split too.
        """
        world = self._c10d._get_default_group()
        is_lazy = getattr(arguments.get("backend_options"), "lazy_init", False)
        if getattr(world, "bound_device_id", None) is None or is_lazy:
            return False
        source = getattr(self._c10d, "_get_split_source", None)
        if source is None:
            return True
        return source(*(world, arguments["backend"])[: len(inspect.signature(source).parameters)]) is not None

    def _split(self, arguments: Arguments) -> Any:
        """On NCCL, a split is a collective of the parent group, and blocks the calling thread."""
        recorder = probe.active
        if recorder is None:
            return None
        parent = arguments["parent_pg"] or self._c10d._get_default_group()
        backends = list(recorder.groups.get(groups.key(parent), {}).values())
        nccl = next((backend for backend in backends if backend.rules.is_nccl), None)
        record = None if nccl is None else begin(recorder, "split_group", nccl.group, channel=nccl.channel("split"))

        def after(pg: Any, error: BaseException | None) -> None:
            if record is not None:
                end(recorder, record, error)
                if isinstance(error, (ValueError, TypeError)) and record.channel is not None:
                    record.channel.count -= 1  # Torch rejected the arguments, so no peer saw the call.
            if error is None and backends and backends[0].hook is not None:
                backends[0].hook.count += 1
            if isinstance(pg, self._c10d.ProcessGroup):
                self.adopt(recorder, pg, arguments["timeout"])

        return after

    def adopt(self, recorder: probe.Recorder, pg: Any, timeout: Any = None) -> None:
        """Registers a group that was created in some other way than by new_group."""
        recorder.groups[groups.key(pg)] = {}
        if pg not in self._c10d._world.pg_group_ranks:
            address = safely(lambda: address_of(pg.get_group_store())) or ""
            group = self._declare_handmade(pg.rank(), pg.size(), address)
            return groups.register(recorder, pg, group, range(pg.size()), by_hand=True)
        ranks = self._c10d.get_process_group_ranks(pg)
        group = self._declare(recorder, str(groups.key(pg)), ranks, timeout, getattr(pg, "group_desc", None))
        return groups.register(recorder, pg, group, ranks)

    def _declare_handmade(self, own_rank: int, size: int, address: str, name: str = "", timeout: Any = None) -> int:
        return self._declare(self._as_rank(), name, range(size), timeout, own_rank=own_rank, address=address)

    def _as_rank(self) -> probe.Recorder:
        """A process that makes a group by hand before it has joined any world counts as a world of one."""
        if probe.active is not None:
            return probe.active
        recorder = self._become_rank()
        self._write_join(recorder, 0, 1, "")
        return recorder

    def _write_join(self, recorder: probe.Recorder, rank: int, size: int, address: str) -> None:
        recorder.journal.write("join", rank=rank, size=size, address=address)
        recorder.journal.write("version", text=f"torch {getattr(sys.modules['torch'], '__version__', '')}")

    def _destroy(self, arguments: Arguments) -> Any:
        recorder = probe.active
        if recorder is None or not self._c10d.is_initialized():
            return None
        group = arguments["group"]
        if group is not None and group is not self._c10d._get_default_group():
            return lambda *_: recorder.groups.pop(groups.key(group), None)
        self._restore_pythonpath()
        leave(recorder)
        return lambda *_: recorder.groups.clear()

    def _declare(
        self,
        recorder: probe.Recorder,
        name: str,
        ranks: Sequence[int] | None,
        timeout: Any,
        desc: str | None = None,
        eager: bool = False,
        **handmade: object,
    ) -> int:
        with recorder.lock:
            self._count += 1
            recorder.journal.write(
                "group",
                number=self._count,
                name=name,
                generation=self._worlds[self._size],
                ranks=ranks and list(ranks),
                size=len(ranks) if ranks else self._size,
                desc=desc,
                eager=eager,
                timeout=timeout and timeout.total_seconds(),
                path=recorder.paths.number(sys._getframe()),
                **handmade,
            )
            return self._count


def _identity(arguments: Arguments) -> tuple[int, int, str]:
    """The rank, world size and rendezvous address, found the way torch will find them. An unknown number is -1."""
    url = urlsplit(arguments["init_method"] or "env://")
    query = parse_qs(url.query)

    def find(name: str) -> int:
        with contextlib.suppress(ValueError, TypeError):
            given = int(arguments[name])
            return given if given >= 0 else int(query.get(name, [os.environ.get(name.upper(), "")])[0])
        return -1

    if arguments["store"] is not None:
        store = safely(address_of, arguments["store"])
        address = f"store {store}" if store else ""
    elif url.scheme == "env":
        address = f"{os.environ.get('MASTER_ADDR', '')}:{os.environ.get('MASTER_PORT', '')}"
    else:
        address = url.netloc.rpartition("@")[2] + url.path
    return find("rank"), find("world_size"), address


def begin(recorder: probe.Recorder, name: str, group: int, backend: str = "", channel: Channel | None = None) -> Record:
    """Records a set-up call, such as new_group, which blocks until all members have made it."""
    with recorder.lock:
        value = {"name": name, "group": group, "backend": backend, "sync": True}
        signature = recorder.journal.number("signature", (name, group), value, sys.maxsize)
    return recorder.begin(Record(), probe.CallType(signature, channel), 0, recorder.threads.own, sys._getframe())


def end(recorder: probe.Recorder, record: Record, error: BaseException | None) -> None:
    recorder.settle(record, layout.FAILED if error else layout.COMPLETED, error)


def leave(recorder: probe.Recorder) -> None:
    error = sys.exc_info()[1]
    with recorder.lock:
        handling = recorder.number_error(error) if error else 0
        recorder.journal.write("leave", path=recorder.paths.number(sys._getframe()), error=handling)
