"""Writes calls to a memory-mapped file, which survives SIGKILL and can be read while the rank's GIL is held."""

from __future__ import annotations

import os
import threading
from array import array
from time import monotonic_ns

from . import layout
from .layout import ASKED, BLOCKED, CALLED, POLLED, RING_SLOTS, STATE, WAIT
from .local_dir import map_file

_pack_into = layout.RECORD.pack_into
_CALLS = layout.CALLS_AT // layout.FIELD.size


class Channel:
    """A sequence of calls that peers number alike. If `sets_up` is set, its first call may create a communicator."""

    __slots__ = ("count", "kept", "latest", "sets_up")

    def __init__(self, sets_up: bool = False) -> None:
        self.count = 0
        self.latest = 0
        self.kept: memoryview | None = None
        self.sets_up = sets_up


class Record:
    """One call, whose `fields` follow `layout.RECORD`.

    `fields` is a view of the file. When the ring buffer reuses that slot, the record `is_loose`: it has a private copy,
    which the agent cannot see until the record is pinned.
    """

    __slots__ = ("channel", "device", "fields", "is_loose")

    channel: Channel | None
    device: int | None  # Set only for a call on a CUDA stream.
    fields: memoryview
    is_loose: bool


class Ring:
    """The writer of the `.ring` file. Use it under the recorder's lock, except to change a record's fields
    or a mark.
    """

    def __init__(self, stem: str) -> None:
        self.memory = map_file(stem + layout.RING, layout.SIZE, os.O_EXCL)
        self.words = self.memory.cast("Q")
        self.calls = 0
        self._mark_words: dict[int, int] = {}
        self._mark_lock = threading.RLock()
        self._views = [self._view(layout.RING_AT, slot) for slot in range(RING_SLOTS)]
        # Scratch fields for overwritten records that are finished with, in case something still writes to them.
        self._scratch = _copy(self._views[0])
        self._scratch[STATE] = layout.RETURNED
        self._slots: list[Record | None] = [None] * RING_SLOTS
        self._pinned: list[Record | None] = [None] * layout.PINNED_SLOTS
        self._pins = 0
        self._channels_kept = 0
        self._joins = 0
        self._splits = 0

    def add(
        self, record: Record, channel: Channel | None, signature: int, numel: int, path: int, thread: int, step: int
    ) -> None:
        slot = self.calls % RING_SLOTS
        old = self._slots[slot]
        record.fields = fields = self._views[slot]
        if old is not None:
            # The old call has returned and been waited for, as nearly all have.
            if fields[WAIT] == ASKED and fields[STATE] != CALLED:
                old.fields = self._scratch
            else:
                old.fields, old.is_loose = _copy(fields), True
                if fields[STATE] == CALLED or fields[WAIT] in (POLLED, BLOCKED):
                    self.pin(old)
            if old.channel is not None and old.channel.latest + RING_SLOTS == self.calls + 1:
                self._keep(old.channel, fields)
        self._slots[slot] = record
        record.channel, record.is_loose = channel, False
        self.calls = index = self.calls + 1
        seq = 0
        if channel is not None:
            channel.count = seq = channel.count + 1
            channel.latest = index
        # If the agent reads the record while it is half written, it finds no signature, and skips it.
        now = monotonic_ns()
        _pack_into(fields, 0, index, seq, 0, numel, thread, 0, 0, step, now, 0, signature, path, 0, 0, 0, 1, 0, 0, 0)
        words = self.words
        words[_CALLS] = index
        words[self._mark_words.get(thread) or self._add_mark(thread)] = index << 20

    def add_join(self, source: int, wait: int, stream: int) -> None:
        at = layout.JOINS_AT + self._joins % layout.JOIN_SLOTS * layout.JOIN.size
        layout.JOIN.pack_into(self.memory, at, source, wait, stream, self.calls + 1)
        self._joins += 1

    def add_splits(self, entry: array[int]) -> None:
        first = layout.SPLITS_AT // layout.FIELD.size
        if len(entry) > self.words[first]:  # This group is larger than any before, so the slots are laid out anew.
            self.memory[layout.SPLITS_AT :] = bytes(layout.SIZE - layout.SPLITS_AT)
            self.words[first] = len(entry)
        width = self.words[first]
        at = first + 1 + self._splits % ((layout.SPLIT_WORDS - 1) // width) * width
        self.words[at : at + len(entry)] = memoryview(entry)
        self._splits += 1

    def mark(self, thread: int) -> None:
        self.words[self._mark_words.get(thread) or self._add_mark(thread)] += 1

    def marks(self) -> dict[int, int]:
        return {thread: self.words[word] for thread, word in self._mark_words.copy().items()}

    def pin(self, record: Record) -> None:
        """Puts a loose record back into the file, so that a busy thread cannot erase what another thread waits for."""
        slot = self._pins % layout.PINNED_SLOTS
        self._pins += 1
        old, view = self._pinned[slot], self._view(layout.PINNED_AT, slot)
        if old is not None:
            old.fields, old.is_loose = _copy(view), True
        self._pinned[slot] = record
        view[:] = record.fields
        record.fields, record.is_loose = view, False

    def _keep(self, channel: Channel, fields: memoryview) -> None:
        """Saves a channel's last call before it is overwritten, so that a busy group cannot erase an idle one's count.

        If the call changes later, its pinned record takes precedence.
        """
        if channel.kept is None and self._channels_kept < layout.LATEST_SLOTS:
            channel.kept = self._view(layout.LATEST_AT, self._channels_kept)
            self._channels_kept += 1
        if channel.kept is not None:
            channel.kept[:] = fields

    def _view(self, start: int, slot: int) -> memoryview:
        at = start + slot * layout.RECORD.size
        return self.memory[at : at + layout.RECORD.size].cast("Q")

    def _add_mark(self, thread: int) -> int:
        """Returns the index of the word that holds the thread's mark. The word before it holds the thread's id."""
        with self._mark_lock:
            if thread not in self._mark_words:
                if len(self._mark_words) < layout.THREAD_SLOTS:
                    word = (layout.MARKS_AT + len(self._mark_words) * layout.MARK.size) // layout.FIELD.size + 1
                else:
                    marks = self.marks()
                    word = self._mark_words.pop(min(marks.keys() - {layout.MAIN_THREAD}, key=marks.__getitem__))
                self.words[word - 1], self.words[word] = thread, self.calls << 20
                self._mark_words[thread] = word
            return self._mark_words[thread]


def _copy(fields: memoryview) -> memoryview:
    return memoryview(bytearray(fields)).cast("Q")
