"""Fetches text to show beside a verdict: the source around a line, and a rank's last log lines."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..model import Frame, Process, printable
from ..node.rundir_paths import RunDir
from ..node.source_lines import MAX_SOURCE
from ..node.truncate import cut
from .bundles import Carried
from .exports.detect import decoder_for
from .exports.streams import Export
from .files.archives import Source
from .files.inventory import Inventory
from .files.limits import MIB, Unreadable
from .files.walk import STDIN, sources
from .flight_recorder.decode import is_dump

AROUND = 4
LOG_LINES = 40
MAX_WIDTH = 400
TAIL = 4 * MIB
MIN_TAIL = MIB // 16

_ANY_PREFIX = re.compile(r"\[rank ?\d+\]|\bRank \d+\]|:\d+:\d+ \[\d+\] ")


class Excerpts:
    def __init__(self, files: list[tuple[Path, int]], run: RunDir | None = None, carried: Carried | None = None):
        self._files = [(path, size) for path, size in files if path != STDIN and size]
        self._run = run
        self._carried = carried
        self._exports: dict[str, list[list[str]]] = {}

    def source(self, frame: Frame) -> dict[int, str]:
        """The source lines around a frame, by line number. Only the frame's line if the file is missing or changed."""
        window = range(max(1, frame.line - AROUND), frame.line + AROUND + 1)
        known = self._carried.sources.get(frame.file, {}) if self._carried is not None else _read(frame.file)
        text = known.get(frame.line, "").strip()
        # Run directories before format 3 cut a long line in the middle of a word.
        if frame.source and frame.source in (cut(text, MAX_SOURCE), text[:MAX_SOURCE]):
            return {number: known[number] for number in window if number in known}
        return {frame.line: frame.source} if frame.source else {}

    def last_lines(self, process: Process, own_files: Iterable[str], shared_files: Iterable[str]) -> list[str]:
        """A rank's last log lines: any line of `own_files`, and the lines of `shared_files` that have its prefix."""
        if self._carried is not None:
            return self._carried.logs.get(-1 if process.rank is None else process.rank, [])
        own, found = set(own_files), []
        wanted = own | set(shared_files)
        holders = [(p, size) for p, size in self._files if any(name.startswith(printable(str(p))) for name in wanted)]
        if self._run is not None:
            logs = list(self._node_logs(self._run, process))
            own.update(printable(str(path)) for path in logs if path.parent.name == "nccl")
            wanted.update(printable(str(path)) for path in logs)
            holders += [(path, path.stat().st_size) for path in logs]
        prefix = _prefix_of(process)
        for source in sources(holders, Inventory()):
            if source.name in wanted and not is_dump(source.stream.head):
                tails = self._tails(source)
                for tail in tails:
                    is_own = source.name in own if len(tails) == 1 else _is_only_of(prefix, tail)
                    found += [line for line in tail if is_own or prefix.search(line)]
        return [cut(line, MAX_WIDTH) for line in found[-LOG_LINES:]]

    def _tails(self, source: Source) -> list[list[str]]:
        """The last lines of each log in the file. An export has to be decoded from its start, so its lines are kept."""
        if source.name not in self._exports:
            try:
                decoder = decoder_for(source.stream.head)
            except Unreadable:
                return []
            if decoder is None:
                return [_tail(source, TAIL)]
            export = Export(source.name, source.stream, decoder)
            size = max(TAIL // max(len(export), 1), MIN_TAIL)
            self._exports[source.name] = [_tail(Source(*log), size) for log in export.logs()]
        return self._exports[source.name]

    def _node_logs(self, run: RunDir, process: Process) -> Iterator[Path]:
        for node in run.node_dirs():
            if node.path.name.partition("+")[0] == process.host:
                yield from sorted(node.nccl.glob(f"*.{process.pid}.log"))
                yield from sorted(path for path in node.logs.rglob("*") if path.is_file())


def _read(file: str) -> dict[int, str]:
    with suppress(OSError, ValueError):
        if file.endswith(".py") and os.path.isfile(file) and os.path.getsize(file) < 2 * MIB:
            lines = Path(file).read_text(errors="replace").split("\n")
            return {number: cut(line.expandtabs(4), MAX_WIDTH) for number, line in enumerate(lines, 1)}
    return {}


def _prefix_of(process: Process) -> re.Pattern[str]:
    """Matches the prefixes that torch, `srun --label` and NCCL put on this process's lines."""
    prefixes = [rf"\[rank ?{process.rank}\]", rf"\bRank {process.rank}\]", rf"^\s*{process.rank}: (?!\[rank)"]
    if process.world:  # A rank's number does not show which world printed the line.
        prefixes = ["(?!)"]
    if process.host and process.pid:
        prefixes.append(rf"{re.escape(process.host.partition('.')[0])}:{process.pid}:")
    return re.compile("|".join(prefixes))


def _is_only_of(prefix: re.Pattern[str], lines: list[str]) -> bool:
    """Whether the lines show this process and no other."""
    marked = [line for line in lines if _ANY_PREFIX.search(line)]
    return bool(marked) and all(map(prefix.search, marked))


def _tail(source: Source, kept: int) -> list[str]:
    data, is_cut = b"", False
    with suppress(Unreadable, OSError):
        if source.path is not None and (size := source.path.stat().st_size) > kept:
            source.stream.skip(size - kept)
            is_cut = True
        while part := source.stream.read(TAIL):
            is_cut = is_cut or len(data) + len(part) > kept
            data = (data + part)[-kept:]
    lines = data.decode(errors="replace").splitlines()
    if is_cut:
        lines = lines[1:]  # The first line is incomplete.
    return [line for line in lines if line.strip()]
