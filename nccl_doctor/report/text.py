"""The verdict for a terminal: the answer first, then who stands where, why, and what to do."""

import os
import re
import shutil
import textwrap
from typing import TextIO

from rich.console import Console
from rich.text import Text

from ..model import Attempt, Position, Verdict, name_ranks

MAX_ROWS = 12
MAX_FINDINGS = 4
MAX_CITED = 4
LABEL = 9
WIDTH = 110
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_CAUSES = {
    "code": "; points at the code",
    "machine": "; points at a machine",
    "unknown": "; code or machine: not known",
}
_STYLES = {"culprit": "bold red", "suspect": "yellow", "other": ""}


def plain(text: str) -> str:
    """Text that came from a job must not steer the terminal."""
    return _CONTROL.sub(" ", text)


def show(verdict: Verdict, file: TextIO, more: str = "") -> None:
    width = min(shutil.get_terminal_size().columns, WIDTH) if file.isatty() else WIDTH
    Console(file=file, soft_wrap=True, highlight=False).print(render(verdict, more, max(width, 40)))


def render(verdict: Verdict, more: str = "", width: int = WIDTH) -> Text:
    is_well = verdict.kind == "healthy" and not verdict.warnings
    lines = [Text(plain(verdict.summary), style="bold green" if is_well else "bold")]
    if verdict.positions:
        lines += [Text(), *_table(verdict.positions)]
    if not is_well:
        lines.append(Text())
    entries = [("Why", verdict.why), ("Fix", verdict.fix)]
    for finding in verdict.findings[1:MAX_FINDINGS]:
        entries.append(("Also", f"{finding.summary} {finding.why * (finding.why != verdict.why)}"))
    if len(verdict.findings) > MAX_FINDINGS:
        entries.append(("Also", f"{len(verdict.findings) - MAX_FINDINGS} more findings are in verdict.json."))
    if cited := [citation for finding in verdict.findings[:1] for citation in finding.evidence]:
        entries.append(("Evidence", ", ".join(map(str, cited[:MAX_CITED]))))
    entries += [("Warning", warning) for warning in verdict.warnings]
    entries += [("Note", note) for note in verdict.notes]
    for label, body in entries:
        for number, line in enumerate(
            textwrap.wrap(plain(body), width - LABEL, break_on_hyphens=False, break_long_words=False)
        ):
            lines.append(Text.assemble(((label if number == 0 else "").ljust(LABEL), "bold"), line))
    if verdict.kind != "healthy":
        lines.append(
            Text.assemble(
                ("Verdict".ljust(LABEL), "bold"), f"{verdict.kind} ({verdict.confidence}){_CAUSES[verdict.cause]}"
            )
        )
    if verdict.attempts:
        lines += [Text(), *_attempts(verdict.attempts)]
    if more:
        lines.append(Text.assemble(("More".ljust(LABEL), "bold"), plain(more)))
    return Text("\n").join(lines)


def _attempts(attempts: list[Attempt]) -> list[Text]:
    chosen = next(attempt for attempt in attempts if attempt.chosen)
    lines = [Text(f"This is attempt {chosen.number} of {len(attempts)}. Choose another with --attempt N.", "bold")]
    shown = [attempt for attempt in attempts if attempt.chosen or attempt.number > len(attempts) - MAX_ROWS]
    for attempt in shown:
        mark = "*" if attempt.chosen else " "
        lines.append(Text(plain(f"{mark} {attempt.number:<3} {attempt.kind:<19}  {attempt.name}")))
    return lines


def _table(positions: list[Position]) -> list[Text]:
    shown = positions if len(positions) <= MAX_ROWS else positions[: MAX_ROWS - 1]
    rows = [(name_ranks(p.ranks), plain(p.doing), plain(_place(p)), plain(p.source)) for p in shown]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = []
    for position, (ranks, doing, place, source) in zip(shown, rows, strict=True):
        line = Text.assemble(
            "  ",
            (ranks.ljust(widths[0]), _STYLES[position.role]),
            f"  {doing.ljust(widths[1])}  ",
            (place.ljust(widths[2]), "cyan"),
            f"  {source}",
            (f"  [{plain(position.phase)}]" if position.phase else "", "dim"),
        )
        line.rstrip()
        lines.append(line)
    rest = positions[len(shown) :]
    if rest:
        count = sum(len(position.ranks) for position in rest)
        lines.append(Text(f"  and {count} more ranks in {len(rest)} other states", style="dim"))
    return lines


def _place(position: Position) -> str:
    return "" if position.file is None else f"{os.path.basename(position.file)}:{position.line}"
