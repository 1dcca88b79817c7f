"""Finds the stretches of a log that may hold evidence, without looking at the rest line by line."""

import codecs
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind

from ..encodings import wide_encoding
from ..files.streams import HEAD, Stream
from ..limits import MAX_LINE, MIB, Unreadable

CHUNK = 1 << 18
BEFORE = 2048
AFTER = 8192
OPENING = 20_000

# A search for up to 64 words uses vector instructions, and is several times as fast as that for all keywords.
# Away from the ends of a file and from other evidence, only keywords near one of these are looked for.
ALARMS = (
    "NCCL", "opCount", "Error", "error:", "Exception", "Traceback", 'File "', "Fatal", "what():", "NVRM", "Xid",
    "(idle)", "(active", "owns_gil", "short_filename", "exitcode", "signal", "StepId", "CANCELLED", "STEPD", "Killed",
    "oom_kill", "oom-kill", "OOMKilled", "erminat", "return code", "spawned", "restart worker", "Process name",
    "ollective", "Barrier", "Timed out", "stuck", "/replica:", "launched ", "Job summary", "managed by", "considered",
    "has failed", "by peer", "Segmentation", "timed out", "mpirun", "rendezvous", "socket",
)  # fmt: skip


class Stretch(NamedTuple):
    line: int
    """The number of its first line."""
    text: str
    follows: bool
    """Nothing lies between the previous stretch and this one."""


class Keywords:
    def __init__(self, reach: Mapping[str, int]) -> None:
        """`reach` says how many bytes after each keyword may belong to its message.

        A keyword with none counts only in a file's opening lines.
        """
        self.reach = list(reach.values())
        words = [word.encode() for word in reach]
        self.automaton = BytesAhoCorasick(words, MatchKind.LeftmostFirst, Implementation.DFA)
        self.alarms = BytesAhoCorasick([word.encode() for word in ALARMS], MatchKind.LeftmostFirst, Implementation.DFA)


class Scan:
    def __init__(self, stream: Stream, keywords: Keywords) -> None:
        self._stream = stream
        self._keywords = keywords
        self.lines = 1
        self.fault = ""
        """Why not all of the file was read."""

    def __iter__(self) -> Iterator[Stretch]:
        carried = b""  # What has not been given out, and may yet be needed.
        owed = 0
        follows = False
        alert = True
        for chunk, is_last in self._chunks():
            alert = alert or self.lines <= OPENING
            if not alert and owed <= 0 and len(chunk) == CHUNK and (keep := self._quiet_until(carried, chunk)):
                self.lines += _newlines(carried) + _newlines(chunk) - _newlines(chunk[keep:])
                carried, follows = chunk[keep:], False
                continue
            data = carried + chunk
            whole = len(data) if is_last else self._whole_lines(data)
            counted = 0
            spans, owed = self._spans(data, whole, owed)
            alert = bool(spans) or len(chunk) < CHUNK
            for start, end in spans:
                self.lines += _newlines(data[counted:start])
                yield Stretch(self.lines, data[start:end].decode(errors="replace"), follows and start == 0)
                self.lines += _newlines(data[start:end])
                counted = end
            follows = counted == whole and (bool(spans) or follows)
            keep = max(counted, _line_start(data, whole - BEFORE, whole - 2 * BEFORE))
            carried = data[keep:]
            self.lines += _newlines(data[counted:keep])

    def _quiet_until(self, carried: bytes, chunk: bytes) -> int:
        """Where a chunk without evidence stops being of no use; 0 if it may have some, or ends in a long line."""
        alarms = self._keywords.alarms.find_matches_as_indexes(chunk)
        near = [chunk[max(at - BEFORE, 0) : at + BEFORE] for _, at, _ in alarms] if len(alarms) < 48 else [chunk]
        if any(map(self._keywords.automaton.find_matches_as_indexes, (*near, carried + chunk[:64]))):
            return 0
        return chunk.rfind(b"\n", CHUNK - 4 * BEFORE, CHUNK - BEFORE) + 1

    def _whole_lines(self, data: bytes) -> int:
        end = data.rfind(b"\n") + 1
        if len(data) - end > BEFORE:  # Progress bars end in a carriage return.
            end = max(end, data.rfind(b"\r", end, len(data) - 1) + 1)
        if len(data) - end <= MAX_LINE:
            return end
        number = self.lines + _newlines(data)
        self.fault = self.fault or f"has a line, {number}, that is longer than {MAX_LINE // MIB} MiB, the limit"
        return len(data) - BEFORE

    def _spans(self, data: bytes, whole: int, owed: int) -> tuple[list[tuple[int, int]], int]:
        reach = self._keywords.reach
        is_short = len(self._stream.head) < HEAD
        if is_short and self._keywords.alarms.find_matches_as_indexes(data.replace("\xa0".encode(), b" ")):
            owed = HEAD * 2  # A short file is read whole, since wrapping may have split its only keyword.
        spans = [[0, owed]] if owed > 0 else []
        for keyword, start, end in self._keywords.automaton.find_matches_as_indexes(data):
            if start >= whole:
                break
            if not reach[keyword] and self.lines > OPENING:
                continue
            if spans and start - BEFORE <= spans[-1][1]:
                spans[-1][1] = max(spans[-1][1], end + reach[keyword])
            else:
                spans.append([start - BEFORE, end + reach[keyword]])
        found: list[tuple[int, int]] = []
        for start, end in spans:
            end = data.find(b"\n", end, whole) + 1 or whole
            start = _line_start(data, start, start - MAX_LINE)
            if found and start <= found[-1][1]:
                start = found.pop()[0]
            found.append((start, end))
        return [span for span in found if span[0] < span[1]], spans[-1][1] - whole if spans else 0

    def _chunks(self) -> Iterator[tuple[bytes, bool]]:
        encoding = wide_encoding(self._stream.head)
        decoder = codecs.getincrementaldecoder(encoding)(errors="replace") if encoding else None
        try:
            while chunk := self._stream.read(CHUNK):
                yield decoder.decode(chunk).encode() if decoder else chunk, False
        except Unreadable as error:
            self.fault = str(error)
        yield b"", True


def _line_start(data: bytes, position: int, floor: int) -> int:
    return data.rfind(b"\n", max(floor, 0), max(position, 0)) + 1 or max(floor, 0)


def _newlines(data: bytes) -> int:
    # replace() looks with memchr, and is more than twice as fast as count().
    return len(data) - len(data.replace(b"\n", b""))
