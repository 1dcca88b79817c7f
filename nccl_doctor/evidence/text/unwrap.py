"""Undoes what a terminal did to lines: colour codes, carriage returns and wrapping."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from .prefixes import starts_record
from .scan import Stretch

MIN_WIDTH = 40
MAX_WIDTH = 400
USUAL_WIDTHS = (80, 100, 120, 132)
MAX_PIECES = 200
CONTEXT = 64
"""Lines kept back, since the last may go on in the next stretch, and the others show the width."""

Numbered = tuple[int, str]

_ESCAPES = re.compile(r"\x1b\[[0-9;?]{0,32}[ -/]?[@-~]|\x1b\][^\x07\x1b\n]{0,256}(?:\x07|\x1b\\)|\x1b[()][A-Z0-9]")
_NOISE = re.compile("[\0\x07\x08\ufeff]+")
_DIGITS = re.compile(r"\d+")


def logical_lines(stretches: Iterable[Stretch]) -> Iterator[Numbered | None]:
    """Each line with the number that it starts on. None stands for a part of the file that was passed over."""
    held: list[Numbered] = []
    for stretch in stretches:
        if not stretch.follows:
            yield from _rejoin(held)[0]
            yield None
            held = []
        held += _physical(stretch)
        if len(held) > 4 * CONTEXT:
            lines, starts = _rejoin(held)
            yield from lines[:-CONTEXT]
            held = held[starts[-CONTEXT:][0] :]
    yield from _rejoin(held)[0]


def _physical(stretch: Stretch) -> list[Numbered]:
    text = _ESCAPES.sub("", stretch.text) if "\x1b" in stretch.text else stretch.text
    text = _NOISE.sub("", text) if any(mark in text for mark in "\0\x07\x08\ufeff") else text
    lines = list(enumerate(text.removesuffix("\n").split("\n"), stretch.line))
    if "\r" not in text:
        return lines
    return [(number, part) for number, line in lines for part in line.rstrip("\r").split("\r")]


def _rejoin(lines: list[Numbered]) -> tuple[list[Numbered], Sequence[int]]:
    """The lines made whole, and where in `lines` each starts."""
    glue = _breaks([text for _, text in lines])
    if not glue:
        return lines, range(len(lines))
    joined: list[Numbered] = []
    starts: list[int] = []
    for at, (number, text) in enumerate(lines):
        if at - 1 in glue and at - starts[-1] < MAX_PIECES:
            joined[-1] = (joined[-1][0], joined[-1][1] + glue[at - 1] + text)
        else:
            joined.append((number, text))
            starts.append(at)
    return joined, starts


def _breaks(texts: list[str]) -> dict[int, str]:
    """The lines that go on in the next one, each with what was lost at the break."""
    lengths = sorted(map(len, texts))
    if len(texts) < 2 or lengths[len(lengths) * 9 // 10] > MAX_WIDTH:
        return {}
    near = max(MIN_WIDTH // 4, lengths[len(lengths) * 9 // 10] // 8)
    open_ended = [
        at
        for at, text in enumerate(texts[:-1])
        if len(text) >= near and texts[at + 1] and not text.endswith("   ") and not starts_record(texts[at + 1])
    ]
    widths = Counter(len(texts[at]) for at in open_ended)
    width = max((w for w, n in widths.items() if n > 1 or w in USUAL_WIDTHS), default=0)
    if width < MIN_WIDTH or sum(length > width + 8 for length in lengths) * 10 > len(lengths):
        return {}
    exact = {at for at in open_ended if len(texts[at]) == width}
    by_word = {
        at
        for at in open_ended
        if at not in exact and len(texts[at]) + len(texts[at + 1].split(" ", 1)[0]) >= width - 8 * (width < lengths[-1])
    }
    # Lines that merely have one length are followed by lines that begin as others do.
    full = exact | by_word
    starts = {_shape(text) for at, text in enumerate(texts) if at - 1 not in full and len(text) >= 8}
    exact, by_word = ({at for at in found if _shape(texts[at + 1]) not in starts} for found in (exact, by_word))
    stripped = {at for at in by_word if len(texts[at]) == width - 1}
    if len(by_word - stripped) > len(exact):
        return {at: " " * (" " in texts[at] and not texts[at].endswith(" ")) for at in exact | by_word}
    return dict.fromkeys(exact, "") | dict.fromkeys(stripped if exact else (), " ")


def _shape(text: str) -> str:
    return _DIGITS.sub("0", text[:32])[:12]
