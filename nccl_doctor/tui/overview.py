"""The first tab: the map of ranks, and the chain of waiting from the chosen one."""

from textual.app import ComposeResult
from textual.containers import Container, Vertical, VerticalScroll
from textual.widgets import Static

from ..views import Survey
from .chain_view import ChainView
from .pane import Pane
from .rank_map import RankMap, legend
from .session import Session
from .styles import GREY, said


class Overview(Pane):
    _survey: Survey | None = None

    def compose(self) -> ComposeResult:
        with Container(id="halves"):
            with Vertical(id="map-half"):
                yield Static(id="legend")
                yield RankMap()
            with VerticalScroll(id="chain-half", can_focus=False):
                yield Static(id="chain-title", classes="title")
                yield ChainView()

    def show(self, session: Session, rank: int | None) -> None:
        survey, ranks = session.survey, self.query_one(RankMap)
        if survey is not self._survey:
            self._survey = survey
            ranks.show(survey)
            self.query_one("#legend", Static).update(legend(survey) or said(("The evidence names no rank.", GREY)))
        ranks.select(rank)
        self.query_one("#chain-half").display = rank is not None
        if rank is not None:
            process = survey.graph.processes.get(rank)
            host = f" on {process.host}" if process and process.host else ""
            title = said(("Who waits for whom", "bold"), (f"  around {survey.say.rank(rank)}{host}", GREY))
            self.query_one("#chain-title", Static).update(title)
            self.query_one(ChainView).show(survey, rank)
