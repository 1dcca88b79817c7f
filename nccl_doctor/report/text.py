"""The verdict for a terminal: the answer first, then where each rank is, why, and what to do."""

import os
import shutil
import textwrap
from collections.abc import Iterable, Iterator
from typing import TextIO

from rich.console import Console
from rich.text import Text

from ..model import Attempt, Position, Site, Verdict, name_in_worlds
from ..model.text import plain

MAX_ROWS = 12
MAX_FINDINGS = 4
MAX_CITED = 4
MAX_WORLDS = 4
LABEL = 9
WIDTH = 110
_CAUSES = {
    "code": "; points at the code",
    "machine": "; points at a machine",
    "unknown": "; code or machine: not known",
}
_CONFIDENCES = {"proven": "proven", "likely": "likely", "unknown": "unconfirmed"}
_SITES = {"now": "Where", "diverged": "Since", "thread": "Thread", "worker": "Worker"}
_STYLES = {"culprit": "bold red", "suspect": "yellow", "other": ""}
_Ranks = dict[int | None, list[int]]
"""Ranks by their world."""


def show(verdict: Verdict, file: TextIO, more: str = "") -> None:
    width = min(shutil.get_terminal_size().columns, WIDTH) if file.isatty() else WIDTH
    Console(file=file, soft_wrap=True, highlight=False).print(render(verdict, more, max(width, 40)))


def is_well(verdict: Verdict) -> bool:
    return verdict.kind == "healthy" and not (verdict.warnings or verdict.stragglers)


def render(verdict: Verdict, more: str = "", width: int = WIDTH) -> Text:
    lines = [Text(plain(verdict.summary), style="bold green" if is_well(verdict) else "bold")]
    if verdict.positions:
        lines += [Text(), *_table(verdict.positions)]
    if not is_well(verdict):
        lines.append(Text())
    lines += [Text.assemble((label, "bold"), line) for label, line in wrapped(entries(verdict), width)]
    if verdict.kind != "healthy":
        rule = "".join(f"  [rule: {finding.rule}]" for finding in verdict.findings[:1] if finding.rule)
        lines.append(Text.assemble(("Verdict".ljust(LABEL), "bold"), classified(verdict), (rule, "dim")))
    if verdict.attempts:
        lines += [Text(), *_attempts(verdict.attempts)]
    if more:
        lines.append(Text.assemble(("More".ljust(LABEL), "bold"), plain(more)))
    return Text("\n").join(lines)


def wrapped(labelled: Iterable[tuple[str, str]], width: int = WIDTH) -> Iterator[tuple[str, str]]:
    """The lines of each text, beside a column that has its label in the first."""
    for label, body in labelled:
        lines = textwrap.wrap(plain(body), width - LABEL, break_on_hyphens=False, break_long_words=False)
        yield from (((f"{label} " if number == 0 else "").ljust(LABEL), line) for number, line in enumerate(lines))


def classified(verdict: Verdict, with_cause: bool = True) -> str:
    if verdict.kind == "healthy":
        return verdict.kind
    fault = "failure" if verdict.kind == "rank-died" else "hang"
    cause = _CAUSES[verdict.cause] if with_cause else ""
    return f"{verdict.kind} ({fault} {_CONFIDENCES[verdict.confidence]}, blame {verdict.blame}){cause}"


def entries(verdict: Verdict) -> list[tuple[str, str]]:
    """What follows the summary, each with its label. Some may be empty."""
    found = [("Why", verdict.why), ("Fix", verdict.fix)]
    # A finding that names ranks of several worlds is there once for each.
    findings = list({(finding.summary, finding.why): finding for finding in verdict.findings}.values())
    for other in findings[1:MAX_FINDINGS]:
        found.append(("Also", other.summary if other.why == verdict.why else f"{other.summary} {other.why}"))
    if len(findings) > MAX_FINDINGS:
        found.append(("Also", f"{len(findings) - MAX_FINDINGS} more findings are in verdict.json."))
    found += [("Slow", sentence) for sentence in stragglers(verdict)] + _worlds(verdict)
    found += [("Lead", f"{lead.text} [{os.path.basename(str(lead.evidence[0]))}]") for lead in verdict.leads]
    if cited := [citation for finding in verdict.findings[:1] for citation in finding.evidence]:
        found.append(("Evidence", ", ".join(map(str, cited[:MAX_CITED]))))
    return [*found, *(("Warning", text) for text in verdict.warnings), *(("Note", text) for text in verdict.notes)]


def stragglers(verdict: Verdict) -> list[str]:
    found = [one.why[:1].upper() + one.why[1:] for one in verdict.stragglers[:MAX_FINDINGS]]
    more = len(verdict.stragglers) - len(found)
    return [*found, f"{more} more are in verdict.json."] if more else found


def _worlds(verdict: Verdict) -> list[tuple[str, str]]:
    """Of many worlds, those with a rank to blame are shown."""
    named = {finding.world for finding in verdict.findings}
    shown = sorted(verdict.worlds, key=lambda world: world.number not in named)[:MAX_WORLDS]
    found = [(f"World {world.number}", f"{world.description}.") for world in verdict.worlds if world in shown]
    more = len(verdict.worlds) - len(shown)
    return [*found, ("Worlds", f"{more} more are in verdict.json.")] if more else found


def places(verdict: Verdict) -> list[tuple[str, str, str]]:
    """The verdict's sites, merged by line: a label, the place with its ranks, and the source with its phase."""
    alike: dict[tuple[str, str, str], _Ranks] = {}
    # A rank's first `diverged` site is where it first went wrong. A second is only the call that it then hung in.
    for site in _first_of_each_role(verdict.sites):
        source = f"{site.source}  [{site.phase}]" if site.phase else site.source
        alike.setdefault((_SITES[site.role], place(site), source), {}).setdefault(site.world, []).append(site.rank)
    several = len({(site.world, site.rank) for site in verdict.sites}) > 1
    return [
        (label, f"{where} ({name_in_worlds(ranks)})" if several else where, source)
        for (label, where, source), ranks in alike.items()
    ]


def _first_of_each_role(sites: list[Site]) -> list[Site]:
    first: dict[tuple[int | None, int, str], Site] = {}
    for site in sites:
        first.setdefault((site.world, site.rank, site.role), site)
    return list(first.values())


def _attempts(attempts: list[Attempt]) -> list[Text]:
    chosen = next(attempt for attempt in attempts if attempt.chosen)
    lines = [Text(f"This is attempt {chosen.number} of {len(attempts)}. Choose another with --attempt N.", "bold")]
    shown = [attempt for attempt in attempts if attempt.chosen or attempt.number > len(attempts) - MAX_ROWS]
    for attempt in shown:
        mark = "*" if attempt.chosen else " "
        lines.append(Text(plain(f"{mark} {attempt.number:<3} {attempt.kind:<19}  {attempt.name}")))
    return lines


def _table(positions: list[Position]) -> list[Text]:
    alike: dict[object, tuple[Position, _Ranks]] = {}
    for at, p in enumerate(positions):  # Worlds that do the same share a row.
        key = (p.role, p.doing, p.file, p.line, p.phase) if p.world else at
        alike.setdefault(key, (p, {}))[1].setdefault(p.world, []).extend(p.ranks)
    merged = list(alike.values())
    shown = merged if len(merged) <= MAX_ROWS else merged[: MAX_ROWS - 1]
    rows = [(name_in_worlds(ranks), plain(p.doing), plain(place(p)), plain(p.source)) for p, ranks in shown]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = []
    for (position, _), (ranks, doing, where, source) in zip(shown, rows, strict=True):
        line = Text.assemble(
            "  ",
            (ranks.ljust(widths[0]), _STYLES[position.role]),
            f"  {doing.ljust(widths[1])}  ",
            (where.ljust(widths[2]), "cyan"),
            f"  {source}",
            (f"  [{plain(position.phase)}]" if position.phase else "", "dim"),
        )
        line.rstrip()
        lines.append(line)
    rest = merged[len(shown) :]
    if rest:
        count = sum(len(own) for _, ranks in rest for own in ranks.values())
        lines.append(Text(f"  and {count} more ranks in {len(rest)} other states", style="dim"))
    return lines


def place(position: Position | Site) -> str:
    return "" if position.file is None else f"{os.path.basename(position.file)}:{position.line}"
