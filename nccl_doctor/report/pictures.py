"""The wait-for graph and the aligned operations, as SVG. Colours come from the page's style sheet."""

from html import escape
from itertools import pairwise

from ..model.text import plain
from ..views import Survey
from ..views.alignment import UNRECORDED, Alignment
from ..views.waiting import RankSet

WIDTH, MAX_BOX, HIGH, GAP, RISE = 1090, 440, 66, 18, 46
ACROSS, MAX_LAYERS = 4, 8
CHARACTER = 7.3  # The width of one, at the pictures' font size.


def safe(text: str) -> str:
    """Text from a job stays text."""
    return escape(plain(text))


def _text(x: float, y: float, text: str, width: float, style: str = "") -> str:
    room = int(width / CHARACTER)
    shown = text if len(text) <= room else text[: room - 1] + "…"
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{style}"><title>{safe(text)}</title>{safe(shown)}</text>'


def _svg(width: float, height: float, label: str, parts: list[str]) -> str:
    size = f'width="{width:.0f}" height="{height:.0f}" viewBox="0 0 {width:.0f} {height:.0f}"'
    return f'<div class="picture"><svg {size} role="img" aria-label="{safe(label)}">{"".join(parts)}</svg></div>'


def _layers(survey: Survey) -> tuple[list[list[RankSet]], dict[RankSet, RankSet]]:
    """The roots, then those that wait for them, and so on; and the box that stands for each set that has none."""
    waiting = survey.waiting
    cycle = {rank_set for root in waiting.roots[:ACROSS] for rank_set in waiting.chain(root.ranks[0]).sets}
    by_depth: dict[int, list[RankSet]] = {}
    for rank_set in waiting.sets:
        by_depth.setdefault(min(MAX_LAYERS if rank_set.depth is None else rank_set.depth, MAX_LAYERS), []).append(
            rank_set
        )
    layers: list[list[RankSet]] = []
    folded: dict[RankSet, RankSet] = {}
    for _, sets in sorted(by_depth.items()):
        above = {rank_set: at for at, rank_set in enumerate(layers[-1] if layers else ())}
        under = {
            rank_set: min((above.get(other, ACROSS) for other in rank_set.needs), default=ACROSS) for rank_set in sets
        }
        sets.sort(
            key=lambda rank_set: (
                not rank_set.mark.is_blamed,
                rank_set not in cycle,
                under[rank_set],
                -len(rank_set.ranks),
            )
        )
        if len(sets) > ACROSS:
            sets, rest = sets[: ACROSS - 1], sets[ACROSS - 1 :]
            ranks, needs = (
                [r for rank_set in rest for r in rank_set.ranks],
                [n for rank_set in rest for n in rank_set.needs],
            )
            sets.append(RankSet(rest[0].mark, f"in {len(rest)} other places", "", "", rest[0].worlds, ranks, needs))
            folded.update(dict.fromkeys(rest, sets[-1]))
        layers.append(sets)
    return layers, folded


def wait_graph(survey: Survey) -> str:
    layers, folded = _layers(survey)
    box = min(MAX_BOX, (WIDTH - GAP) // max(map(len, layers)) - GAP)
    width = max(map(len, layers)) * (box + GAP) + GAP
    spots = {
        rank_set: (width / 2 + (at - len(layer) / 2) * (box + GAP) + GAP / 2, 26 + row * (HIGH + RISE))
        for row, layer in enumerate(layers)
        for at, rank_set in enumerate(layer)
    }
    parts = [
        '<defs><marker id="head" viewBox="0 0 10 10" refX="9" refY="5" markerWidth="7" markerHeight="7" orient="auto">'
        '<path d="M0 0L10 5L0 10z" class="head"/></marker></defs>'
    ]
    for rank_set, (x, y) in spots.items():
        for other in dict.fromkeys(folded.get(other, other) for other in rank_set.needs):
            # Of the waits that lead away from the root, only its own are drawn: they close the cycle.
            if spots[other][1] == y - HIGH - RISE or (rank_set.depth == 0 and other is not rank_set):
                parts.append(_arrow(box, x, y, *spots[other]))
    for rank_set, (x, y) in spots.items():
        role = f" ({rank_set.mark.label})" if rank_set.mark.is_blamed else ""
        parts += [
            f'<g class="{rank_set.mark.css_class}"><rect x="{x:.0f}" y="{y}" width="{box}" height="{HIGH}" rx="7"/>',
            _text(x + 10, y + 20, f"{rank_set.mark.value} {rank_set.name}{role}", box - 16, "name"),
            _text(x + 10, y + 38, rank_set.doing, box - 16),
            _text(x + 10, y + 55, rank_set.place, box - 16, "faint"),
            "</g>",
        ]
    return _svg(width, 32 + len(layers) * (HIGH + RISE) - RISE, "Who waits for whom", parts)


def _arrow(box: int, x: float, y: float, to_x: float, to_y: float) -> str:
    if to_y < y:
        start, end, bend = (x + box / 2 - 14, y), (to_x + box / 2 - 14 + (x - to_x) / 6, to_y + HIGH), -RISE / 2
        controls = (start[1] + bend, end[1] - bend)
    elif to_y > y:
        start, end = (x + box / 2 + 14, y + HIGH), (to_x + box / 2 + 14, to_y)
        controls = (start[1] + RISE / 2, end[1] - RISE / 2)
    else:
        shift = 20 if to_x > x else -20
        start, end, controls = (x + box / 2 + shift, y), (to_x + box / 2 - 3 * shift, y), (y - 28, y - 28)
    curve = f"M{start[0]:.0f} {start[1]}C{start[0]:.0f} {controls[0]} {end[0]:.0f} {controls[1]} {end[0]:.0f} {end[1]}"
    style = "wait back" if to_y >= y else "wait"
    return f'<path d="{curve}" class="{style}" marker-end="url(#head)"/>'


def aligned(alignment: Alignment) -> str:
    """Time runs down. Each operation's name has a tint of its own, so that a shifted call shows as a broken stripe."""
    left, row = 74, 27
    cells = [cell for column in alignment.columns for cell in column.cells if cell and cell.name]
    tints = {name: at % 5 for at, name in enumerate(dict.fromkeys(cell.name for cell in cells))}
    longest = max((len(f"{cell.name} {cell.arguments}  {cell.place}") for cell in cells), default=0)
    wide = min(max(220, longest * CHARACTER + 44), 500)
    width, y = left + len(alignment.columns) * (wide + 8), 28.0
    parts = [
        f'<g class="{column.mark.css_class}">'
        f"{_text(left + at * (wide + 8) + 8, 18, f'{column.mark.value} {column.name}', wide - 8, 'name')}</g>"
        for at, column in enumerate(alignment.columns)
    ]
    for index, (before, number) in enumerate(pairwise([alignment.numbers[0] - 1, *alignment.numbers])):
        if number > before + 1:
            parts.append(_text(left + 8, y + 15, "⋮", wide, "faint"))
            y += row - 4
        if number == alignment.diverged:
            parts.append(f'<rect x="1" y="{y - 2}" width="{width - 3:.0f}" height="{row}" rx="5" class="diverged"/>')
        pointer = "▶ " if number == alignment.diverged else ""
        parts.append(_text(6, y + 16, pointer + alignment.label(number), left, "faint"))
        for at, column in enumerate(alignment.columns):
            x, cell = left + at * (wide + 8), column.cells[index]
            if cell is None or cell is UNRECORDED:
                parts.append(_text(x + 8, y + 16, "not called" if cell is None else "not on record", wide, "faint"))
                continue
            style = f"tint{tints[cell.name]}" + (" open" if cell.is_open else "")
            parts.append(f'<rect x="{x:.0f}" y="{y}" width="{wide:.0f}" height="{row - 4}" rx="4" class="{style}"/>')
            text = f"{'…' if cell.is_open else '✓'} {cell.name} {cell.arguments}  {cell.place}"
            parts.append(_text(x + 8, y + 16, text, wide - 12))
        y += row
    return _svg(width, y + 2, f"Operations on {alignment.title}", parts)
