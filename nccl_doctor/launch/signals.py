"""Signals that are sent to the launcher and meant for the job."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from typing import NamedTuple

from ..capture.procs import is_running

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
PASSING = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)  # Schedulers warn with these.


class Received(NamedTuple):
    number: signal.Signals
    reached_job: bool
    """It went to the whole process group, as Ctrl-C does, so passing it on would deliver it twice."""


class Signals:
    def __init__(self) -> None:
        self._pending: list[signal.Signals] = []
        self._witness: subprocess.Popen[bytes] | None = None
        for number in (*ENDING, *PASSING):
            if signal.getsignal(number) != signal.SIG_IGN:  # Under nohup the job ignores it too.
                signal.signal(number, lambda number, _: self._pending.append(signal.Signals(number)))
        self._start_witness()

    @property
    def pids(self) -> set[int]:
        return set() if self._witness is None else {self._witness.pid}

    def pending(self) -> bool:
        return bool(self._pending)

    def take(self) -> Received | None:
        try:
            number = self._pending.pop(0)
        except IndexError:
            return None
        time.sleep(0.05)  # For the witness to die.
        reached = self._witness is not None and not is_running(self._witness.pid)
        if reached:
            self.close()
            self._start_witness()
        return Received(number, reached)

    def close(self) -> None:
        if self._witness is not None:
            self._witness.communicate()
            self._witness = None

    def _start_witness(self) -> None:
        """A signal does not say whether it went to the group. An idle member of the group dies if it did."""
        with suppress(OSError):
            self._witness = subprocess.Popen(
                ["/bin/sh", "-c", "ulimit -c 0; read -r _"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=os.sep,
            )
