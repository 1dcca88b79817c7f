"""What the agent knows of a process's part in a Ray job, from the probe's files and from the raylet's log."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..probe import layout

LOG_TAIL = 1 << 20
_KILLING = "worker(s), kill details:"
_USAGE = re.compile(r"([\d.]+)GB (?:used )?/ ([\d.]+)GB")
_STORED = ("role", "kind", "name", "id", "is_threaded", "is_trainer", "left")


class Thread(NamedTuple):
    ident: int
    """Its id in Python and py-spy."""
    task: int
    """Its id in /proc."""


class RayFacts:
    def __init__(self, stem: Path, pid: int) -> None:
        self._path = stem.with_suffix(layout.METHODS)
        self._pid = pid
        self.facts: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._called: list[str] = []
        self._out_of_memory = ""

    def learn(self, entry: dict[str, Any]) -> None:
        if "method" in entry:
            self._names[entry["number"]] = entry["method"]
        elif "called" in entry:
            self._called.append(entry["called"])
        elif "has_left" in entry:
            self.facts.update(entry, left=entry["time"] if entry["has_left"] else None)
        else:
            self.facts.update(entry)

    @property
    def has_called(self) -> bool:
        return bool(self._called)

    def main_thread(self) -> Thread | None:
        """The thread that is recorded as an actor's main thread. See `probe.ray_methods`."""
        words = self._words()
        return Thread(words[layout.MAIN_IDENT], words[layout.MAIN_TASK]) if words and words[layout.MAIN_TASK] else None

    def record(self, has_ended: bool) -> dict[str, Any] | None:
        """The fields of a `rundir.schema.StoredRay`."""
        if "role" not in self.facts:
            return None
        if has_ended and not self._out_of_memory and self.facts.get("logs"):
            self._out_of_memory = killed_for_memory(self.facts["logs"], self._pid)
        stored = {name: self.facts[name] for name in _STORED if name in self.facts}
        stored.update(called=self._called, out_of_memory=self._out_of_memory)
        if words := self._words():
            stored.update(
                is_idle=not words[layout.RUNNING] and not self.facts.get("has_generators"),
                method=self._names.get(words[layout.METHOD], ""),
                raised=words[layout.RAISED],
                raised_at=words[layout.RAISED_AT] / 1e9,
                counts={name: words[layout.COUNTS + number] for number, name in self._names.items()},
            )
        return stored

    def _words(self) -> memoryview | None:
        with contextlib.suppress(OSError):
            if self.facts and len(data := self._path.read_bytes()) == layout.METHODS_SIZE:
                return memoryview(data).cast("Q")
        return None


def killed_for_memory(logs: str, pid: int) -> str:
    """If the raylet's memory monitor killed this process: how much of the node's memory was in use."""
    for details in _tail(os.path.join(logs, "raylet.out")).split(_KILLING)[1:]:
        if re.search(rf"^Selected to kill: .*\bpid={pid}\b", details, re.MULTILINE):
            usage = _USAGE.search(details.partition("\n")[0])
            return f"{usage[1]} of {usage[2]} GB" if usage else "too much"
    return ""


def _tail(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - LOG_TAIL))
        return file.read(LOG_TAIL).decode(errors="replace")
    return ""
