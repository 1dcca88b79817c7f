"""Writes a process's journal: an append-only file of JSON lines, for things that happen rarely."""

from __future__ import annotations

import errno
import json
import os
import time
from collections.abc import Hashable
from typing import Any

from . import layout
from .local_dir import open_local

# At most this many values of one sort get a number, so that memory stays bounded.
MAX_NUMBERED = 20_000


class Journal:
    def __init__(self, stem: str) -> None:
        self._path = stem + layout.JOURNAL
        self._numbers: dict[str, dict[Hashable, int]] = {}

    def write(self, fact: str, **fields: Any) -> None:
        # The leading newline ends any earlier line that a full disk cut short.
        line = b"\n%s\n" % json.dumps({"fact": fact, "time": time.monotonic(), **fields}).encode()
        # The file is opened for each entry. A job may close or reuse file descriptors, and must never get these bytes.
        descriptor = open_local(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        try:
            if os.write(descriptor, line) < len(line):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        finally:
            os.close(descriptor)

    def known(self, sort: str) -> dict[Hashable, int]:
        """The numbers given so far to values of one sort: "signature", "path", "error" or "place"."""
        return self._numbers.setdefault(sort, {})

    def number(self, sort: str, key: Hashable, value: Any, limit: int = MAX_NUMBERED) -> int:
        """Writes `value` the first time that `key` is seen. Returns the value's number, or 0 if the table is full."""
        numbers = self.known(sort)
        if key not in numbers:
            if len(numbers) >= limit:
                return 0
            self.write("value", sort=sort, number=len(numbers) + 1, value=value)
            numbers[key] = len(numbers) + 1
        return numbers[key]
