"""The probe's record of each process group, and how the group's calls are numbered."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Hashable, Sequence
from typing import Any

from . import backends
from .guard import safely
from .recorder import Recorder
from .ring import Channel
from .streams import Streams

# A job that never reuses a gloo tag opens a new channel for each p2p op. Beyond this many, ops are not numbered.
MAX_CHANNELS = 65_536

# Neither gloo nor the hook exposes a group's key in the Flight Recorder's status. Each numbers its groups from 0, so
# the probe counts along.
_gloo_ids = itertools.count()
_hook_ids = itertools.count()


def torch_version() -> tuple[int, ...]:
    return tuple(int(part) for part in sys.modules["torch"].__version__.split(".")[:2])


def skip_gloo_id() -> None:
    """Counts a gloo backend that the job made by hand."""
    next(_gloo_ids)


def key(pg: Any) -> Hashable:
    """The group's key in `Recorder.groups`. A group made by hand, and any in torch 2.1, has only an id."""
    try:
        found: Hashable = pg.group_name
    except (AttributeError, RuntimeError):
        found = None
    return found or pg._id()


class Hook:
    """Mirrors a group's FlightRecorderHook, which numbers the calls of all the group's backends in one sequence.

    If it is unclear whether the hook counted a call, this class does not count it. `status` notices if the two counts
    then differ, and ignores the hook's status.
    """

    __slots__ = ("count", "id", "recorded")

    def __init__(self) -> None:
        self.id = next(_hook_ids)
        self.count = 0
        # The number of the last call that has a Flight Recorder entry. Splits and captured calls have none.
        self.recorded = 0


class Backend:
    """One backend of one group. A group can have two, such as gloo for CPU tensors and NCCL for CUDA tensors."""

    def __init__(
        self, group: int, ranks: Sequence[int], pg: Any, native: Any, hook: Hook | None, by_hand: bool
    ) -> None:
        self.group = group
        self.ranks = ranks
        self.name = str(native.name()).lower()
        self.rules = backends.rules(self.name)
        self.channels: dict[Hashable, Channel] = {}
        self.hook = hook
        self.is_hooked = hook is not None and not _records_itself(self.name)
        self.is_default = False  # Whether the group's own sequence number is this backend's.
        self.is_numbered = safely(native._get_sequence_number_for_group) is not None
        self.p2p_tickets = 0
        self.last_ticket = 0
        self._numbers_p2p = torch_version() >= (2, 6)
        is_bound = getattr(pg, "bound_device_id", None) is not None and torch_version() >= (2, 9)
        self._has_pairs = self.rules.pairs == "always" or (self.rules.pairs == "unless-bound" and not is_bound)
        # It is not known in which turn a gloo backend was made by hand, so its status cannot be found.
        self.lacks_id = by_hand and self.name == "gloo"
        self.recorder_id = None if self.lacks_id else self._recorder_id(native)

    def _recorder_id(self, native: Any) -> int | None:
        """The backend's key in the Flight Recorder's status; None if there is no status that is safe to read."""
        if self.rules is backends.UNKNOWN:
            return None
        if self.hook is not None and self.is_hooked:
            return self.hook.id
        torch = sys.modules["torch"]
        if not hasattr(torch._C._distributed_c10d, self.rules.own_status):
            return None
        if self.name == "gloo":
            return next(_gloo_ids)
        return None if _dumps_communicators(torch) else getattr(getattr(native, "wrapped_pg", native), "uid", None)

    def lane(self, tag: int, batched: bool) -> str:
        """The lane of a p2p op. Sends and receives between two ranks match in order only within one lane."""
        if not self.rules.is_nccl:
            return f"tag {tag}" if tag else ""
        return "pair" if self._has_pairs and not batched else ""

    def channel(self, key: Hashable) -> Channel | None:
        channel = self.channels.get(key)
        if channel is None and len(self.channels) < MAX_CHANNELS:
            channel = self.channels[key] = Channel(sets_up=self.rules.is_nccl)
        return channel

    def ticket(self, native: Any, p2p: bool) -> int:
        """The ticket of the call just made: the number under which the backend's status will report it."""
        if p2p and self.rules.is_nccl:
            self.p2p_tickets += 1
            return self.p2p_tickets if self._numbers_p2p else 0
        if self.is_numbered:
            self.last_ticket = native._get_sequence_number_for_group()
        return self.last_ticket


def _records_itself(name: str) -> bool:
    c10d = sys.modules["torch"].distributed.distributed_c10d
    return name == "nccl" or name in getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", ())


def _dumps_communicators(torch: Any) -> bool:
    """With RCCL and NCCLX, even a status-only dump may ask each communicator for its state, which can hang."""
    suffix = safely(getattr(torch._C, "_nccl_version_suffix", bytes))
    return bool(getattr(torch.version, "hip", None)) or suffix == b"x"


def register(recorder: Recorder, pg: Any, group: int, ranks: Sequence[int], by_hand: bool = False) -> None:
    """Records a group's backend for each device type. No reference to the group is kept, so it can be destroyed."""
    world = sys.modules["torch"].distributed.distributed_c10d._world
    hook = Hook() if pg in getattr(world, "pg_flight_recorder_hooks", ()) else None
    by_name: dict[str, Backend] = {}
    by_device: dict[str, Backend] = {}
    for device in pg._device_types:
        native = pg._get_backend(device)
        name = native.name()
        if "fake" not in name.lower():
            if name not in by_name:
                by_name[name] = Backend(group, ranks, pg, native, hook, by_hand)
            by_device[device.type] = by_name[name]
    for backend in by_name.values():
        backend.is_default = len(by_name) == 1 and safely(pg._get_sequence_number_for_group) is not None
        if backend.rules.is_nccl and recorder.streams is None and recorder.ring is not None:
            recorder.streams = Streams(recorder.ring, recorder.journal, recorder.lock)
    recorder.groups[key(pg)] = by_device
    recorder.call_types.clear()
