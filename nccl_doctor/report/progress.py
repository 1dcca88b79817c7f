"""Shows on stderr how far the reading of large evidence has come."""

import time
from typing import TextIO

QUIET_FOR = 1.0
ON_TERMINAL = 0.1
IN_A_FILE = 5.0


class ProgressLine:
    """A terminal gets one line that is redrawn and then erased. A file gets a line now and then."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._is_terminal = file.isatty()
        self._due = time.monotonic() + QUIET_FOR
        self._drawn = False

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if now < self._due:
            return
        self._due = now + (ON_TERMINAL if self._is_terminal else IN_A_FILE)
        share = f" of {total / 1e6:,.0f} MB ({100 * done // total}%)" if done <= total > 0 else " MB"
        text = f"nccl-doctor: read {done / 1e6:,.0f}{share}"
        self._file.write(f"\r{text}\x1b[K" if self._is_terminal else text + "\n")
        self._file.flush()
        self._drawn = self._is_terminal

    def close(self) -> None:
        if self._drawn:
            self._file.write("\r\x1b[K")
            self._file.flush()
