"""Tells the user when the link is down and why, without a line for each attempt or for each node that starts late."""

import time

from ..console import Console
from .settings import Address

PATIENCE = 10.0


class Notices:
    def __init__(self, address: Address, console: Console) -> None:
        self._address = address
        self._console = console
        self._up_at = time.monotonic()
        self._said: set[str] = set()
        self.has_been_up = False

    def up(self) -> None:
        if self._said:
            self._console.say(f"the link at {self._address} is up.")
        self._up_at, self._said, self.has_been_up = time.monotonic(), set(), True

    def down(self, reason: str, at_once: bool = False) -> None:
        if reason not in self._said and (at_once or time.monotonic() - self._up_at >= PATIENCE):
            state = "is lost" if self.has_been_up else "is not up yet"
            meanwhile = (
                "" if self._said else " The job runs on, this node reports what it sees, and the link is retried."
            )
            self._console.say(f"the link at {self._address} {state}: {reason}.{meanwhile}")
            self._said.add(reason)
