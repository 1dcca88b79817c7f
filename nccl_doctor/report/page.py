"""The findings as one HTML page, with no script and nothing to fetch."""

from collections import Counter
from collections.abc import Iterator
from importlib.resources import files
from itertools import groupby, islice

from ..evidence.excerpts import Excerpts
from ..model import Verdict
from ..views import Mark, Survey
from ..views.rank_details import last_lines
from ..views.stack_classes import Line, StackClass, folded
from . import pictures, step_picture, text
from .pictures import safe

MAX_ROWS, MAX_GROUPS, MAX_STACKS, MAX_LOGS, MAX_NODES = 24, 3, 6, 2, 16
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def render(survey: Survey, excerpts: Excerpts) -> str:
    verdict = survey.verdict
    steps = [*step_picture.section(survey.graph.job.outcome.timing)]
    sections = [*_waiting(survey), *_operations(survey), *_ranks(survey)]
    sections += [*_nodes(survey), *_stacks(survey, excerpts), *_logs(survey, excerpts)]
    sections = [*_header(verdict), *(steps + sections if verdict.kind == "healthy" else sections + steps)]
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>nccl-doctor: {safe(verdict.summary)}</title>"
        f"<style>{files(__package__).joinpath('page.css').read_text()}</style></head>\n<body><main>\n"
        + "\n".join(sections)
        + "\n</main></body></html>\n"
    )


def _header(verdict: Verdict) -> Iterator[str]:
    mark = "culprit" if verdict.culprits else "running" if text.is_well(verdict) else "suspect"
    yield f'<header class="{mark}"><div class="kind">{safe(text.classified(verdict))}</div>'
    yield f"<h1>{safe(verdict.summary)}</h1><dl>"
    for label, place, source in text.places(verdict)[:4]:
        yield f"<dt>{label}</dt><dd>{safe(place)} &nbsp;<code>{safe(source)}</code></dd>"
    yield from (f"<dt>{label}</dt><dd>{safe(body)}</dd>" for label, body in text.entries(verdict) if body)
    for attempt in verdict.attempts[-MAX_ROWS:]:
        chosen = " (this one)" if attempt.chosen else ""
        yield f"<dt>Attempt {attempt.number}</dt><dd>{safe(attempt.summary)}{chosen}</dd>"
    yield "</dl></header>"


def _waiting(survey: Survey) -> Iterator[str]:
    if any(rank_set.needs for rank_set in survey.waiting.sets):
        yield '<h2>Who waits for whom</h2><p class="faint">An arrow leads to the ranks that are waited for.</p>'
        yield pictures.wait_graph(survey)


def _operations(survey: Survey) -> Iterator[str]:
    ranks = survey.blamed[:MAX_GROUPS] or [rank for rank in [survey.first_rank] if rank is not None]
    keys = dict.fromkeys(key for rank in ranks for key in survey.alignments.channels(rank)[:MAX_GROUPS])
    found = [aligned for aligned in map(survey.alignments.of, keys) if aligned.numbers]
    shown = [aligned for aligned in found if aligned.diverged][:MAX_GROUPS] or found[:1]
    if shown:
        yield '<h2>Operations, side by side</h2><p class="faint">✓ finished, … unfinished.</p>'
    for aligned in shown:
        yield f"<h3>{safe(aligned.title)}</h3><p>{safe(aligned.remark)}</p>{pictures.aligned(aligned)}"


def _ranks(survey: Survey) -> Iterator[str]:
    if not survey.marks:
        return
    counts = Counter(survey.marks.values())
    legend = (
        f'<span class="{m.css_class}"><b>{safe(m.value)}</b> {counts[m]:,} {m.label}</span>' for m in Mark if counts[m]
    )
    yield f'<h2>Ranks, by node</h2><p class="legend">{"".join(legend)}</p><div class="map">'
    longest = max(len(host) for host, _ in survey.nodes)
    # Nodes with a rank to blame come first, so that they are in sight.
    for host, ranks in sorted(survey.nodes, key=lambda node: not any(survey.marks[r].is_blamed for r in node[1])):
        runs = ((mark, list(run)) for mark, run in groupby(ranks, survey.marks.__getitem__))
        cells = (
            f'<b class="{m.css_class}" title="{survey.say.ranks(run)}">{safe(m.value * len(run))}</b>'
            for m, run in runs
        )
        yield f'<div><span class="faint">{safe(host.rjust(longest))} </span>{"".join(cells)}</div>'
    yield "</div><p></p><table>"
    positions = survey.rows
    for position in positions[:MAX_ROWS]:
        mark, phase = survey.marks[position.ranks[0]], f" [{position.phase}]" if position.phase else ""
        yield (
            f'<tr class="{mark.css_class}"><td class="name">{safe(mark.value)} {survey.say.ranks(position.ranks)}</td>'
            f'<td>{safe(position.doing)}</td><td class="code">{safe(text.place(position))} {safe(position.source)}'
            f'<span class="faint">{safe(phase)}</span></td></tr>'
        )
    if rest := positions[MAX_ROWS:]:
        more = sum(len(position.ranks) for position in rest)
        yield f'<tr><td colspan="3" class="faint">and {more} more ranks in {len(rest)} other states</td></tr>'
    yield "</table>"


def _nodes(survey: Survey) -> Iterator[str]:
    states = survey.node_states
    if states:
        yield "<h2>GPUs and ports, by node</h2>"
    for state in states[:MAX_NODES]:
        yield f"<details{' open' * (state.is_faulty or len(states) == 1)}><summary>{safe(state.name)} "
        yield f'<span class="faint">{safe(state.summary)}</span></summary><table>'
        for row in state.rows:
            yield (
                f'<tr class="{"culprit" * row.is_fault}"><td class="name">{safe(row.name)}</td>'
                f"<td>{safe(row.users)}</td><td>{safe(row.state)}</td></tr>"
            )
        yield "</table></details>"
    if rest := states[MAX_NODES:]:
        faulty = sum(state.is_faulty for state in rest)
        yield f'<p class="faint">and {len(rest):,} more nodes, of which {faulty:,} have a fault</p>'


def _stacks(survey: Survey, excerpts: Excerpts) -> Iterator[str]:
    classes = survey.stacks.classes
    if classes:
        ordered = dict.fromkeys(filter(None, (classes[0], survey.stacks.beside(classes[0]), *classes)))
        yield '<h2>Stacks</h2><p class="faint">Ranks with the same stack share a box. The innermost call is first.</p>'
        yield f'<div class="stacks">{"".join(_stack(found, excerpts) for found in islice(ordered, MAX_STACKS))}</div>'


def _stack(found: StackClass, excerpts: Excerpts) -> str:
    def frames(lines: list[Line]) -> str:
        return "\n".join(
            f"<b>{safe(line.text)}</b>  {safe(line.place)}" if line.frame else f'<i class="faint">{safe(line.text)}</i>'
            for line in lines
        )

    frame = found.place
    source = [
        f"<mark>{number:>5} ▶ {safe(line)}</mark>" if frame and number == frame.line else f"{number:>5}   {safe(line)}"
        for number, line in (excerpts.source(frame) if frame else {}).items()
    ]
    listing = "\n".join(source)
    return (
        f'<div class="stack {found.mark.css_class}"><h3 class="name">{safe(found.mark.value)} {found.name} '
        f'<span class="faint">{safe(found.origin)}</span></h3><pre>{frames(folded(found.frames))}</pre>'
        f"<pre>{listing}</pre><details><summary>All frames</summary>"
        f"<pre>{frames(folded(found.frames, unfold=True))}</pre></details></div>"
    )


def _logs(survey: Survey, excerpts: Excerpts) -> Iterator[str]:
    for rank in survey.blamed[:MAX_LOGS]:
        if lines := "\n".join(map(safe, last_lines(survey.graph, excerpts, rank))):
            yield f"<h2>Last log lines of {survey.say.rank(rank)}</h2><pre>{lines}</pre>"
