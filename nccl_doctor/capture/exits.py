"""Learns when and how a process ends, although it is not our child."""

import contextlib
import fcntl
import os
import struct
import time
from typing import NamedTuple

# Linux 6.15 and later keep the exit status for whoever holds a pidfd.
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_PIDFD_INFO = struct.Struct("<Q52xi")


class ProcStat(NamedTuple):
    state: str
    parent: int
    cpu: float
    started: int
    exit_code: int


def proc_stat(pid: int) -> ProcStat | None:
    """The main thread's line in /proc. Reading it takes no lock that a stuck process could hold."""
    try:
        with open(f"/proc/{pid}/task/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        cpu = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
        exit_code = int(fields[49]) if len(fields) > 49 else -1
        return ProcStat(fields[0].decode(), int(fields[1]), cpu, int(fields[19]), exit_code)
    except (OSError, IndexError, ValueError):
        return None


class ExitWatch:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.state = "S"
        self.ended: float | None = None
        self.status: int | None = None
        self.pidfd: int | None = None
        with contextlib.suppress(OSError, AttributeError):
            self.pidfd = os.pidfd_open(pid)
        first = proc_stat(pid)
        self._started = first and first.started

    def poll(self) -> None:
        if self.ended is not None:
            return
        stat = proc_stat(self.pid)
        if stat is not None and stat.started != self._started:
            stat = None
        if stat is not None and stat.state not in "ZX":
            self.state = stat.state
            return
        self.ended = time.monotonic()
        code = stat.exit_code if stat is not None else self._code_from_pidfd()
        if code >= 0:
            with contextlib.suppress(ValueError):
                self.status = os.waitstatus_to_exitcode(code)
        if self.pidfd is not None:
            os.close(self.pidfd)
            self.pidfd = None

    def _code_from_pidfd(self) -> int:
        if self.pidfd is not None:
            with contextlib.suppress(OSError):
                asked = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
                mask, code = _PIDFD_INFO.unpack(fcntl.ioctl(self.pidfd, _PIDFD_GET_INFO, asked))
                if mask & _PIDFD_INFO_EXIT:
                    return int(code)
        return -1
