"""Takes samples of ranks, their workers, and processes that should have become ranks."""

import contextlib
import os
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

from ..probe.node import IDENTITY
from . import spy
from .exits import proc_stat
from .probed import Probed

MAX_WORKERS = 16  # Per rank.
_HELPERS = ("multiprocessing.resource_tracker", "compile_worker")


class RawSample(NamedTuple):
    time: float
    state: str
    cpu: float
    calls: int
    stacks: list[spy.RawStack]


class Stranger(NamedTuple):
    """A Python process of the job that has not imported torch."""

    pid: int
    parent: int
    started: float
    environment: dict[str, str]
    cwd: str


class Sampler:
    def __init__(self) -> None:
        self._spy = spy.find()
        self._pool = ThreadPoolExecutor(max_workers=16)
        self.problem = ""

    def sample(self, targets: dict[int, Probed | None], meanwhile: Callable[[], None]) -> dict[int, RawSample]:
        """One sample of each pid that still exists. `meanwhile` is called until they are all taken."""
        futures = {pid: self._pool.submit(self._sample, pid, probed) for pid, probed in targets.items()}
        while not all(future.done() for future in futures.values()):
            meanwhile()
        return {pid: sample for pid, future in futures.items() if (sample := future.result())}

    def _sample(self, pid: int, probed: Probed | None) -> RawSample | None:
        stat = proc_stat(pid)
        if stat is None or stat.state in "ZX":
            return None
        taken, calls = time.monotonic(), probed.calls if probed else 0
        try:
            stacks = spy.dump(self._spy, pid)
        except spy.SpyError as error:
            stacks = []
            if probed is not None and probed.join and probed.alive:
                stacks = _own_stacks(probed)
                self.problem = str(error)
        return RawSample(taken, stat.state, stat.cpu, calls, stacks)


def _own_stacks(probed: Probed) -> list[spy.RawStack]:
    if not is_responsive(probed):
        return []
    return [
        spy.RawStack(int(ident), int(ident) == probed.hello.get("main_thread"), False, frames)
        for ident, frames in probed.status.get("stacks", {}).items()
    ]


def is_responsive(probed: Probed) -> bool:
    """Whether the probe's thread published its status a moment ago, or a moment before the process ended."""
    return (probed.exit.ended or time.monotonic()) - probed.polled < 1.5


def _is_python(process: psutil.Process) -> bool:
    command = " ".join(process.cmdline())
    return "python" in os.path.basename(process.exe()) and not any(name in command for name in _HELPERS)


class Family:
    """The processes around the ranks. Ones in D state are passed over: reading their details can block."""

    def __init__(self) -> None:
        self._stats = {pid: stat for pid in psutil.pids() if (stat := proc_stat(pid))}
        self._children: dict[int, list[int]] = {}
        for pid, stat in self._stats.items():
            self._children.setdefault(stat.parent, []).append(pid)

    def workers(self, pid: int, ranks: Collection[int]) -> list[int]:
        found = []
        pending = list(self._children.get(pid, ()))
        for child in pending:
            if child not in ranks:
                pending += self._children.get(child, ())
                with contextlib.suppress(psutil.Error):
                    if self._stats[child].state == "D" or _is_python(psutil.Process(child)):
                        found.append(child)
        return found[:MAX_WORKERS]

    def strangers(self, marker: tuple[str, str], known: Collection[int]) -> list[Stranger]:
        found = []
        for pid, stat in self._stats.items():
            if pid in known or pid == os.getpid() or stat.state == "D":
                continue
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                environment = process.environ()
                if environment.get(marker[0]) == marker[1] and _is_python(process):
                    identity = {name: environment[name] for name in IDENTITY if name in environment}
                    started = time.monotonic() - (time.time() - process.create_time())
                    found.append(Stranger(pid, stat.parent, started, identity, process.cwd()))
        return found
