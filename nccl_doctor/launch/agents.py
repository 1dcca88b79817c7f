"""The launcher's end of its exchange with the node agents, all of it through the run directory."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from .. import rundir
from ..rundir import Heartbeat, Request, RunDir
from .watchdog import Picture

GONE_AFTER = 15.0


class Agents:
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._requests = 0
        self._beats: dict[str, Heartbeat] = {}
        self._heard_at: dict[str, float] = {}
        self._warning_offsets: dict[str, int] = {}
        self._started = time.monotonic()

    def refresh(self) -> None:
        for node in self._run.node_dirs():
            beat = rundir.peek(node.heartbeat, Heartbeat)
            if beat is not None and beat != self._beats.get(node.path.name):
                self._beats[node.path.name] = beat
                self._heard_at[node.path.name] = time.monotonic()  # Our clock: theirs may differ.

    def _present(self) -> dict[str, Heartbeat]:
        now = time.monotonic()
        return {node: beat for node, beat in self._beats.items() if now - self._heard_at[node] < GONE_AFTER}

    @property
    def all_gone(self) -> bool:
        return not self._present() and time.monotonic() - self._started > GONE_AFTER

    @property
    def ranks_alive(self) -> int:
        return sum(beat.alive for beat in self._present().values())

    def picture(self) -> Picture:
        return Picture.of(self._present().items())

    def ask(
        self, action: Literal["look", "glance", "close"], timeout: float, give_up: Callable[[], bool] = bool
    ) -> bool:
        """Have every agent act, and wait until they have. False if that was not seen to happen."""
        self._requests += 1
        try:
            rundir.write(self._run.request, Request(self._requests, action))
        except OSError:
            return False
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and not give_up() and not self.all_gone:
            time.sleep(0.03)
            self.refresh()
            present = self._present()
            if present and all(beat.answered >= self._requests for beat in present.values()):
                return True
        return False

    def new_warnings(self) -> list[str]:
        """NCCL's WARN lines since the last call."""
        lines: list[str] = []
        for name in self._beats:
            with suppress(OSError), open(self._run.node(name).warnings, "rb") as file:
                offset = file.seek(self._warning_offsets.get(name, 0))
                data = file.read()
                whole = data[: data.rfind(b"\n") + 1]
                self._warning_offsets[name] = offset + len(whole)
                lines += whole.decode(errors="replace").splitlines()
        return lines
