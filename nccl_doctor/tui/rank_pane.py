"""The fourth tab: all that is known of the chosen rank."""

from collections.abc import Iterator

from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Static

from ..views import Survey
from ..views.rank_details import details, last_lines
from ..views.stack_classes import folded
from .pane import Pane
from .session import Session
from .styles import GREY, frame_line, lines, marked, said


class RankPane(Pane):
    def compose(self) -> ComposeResult:
        with VerticalScroll():
            yield Static(id="details")
            yield Static(id="log")

    def show(self, session: Session, rank: int | None) -> None:
        self._shown = (session, rank)
        told = said(("The evidence names no rank.", GREY)) if rank is None else lines(_told(session.survey, rank))
        self.query_one("#details", Static).update(told)
        self.query_one("#log", Static).update(said())
        if rank is not None:
            self._read_log(session, rank)

    @work(thread=True, exclusive=True, group="log")
    def _read_log(self, session: Session, rank: int) -> None:
        found = last_lines(session.survey.graph, session.case.excerpts, rank)
        body = [said(f"  {line}") for line in found] or [said(("  The evidence has none of this rank's.", GREY))]
        log = lines([said(), said(("Last log lines", "bold")), *body])
        if self._shown == (session, rank):
            self.app.call_from_thread(lambda: self.query_one("#log", Static).update(log))


def _told(survey: Survey, rank: int) -> Iterator[Text]:
    found, position = details(survey.say, rank), survey.positions.get(rank)
    yield marked(survey.marks[rank], survey.say.rank(rank)) + said(f"  {position.doing}" if position else "")
    yield from (said((f"  {label:<11}", GREY), text) for label, text in found.facts)
    for name, frames in found.stacks:
        yield said()
        yield said((name, "bold"))
        for line in folded(frames):
            yield said("  ") + frame_line(line) + said(f"  {line.frame.source}" if line.frame else "")
    if found.calls:
        yield from (said(), said(("Last calls", "bold")), *(said(f"  {call}") for call in found.calls))
