"""How evidence gets from the nodes to the leader, as the launcher sees it: by a shared directory, or by the link."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import msgspec

from ...node.rundir_paths import RunDir
from ..console import Console
from ..job import Children
from .settings import Settings

STOP_TIMEOUT = 4.0
RESTART_EVERY = 5.0
# Unlike `-m`, this imports nothing from the job's working directory.
_MAIN = f"""
import sys
sys.path[0] = {str(Path(__file__).parents[3])!a}
try:
    from {__package__}.link_process import main
except ImportError as error:
    print(f"nccl-doctor: the link is off: pyzmq cannot be imported ({{error}}).", file=sys.stderr)
else:
    main()
"""


class Transport(Protocol):
    @property
    def pids(self) -> set[int]:
        """Its processes, which are not the job's."""

    def poll(self) -> None:
        """Starts it, or keeps it going. This never waits."""

    def stop(self) -> None:
        """Delivers what is left, within a few seconds. This never touches the run directory."""


class SharedDirectory:
    """Every node writes to the leader's run directory by itself, so nothing has to be carried."""

    @property
    def pids(self) -> set[int]:
        return set()

    def poll(self) -> None:
        pass

    def stop(self) -> None:
        pass


class Link:
    """Keeps a link process running."""

    def __init__(self, settings: Settings, run: RunDir, children: Children, console: Console) -> None:
        self._settings = settings
        self._run = run
        self._children = children
        self._console = console
        self._process: subprocess.Popen[bytes] | None = None
        self._start_at = 0.0

    @property
    def pids(self) -> set[int]:
        return set() if self._process is None or self._process.returncode is not None else {self._process.pid}

    def poll(self) -> None:
        """A process that exits with status 0 has given up or is not needed. One that dies otherwise is replaced."""
        if (self._process is None or self._children.status(self._process)) and time.monotonic() >= self._start_at:
            self._start_at = time.monotonic() + RESTART_EVERY
            self._close_pipe()
            try:
                self._start()
            except OSError as error:
                self._console.say_once(f"cannot start the link: {error.strerror}. The job is not affected.")

    def stop(self) -> None:
        self._close_pipe()
        deadline = time.monotonic() + STOP_TIMEOUT
        while self._process is not None and self._children.status(self._process) is None:
            if time.monotonic() >= deadline:
                self._process.kill()
                break
            time.sleep(0.02)

    def _start(self) -> None:
        command = [sys.executable, "-c", _MAIN, str(self._run.path)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
        )
        self._children.status(self._process)
        assert self._process.stdin is not None
        os.write(self._process.stdin.fileno(), msgspec.json.encode(self._settings) + b"\n")

    def _close_pipe(self) -> None:
        if self._process is not None and self._process.stdin is not None:
            with suppress(OSError):
                self._process.stdin.close()
