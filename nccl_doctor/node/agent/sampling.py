"""Samples the stacks of several processes at once. If py-spy fails, it uses the stacks that the probe recorded."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from ..probe import layout
from . import procs, spy
from .probe_reader import Probed

_THREAD = re.compile(r"^Thread 0x([0-9a-f]+) .*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class RawSample(NamedTuple):
    time: float
    state: str
    cpu: float
    calls: int
    stacks: list[spy.RawStack]


class Sampler:
    def __init__(self, program: str | None) -> None:
        self._spy = program
        self._pool = ThreadPoolExecutor(max_workers=16)
        self.problem = ""

    def try_spy(self, pid: int) -> Future[list[spy.RawStack]]:
        return self._pool.submit(spy.dump, self._spy, pid)

    def sample(self, targets: dict[int, Probed | None], meanwhile: Callable[[], None]) -> dict[int, RawSample]:
        """Takes one sample of each pid that still exists. `meanwhile` is called repeatedly until all are done."""
        futures = {pid: self._pool.submit(self._sample, pid, probed) for pid, probed in targets.items()}
        while not all(future.done() for future in futures.values()):
            meanwhile()
        return {pid: sample for pid, future in futures.items() if (sample := future.result())}

    def _sample(self, pid: int, probed: Probed | None) -> RawSample | None:
        # XLA computes and compiles on its own threads while the main thread sleeps, so count all threads' CPU time.
        stat = procs.proc_stat(pid, all_threads=bool(probed and probed.join and "framework" in probed.join))
        if stat is None or stat.state in "ZX":
            return None
        acting = probed.ray.main_thread() if probed else None
        stat = (acting and procs.proc_stat(pid, task=acting.task)) or stat
        taken, calls = time.monotonic(), probed.calls if probed else 0
        try:
            stacks = spy.dump(self._spy, pid)
        except spy.SpyError as error:
            # The process is exiting. Its previous sample is more useful.
            if stat.state != "D" and not procs.arguments(pid):
                return None
            stacks = []
            if probed is not None and probed.alive:
                stacks = _from_status_file(probed) if probed.is_responsive else _from_faulthandler(probed, stat.state)
                self.problem = str(error) if probed.join and not probed.is_over else self.problem
        if acting is not None:
            stacks = [stack._replace(is_main=stack.ident == acting.ident) for stack in stacks]
        return RawSample(taken, stat.state, stat.cpu, calls, stacks)


def _from_status_file(probed: Probed) -> list[spy.RawStack]:
    return [
        spy.RawStack(int(ident), int(ident) == probed.hello.get("main_thread"), False, frames)
        for ident, frames in probed.status.get("stacks", {}).items()
    ]


def _from_faulthandler(probed: Probed, state: str) -> list[spy.RawStack]:
    """The stacks that faulthandler dumped because the GIL was held. See `probe.gil_stacks`.

    faulthandler does not say which thread holds the GIL. A thread that waits for the GIL sleeps, so the main thread is
    the holder if it is running.
    """
    text = ""
    with contextlib.suppress(OSError):
        text = probed.stem.with_suffix(layout.HELD).read_text(errors="replace")
    threads = {
        int(ident, 16): [(_unescaped(file), int(line), _unescaped(name)) for file, line, name in _FRAME.findall(body)]
        for ident, body in _THREAD.findall(text)
        if "/probe/poller.py" not in body
    }
    main: int = probed.hello.get("main_thread", 0)
    candidates = [main] if state == "R" else [ident for ident in threads if ident != main] or [main]
    return [spy.RawStack(ident, ident == main, candidates == [ident], [*frames]) for ident, frames in threads.items()]


def _unescaped(text: str) -> str:
    return re.sub(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4}))", lambda found: chr(int(found[1] or found[2], 16)), text)
