"""Reads this node's processes from /proc, since psutil may not be installed. Anything unreadable comes back empty."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

_HELPERS = ("multiprocessing.resource_tracker", "compile_worker", "_nccl_doctor_probe")


class ProcStat(NamedTuple):
    state: str
    parent: int
    cpu: float
    started: int
    exit_code: int

    @property
    def age(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.started / os.sysconf("SC_CLK_TCK")


def proc_stat(pid: int, all_threads: bool = False, task: int = 0) -> ProcStat | None:
    """The `stat` line of the process's main thread, or of `task`.

    With `all_threads`, the CPU time is that of the whole process. Reading it takes no lock that
    a stuck process could be holding.
    """
    try:
        fields = read(pid, "stat" if all_threads else f"task/{task or pid}/stat").rpartition(")")[2].split()
        cpu = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
        exit_code = int(fields[49]) if len(fields) > 49 else -1
        return ProcStat(fields[0], int(fields[1]), cpu, int(fields[19]), exit_code)
    except (IndexError, ValueError):
        return None


def is_running(pid: int) -> bool:
    stat = proc_stat(pid)
    return stat is not None and stat.state not in "ZX"


def read(pid: int, name: str) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return os.fsdecode(file.read())
    return ""


def link(pid: int, name: str) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/{name}")
    return ""


def listed(pid: int, name: str) -> list[str]:
    with contextlib.suppress(OSError):
        return os.listdir(f"/proc/{pid}/{name}")
    return []


def environment(pid: int) -> dict[str, str]:
    """The environment that the process started with. Later changes do not show."""
    pairs = (entry.partition("=") for entry in read(pid, "environ").split("\0"))
    return {name: value for name, found, value in pairs if found}


def only_gpu(environment: Mapping[str, str]) -> list[str]:
    """The UUID of a process's GPU, if its environment lets it see only that one."""
    visible = environment.get("CUDA_VISIBLE_DEVICES", "")
    return [visible] if visible.startswith("GPU-") and len(visible) == 40 else []


def arguments(pid: int) -> list[str]:
    return read(pid, "cmdline").split("\0")[:-1]


def is_python(pid: int) -> bool:
    """Whether this is a Python process, other than a helper of multiprocessing, torch.compile or nccl-doctor."""
    return "python" in os.path.basename(link(pid, "exe")) and not any(name in read(pid, "cmdline") for name in _HELPERS)


def is_on_this_host(pid: int) -> bool:
    """False for a process in a container that has its own host name."""
    return link(pid, "ns/uts") == link(os.getpid(), "ns/uts")


def has_torch(pid: int) -> bool:
    return "libtorch_python" in read(pid, "maps")


class Tree:
    """All processes at one moment.

    For a process in state D (uninterruptible sleep), reading anything beyond `stats` can block.
    """

    def __init__(self) -> None:
        pids = [int(name) for name in os.listdir("/proc") if name.isdecimal()]
        self.stats = {pid: stat for pid in pids if (stat := proc_stat(pid)) and stat.state not in "ZX"}
        self._children: dict[int, list[int]] = {}
        for pid, stat in self.stats.items():
            self._children.setdefault(stat.parent, []).append(pid)

    def descendants(self, pid: int, short_of: Collection[int] = ()) -> list[int]:
        found = [child for child in self._children.get(pid, ()) if child not in short_of]
        for parent in found:
            found += [child for child in self._children.get(parent, ()) if child not in short_of]
        return found
