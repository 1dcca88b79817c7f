"""What the probe knows of a process group, and how its calls are numbered."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from typing import Any

from .guard import safely
from .recorder import Recorder
from .ring import Channel
from .streams import Streams

# A job that never reuses a gloo tag opens a channel for each message. Past this they go unnumbered.
MAX_CHANNELS = 65_536

# Status-only dumps. Unlike a full dump they make no CUDA call, so they cannot freeze the rank.
STATUS_DUMPS = {"nccl": "_dump_nccl_trace_json", "gloo": "_dump_fr_trace_json"}

_gloo_backends = 0


def torch_version() -> tuple[int, ...]:
    return tuple(int(part) for part in sys.modules["torch"].__version__.split(".")[:2])


def key(pg: Any) -> Hashable:
    """What `Recorder.groups` has it under. In torch 2.1 a group does not know its name."""
    found: Hashable = getattr(pg, "group_name", None) or pg._id()
    return found


class Backend:
    """One backend of one group. A group can have two, such as gloo for CPU tensors and NCCL for CUDA's."""

    def __init__(self, recorder: Recorder, group: int, ranks: Sequence[int], pg: Any, native: Any) -> None:
        global _gloo_backends
        self.group = group
        self.ranks = ranks
        self.name = str(native.name()).lower()
        self.channels: dict[Hashable, Channel] = {}
        self.streams = Streams(recorder) if self.name == "nccl" else None
        self.is_default = False  # Whether the group's own sequence number is this backend's.
        self.is_numbered = safely(native._get_sequence_number_for_group) is not None
        self.p2p_tickets = 0
        self.last_ticket = 0
        self.numbers_p2p = torch_version() >= (2, 6)
        # With `device_id`, torch 2.9 and later send everything over the group's own communicator.
        self.shares_p2p = getattr(pg, "bound_device_id", None) is not None and torch_version() >= (2, 9)
        # The Flight Recorder's key for this backend. Gloo does not show it, but counts from 0.
        self.recorder_id: int | None = getattr(getattr(native, "wrapped_pg", native), "uid", None)
        if self.name == "gloo":
            self.recorder_id = _gloo_backends
            _gloo_backends += 1
        self.has_status = hasattr(sys.modules["torch"]._C._distributed_c10d, STATUS_DUMPS.get(self.name, ""))

    def lane(self, tag: int, batched: bool) -> str:
        """Messages between two ranks pair off in order within one lane."""
        if self.name != "nccl":
            return f"tag {tag}" if tag else ""
        return "" if batched or self.shares_p2p else "pair"

    def channel(self, key: Hashable) -> Channel | None:
        channel = self.channels.get(key)
        if channel is None and len(self.channels) < MAX_CHANNELS:
            channel = self.channels[key] = Channel(sets_up=self.name == "nccl")
        return channel

    def ticket(self, native: Any, p2p: bool) -> int:
        """The number under which the Flight Recorder's status will report the call just made."""
        if p2p and self.name == "nccl":
            self.p2p_tickets += 1
            return self.p2p_tickets if self.numbers_p2p else 0
        if self.is_numbered:
            self.last_ticket = native._get_sequence_number_for_group()
        return self.last_ticket

    def sequence_number(self, native: Any) -> int | None:
        return native._get_sequence_number_for_group() if self.is_numbered else None


def register(recorder: Recorder, pg: Any, group: int, ranks: Sequence[int]) -> None:
    """Learn a group's backends by device type. No reference to it is kept, so it can be destroyed."""
    by_name: dict[str, Backend] = {}
    by_device: dict[str, Backend] = {}
    for device in pg._device_types:
        native = pg._get_backend(device)
        name = native.name()
        if "fake" not in name.lower():
            if name not in by_name:
                by_name[name] = Backend(recorder, group, ranks, pg, native)
            by_device[device.type] = by_name[name]
    for backend in by_name.values():
        backend.is_default = len(by_name) == 1 and safely(pg._get_sequence_number_for_group) is not None
    recorder.groups[key(pg)] = by_device
    recorder.sorts.clear()
