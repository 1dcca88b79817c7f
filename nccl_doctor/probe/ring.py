"""Writes calls to a memory-mapped file, which survives SIGKILL and is readable while the GIL is held."""

from __future__ import annotations

import mmap
import os
import time
from collections.abc import Hashable

from . import layout


class Channel:
    """A sequence of calls that peers number alike."""

    __slots__ = ("count", "latest", "offset")

    def __init__(self) -> None:
        self.count = 0
        self.latest = 0
        self.offset = 0


class Record:
    """One call. See `layout.RECORD`."""

    index = seq = ticket = numel = thread = batch = waited_at = step = 0
    signature = path = handling = failure = offset = 0
    called_at = ended_at = 0.0
    state = layout.CALLED
    wait = layout.UNSEEN
    channel: Channel | None = None
    kind: Hashable = None  # What the trail tells calls from one line apart by.


class Ring:
    def __init__(self, stem: str) -> None:
        descriptor = os.open(stem + layout.RING, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # A write to a sparse mapping on a full disk would kill the rank with SIGBUS.
            os.posix_fallocate(descriptor, 0, layout.SIZE)
            self.memory = mmap.mmap(descriptor, layout.SIZE)
        finally:
            os.close(descriptor)
        self.calls = 0
        self.marks: dict[int, int] = {}
        self._ticks = 0
        self._mark_offsets: dict[int, int] = {}
        self._slots: list[Record | None] = [None] * layout.RING_SLOTS
        self._pinned: list[Record | None] = [None] * layout.PINNED_SLOTS
        self._pins = 0
        self._channels_kept = 0

    def add(self, record: Record) -> None:
        slot = self.calls % layout.RING_SLOTS
        self.calls = record.index = self.calls + 1
        record.called_at = time.monotonic()
        if record.channel is not None:
            record.channel.count = record.seq = record.channel.count + 1
            record.channel.latest = record.index
        old = self._slots[slot]
        if old is not None:
            self._evict(old)
        self._slots[slot] = record
        record.offset = layout.RING_AT + slot * layout.RECORD.size
        self.write(record)
        layout.FIELD.pack_into(self.memory, layout.CALLS_AT, self.calls)
        self.mark(record.thread)

    def write(self, r: Record) -> None:
        if not r.offset:
            self._pin(r)
        # Packed first and copied second: pack_into would show a reader a zeroed record in between.
        self.memory[r.offset : r.offset + layout.RECORD.size] = layout.RECORD.pack(
            r.index, r.seq, r.ticket, r.numel, r.thread, r.batch, r.waited_at, r.step,
            r.called_at, r.ended_at, r.signature, r.path, r.handling, r.failure, r.state, r.wait,
        )  # fmt: skip

    def mark(self, thread: int) -> None:
        offset = self._mark_offsets.get(thread)
        if offset is None:
            offset = self._mark_offsets[thread] = self._new_mark_offset()
        self.marks[thread] = self._ticks = self._ticks + 1
        self.memory[offset : offset + layout.MARK.size] = layout.MARK.pack(thread, self._ticks)

    def _new_mark_offset(self) -> int:
        if len(self._mark_offsets) < layout.THREAD_SLOTS:
            return layout.MARKS_AT + len(self._mark_offsets) * layout.MARK.size
        idlest = min((t for t in self.marks if t != layout.MAIN_THREAD), key=self.marks.__getitem__)
        del self.marks[idlest]
        return self._mark_offsets.pop(idlest)

    def _evict(self, record: Record) -> None:
        """A busy group must not erase a quiet group's count, nor a call that a thread is blocked in."""
        record.offset = 0
        channel = record.channel
        if record.state == layout.CALLED or record.wait in (layout.BLOCKED, layout.POLLED):
            self.write(record)
        if channel is not None and channel.latest == record.index:
            if not channel.offset and self._channels_kept < layout.LATEST_SLOTS:
                channel.offset = layout.LATEST_AT + self._channels_kept * layout.RECORD.size
                self._channels_kept += 1
            if channel.offset:
                # A copy: should the call change later, the pinned record is the one that counts.
                pinned, record.offset = record.offset, channel.offset
                self.write(record)
                record.offset = pinned

    def _pin(self, record: Record) -> None:
        slot = self._pins % layout.PINNED_SLOTS
        self._pins += 1
        old = self._pinned[slot]
        if old is not None:
            old.offset = 0
        self._pinned[slot] = record
        record.offset = layout.PINNED_AT + slot * layout.RECORD.size
