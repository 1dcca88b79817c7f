"""The page's picture of a job's steps: a bar for how each rank spends one, and its waiting over time."""

from collections.abc import Iterator, Sequence

from ..model.timing import Timing
from ..views import timing as view
from .pictures import safe

MAX_ROWS = 32


def section(timing: Timing | None) -> Iterator[str]:
    if timing is None or not timing.ranks:
        return
    tables = view.tables(timing)
    legend = (f'<span><i class="part {part.key}"></i> {part.label}</span>' for part in view.parts(tables))
    yield f"<h2>Where a step's time goes</h2><p>{view.headline(timing)}</p>"
    yield f'<p class="legend">{"".join(legend)}</p><table class="steps">'
    for table in tables:
        yield f"<tr><th>{table.title}</th><th>Waits</th><th>A step</th><th>Waiting, over {view.span(timing)}</th></tr>"
        yield from map(_row, table.rows[:MAX_ROWS])
        if rest := table.rows[MAX_ROWS:]:
            yield f'<tr><td colspan="4" class="faint">and {len(rest)} more</td></tr>'
    yield "</table>"


def _row(row: view.Row) -> str:
    parts = (
        f'<i class="part {part.key}" style="flex:{share:.3f}" title="{part.label}: {share:.0%}"></i>'
        for part, share in row.shares
    )
    name = f'<td class="name suspect">{safe(row.name)} (slow)' if row.is_straggler else f"<td>{safe(row.name)}"
    return (
        f'<tr>{name}</td><td>{row.waited:.0%}</td><td><div class="bar">{"".join(parts)}</div></td>'
        f"<td>{_history(row.history)}</td></tr>"
    )


def _history(history: Sequence[int | None]) -> str:
    columns = "".join(f"M{at} 100v-{value}h1V100z" for at, value in enumerate(history) if value)
    return (
        f'<svg class="history" viewBox="0 0 {max(len(history), 1)} 100" preserveAspectRatio="none" role="img" '
        f'aria-label="waiting over time"><path d="{columns}"/></svg>'
    )
