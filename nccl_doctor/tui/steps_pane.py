"""The seventh tab: how each rank spends a step, and how much it has waited over time."""

from collections.abc import Iterator

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Static

from ..model.timing import Timing
from ..views import timing as view
from .pane import Pane
from .session import Session
from .styles import BLUE, GREEN, GREY, PLACE, PURPLE, RED, YELLOW, lines, said

MAX_NAME = 24
_LEVELS = "▁▂▃▄▅▆▇█"
_COLOURS = {"loader": YELLOW, "forward": GREEN, "backward": BLUE, "optimizer": PURPLE, "code": PLACE, "waiting": GREY}


class StepsPane(Pane):
    _timing: Timing | None = None

    def compose(self) -> ComposeResult:
        with VerticalScroll():
            yield Static(id="steps-table")

    def show(self, session: Session, rank: int | None) -> None:
        self._timing = session.survey.graph.job.outcome.timing
        self._fill()

    def on_resize(self) -> None:
        self._fill()

    def _fill(self) -> None:
        timing = self._timing
        text = _told(timing, self.app.size.width - 4) if timing and timing.ranks else [said((view.NO_TIMING, GREY))]
        self.query_one(Static).update(lines(text))


def _told(timing: Timing, width: int) -> Iterator[Text]:
    tables = view.tables(timing)
    names = min(max(len(text) for t in tables for text in (t.title, *(row.name for row in t.rows))), MAX_NAME)
    bar = min(max((width - names - 12) // 2, 8), 50)
    columns = max(width - names - 12 - bar, 8)
    yield said(view.headline(timing))
    yield said(*(piece for p in view.parts(tables) for piece in ((p.letter, _style(p)), (f" {p.label}  ", GREY))))
    for table in tables:
        yield said()
        yield said((f"  {table.title:<{names}} Waits  {'A step':<{bar}}  Waiting, over {view.span(timing)}", "bold"))
        for row in table.rows:
            name = row.name if len(row.name) <= names else row.name[: names - 1] + "…"
            marked = (f"! {name:<{names}}", f"bold {YELLOW}") if row.is_straggler else (f"  {name:<{names}}", "")
            history = "".join(_level(value) for value in view.squeezed(row.history, columns))
            yield said(marked, f" {row.waited:>5.0%}  ", *_bar(row, bar), "  ", (history, BLUE))


def _bar(row: view.Row, width: int) -> Iterator[tuple[str, str]]:
    total, sum_so_far, drawn = sum(share for _, share in row.shares), 0.0, 0
    for part, share in row.shares:
        sum_so_far += share
        before, drawn = drawn, round(width * sum_so_far / total)
        yield part.letter * (drawn - before), _style(part)


def _level(percent: int | None) -> str:
    return " " if percent is None else _LEVELS[min(max(percent, 0) * len(_LEVELS) // 100, len(_LEVELS) - 1)]


def _style(part: view.Part) -> str:
    return _COLOURS.get(part.key, RED)
