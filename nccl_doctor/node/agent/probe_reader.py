"""Reads the files that one process's probe writes. `probe.layout` describes them and defines their terms."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import operator
import os
import signal
import time
from pathlib import Path
from typing import Any

from .. import source_lines
from ..probe import backends, layout
from . import procs
from .exits import ExitWatch
from .history import RawCall
from .ray_facts import RayFacts
from .stream_waits import Joins
from .watchdog_errors import Stderr

# A longer gap between ticks means that the agent itself was not running, as when the whole node was suspended.
MAX_TICK = 2.0
MAX_EVENTS = 16
FRESH = 1.5


class Probed:
    """What the agent knows of one process that has the probe."""

    def __init__(self, journal: Path) -> None:
        self.stem = journal.with_suffix("")
        self.name = self.stem.name
        self._journal, self._ring, self._status = (
            f"{self.stem}{it}" for it in (layout.JOURNAL, layout.RING, layout.STATUS)
        )
        self._status_read = (0, 0, 0)
        self.pid = int(self.name.partition("-")[0])
        self.exit = ExitWatch(self.pid, int(self.name.rpartition("-")[2]))
        self._stderr = Stderr(self.pid)
        self.hello: dict[str, Any] = {}
        self.ray = RayFacts(self.stem, self.pid)
        self.join: dict[str, Any] | None = None
        self.gathering: dict[str, Any] | None = None
        self.groups: dict[int, dict[str, Any]] = {}
        self.values: dict[str, dict[int, Any]] = {"signature": {}, "path": {}, "error": {}, "place": {}}
        self.events: list[dict[str, Any]] = []
        self.loaders: dict[int, int] = {}
        self.cell_names: dict[str, str] = {}
        self.pickled: dict[str, str] = {}
        self.stops: list[tuple[str, int, int]] = []
        self._transitions: list[tuple[list[int], int]] = []
        self.status: dict[str, Any] = {}
        self.timeout: float | None = None
        self.calls = self.steps = self.backwards = 0
        self.polled = 0.0
        self.marks: dict[int, int] = {}
        self.quiet: dict[int, float] = {}
        self.version = ""
        self.gpus = procs.only_gpu(procs.environment(self.pid))
        self._gaps = self._offset = 0
        # Each thread's mark as the probe wrote it. The values in `marks` also change when the GPU finishes work.
        self._own: dict[int, int] = {}
        self._completed: dict[tuple[int, str], int] = {}
        self._completions = 0
        self._completed_ago = math.inf
        self._ticked = time.monotonic()

    @property
    def alive(self) -> bool:
        return self.exit.ended is None

    @property
    def has_crashed(self) -> bool:
        return any(event["fact"] == "crash" for event in self.events)

    @property
    def has_failed(self) -> bool:
        """The process crashed, or ended before its program did and not on request."""
        if self.alive or any(event["fact"] == "finished" for event in self.events):
            return self.has_crashed
        return self.exit.status not in (0, -signal.SIGTERM, -signal.SIGINT)

    @property
    def is_over(self) -> bool:
        """The Python program has ended. The process may take a while longer to exit."""
        return not self.alive or any(event["fact"] == "finished" for event in self.events)

    @property
    def is_under_way(self) -> bool:
        """The rank is past its first collective, which shows that every rank has started."""
        return self.calls > len(self.groups) + 1

    @property
    def is_responsive(self) -> bool:
        """Whether the probe's thread ran a moment ago or, if the process has ended, a moment before that."""
        polled: float = self.polled or self.status.get("polled", 0.0)
        return (self.exit.ended or time.monotonic()) - polled < FRESH

    @property
    def gaps(self) -> list[str]:
        return [name for bit, name in enumerate(layout.GAPS) if self._gaps >> bit & 1]

    def tick(self, may_have_ended: bool = True) -> None:
        """Updates what is known of the process.

        This is the agent's whole cost on a healthy job, so it reads as little as possible of a rank that has moved.
        """
        if not self.alive:
            return
        marks = {} if may_have_ended else self._read_header()
        if not marks or not marks.items().isdisjoint(self._own.items()):
            self.exit.poll()
            self._read_status()
            marks = self._read_header()
        else:
            self.exit.state = "S"
        self._read_journal()
        if not self.alive and self.join and self.exit.status in (None, -signal.SIGABRT) and not self.has_crashed:
            self._note_device_error(self._stderr.device_errors().get(self.join["rank"], ""))
        marks = {layout.MAIN_THREAD: 1} if self.gathering else marks
        now = time.monotonic()
        passed, self._ticked = min(now - self._ticked, MAX_TICK), now
        self.quiet = {
            thread: min(self.quiet[thread] + passed, self._completed_ago) if self._own.get(thread) == mark else 0.0
            for thread, mark in marks.items()
        }
        self._own, self._completed_ago = marks, math.inf
        self.marks = {thread: mark + self._completions for thread, mark in marks.items()}

    def _note_device_error(self, message: str) -> None:
        if message:
            errors = self.values["error"]
            errors[len(errors) + 1] = [{"type": "RuntimeError", "message": message, "frames": []}]
            self.events.append({"fact": "crash", "time": self.exit.ended, "error": len(errors)})

    def remove_files(self) -> None:
        for suffix in (
            layout.JOURNAL,
            layout.RING,
            layout.STATUS,
            layout.HELD,
            layout.SAVED,
            layout.METHODS,
            layout.TIMING,
        ):
            with contextlib.suppress(OSError):
                self.stem.with_suffix(suffix).unlink()

    def read_calls(self) -> list[RawCall]:
        """The calls in the ring, and the older ones kept beside it, oldest first."""
        data = self._read_ring(layout.RING_AT, layout.TRANSITIONS_AT - layout.RING_AT)
        for _ in range(3):  # Read until two reads agree, since they cannot then contain a half-written record.
            previous, data = data, self._read_ring(layout.RING_AT, layout.TRANSITIONS_AT - layout.RING_AT)
            if data == previous:
                break
        # A call made since the last tick must not seem to have been pending for as long as its thread was quiet before.
        self.quiet.update(
            (thread, 0.0) for thread, mark in self._read_header().items() if self._own.get(thread) != mark
        )
        self._read_journal()
        joins = Joins(self._read_ring(layout.JOINS_AT, layout.SPLITS_AT - layout.JOINS_AT))
        signatures = self.values["signature"]
        # Pinned records come last in the file, so they replace any older copy of the same call.
        rows = {row[0]: row for row in layout.RECORD.iter_unpack(data) if row[0]}
        return [_call(row, joins) for _, row in sorted(rows.items()) if row[layout.SIGNATURE] in signatures]

    def read_splits(self) -> bytes:
        return self._read_ring(layout.SPLITS_AT, layout.SIZE - layout.SPLITS_AT)

    def read_transitions(self) -> list[list[int]]:
        """The fields of each `rundir.schema.StoredTurn`. Empty if the probe ran out of room and lost some."""
        data = self._read_ring(layout.TRANSITIONS_AT, len(self._transitions) * layout.FIELD.size)
        if not data or len(self._transitions) >= layout.TRANSITION_SLOTS:
            return []
        counts = layout.FIELD.iter_unpack(data)
        return [[*row, *next(counts), visits] for row, visits in self._transitions]

    def _read_ring(self, offset: int, size: int) -> bytes:
        try:
            descriptor = os.open(self._ring, os.O_RDONLY)
        except OSError:
            return b""
        try:
            data = os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)
        return data if len(data) == size else b""

    def _read_header(self) -> dict[int, int]:
        data = self._read_ring(0, layout.RING_AT)
        if not data:
            return {}
        self.calls, self.steps, self.backwards, self.polled, self._gaps = layout.HEADER.unpack_from(data)
        marks = itertools.takewhile(operator.itemgetter(1), layout.MARK.iter_unpack(data[layout.MARKS_AT :]))
        return dict(marks)

    def _read_status(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            found = os.stat(self._status)
            if (found.st_ino, found.st_mtime_ns, found.st_size) == self._status_read:
                return
            with open(self._status, "rb") as file:
                self.status = json.load(file)
            self._status_read = found.st_ino, found.st_mtime_ns, found.st_size
        # On NCCL, a rank may make no calls while its GPU works through queued ones. That counts as progress too.
        for counters in self.status.get("counters", ()):
            key, rules = (counters["group"], counters["backend"]), backends.rules(counters["backend"])
            if rules.is_nccl and self._completed.get(key) != counters["completed"]:
                self._completed[key] = counters["completed"]
                self._completions += 1
                self._completed_ago = min(self._completed_ago, rules.lag)

    def _read_journal(self) -> None:
        with contextlib.suppress(OSError):
            if os.stat(self._journal).st_size == self._offset:
                return
            with open(self._journal, "rb") as file:
                file.seek(self._offset)
                data = file.read()
            whole = data[: data.rfind(b"\n") + 1]
            self._offset += len(whole)
            for line in filter(None, whole.splitlines()):
                with contextlib.suppress(ValueError, KeyError):
                    self._learn(json.loads(line))

    def _learn(self, entry: dict[str, Any]) -> None:
        """Applies one line of the journal."""
        fact = entry["fact"]
        if fact == "hello":
            self.hello = entry
        elif fact == "join":
            self.join = entry
        elif fact == "ray":
            self.ray.learn(entry)
        elif fact == "version":
            self.version = entry["text"]
        elif fact == "device":
            self.gpus += entry["names"]
        elif fact in ("gather", "gathered"):
            self.gathering = entry if fact == "gather" else None
        elif fact in ("group", "timeout"):
            self._learn_group(entry)
        elif fact in ("value", "stop", "turn", "loader", "cell", "pickled"):
            self._add_to_table(entry)
        else:
            self.events = [*self.events[-MAX_EVENTS:], entry]

    def _learn_group(self, entry: dict[str, Any]) -> None:
        if entry["fact"] == "group":
            self.groups[entry["number"]] = entry
            seconds = entry["timeout"]
        else:
            seconds = self.groups[entry["group"]]["timeout"] = entry["seconds"]
        if seconds:
            self.timeout = min(seconds, self.timeout or seconds)

    def _add_to_table(self, entry: dict[str, Any]) -> None:
        fact = entry["fact"]
        if fact == "value":
            self.values[entry["sort"]][entry["number"]] = entry["value"]
        elif fact == "stop":
            self.stops.append((entry["name"], entry["signature"], entry["path"]))
        elif fact == "cell":
            source_lines.add_cell(entry["file"], entry["lines"])
            self.cell_names[entry["file"]] = entry["name"]
        elif fact == "pickled":
            self.pickled[entry["function"]] = entry["file"]
        elif fact == "turn":
            self._transitions.append((entry["row"], entry["visits"]))
        else:
            self.loaders[entry["path"]] = entry["batches"]


def _call(row: tuple[int, ...], joins: Joins) -> RawCall:
    fields: list[Any] = list(row)
    for at in (layout.CALLED_AT, layout.ENDED_AT):
        fields[at] /= 1e9
    fields[layout.STATE], fields[layout.WAIT] = layout.STATES[row[layout.STATE]], layout.WAITS[row[layout.WAIT]]
    fields[layout.WAIT_NUMBER] = joins.after(row[layout.WAITED_ON], row[layout.WAIT_NUMBER])
    return RawCall(*fields)
