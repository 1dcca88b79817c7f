"""The screen, its keys, and the work that they start."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from textual import events, work
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Footer, TabbedContent, TabPane

from .. import export
from ..errors import DoctorError
from ..model.text import plain
from ..rundir import control
from .dialogs import Confirm, Prompt
from .nodes_pane import NodesPane
from .operations import Operations
from .overview import Overview
from .pane import Pane
from .rank_map import RankMap
from .rank_pane import RankPane
from .report_pane import ReportPane
from .session import Follower, Session
from .stacks import Stacks
from .steps_pane import StepsPane
from .verdict_panel import VerdictPanel

TABS: dict[str, Callable[[], Pane]] = {
    "overview": Overview, "operations": Operations, "stacks": Stacks, "rank": RankPane, "report": ReportPane,
    "nodes": NodesPane, "steps": StepsPane,
}  # fmt: skip
FOLLOW_EVERY = 0.5
WIDE, TALL = 150, 28


class DoctorApp(App[None]):
    CSS_PATH = "app.tcss"
    TITLE = "nccl-doctor"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("g", "jump", "rank"),
        Binding("slash", "search", "search", key_display="/"),
        Binding("n", "next", "next"),
        Binding("s", "sample", "sample"),
        Binding("e", "export", "export"),
        Binding("K", "end_job", "end"),
        Binding("q", "quit", "quit"),
        Binding("ctrl+c", "quit", show=False, priority=True),
        Binding("left", "step(-1)", show=False),
        Binding("right", "step(1)", show=False),
        *(Binding(str(number), f"tab('{name}')", show=False) for number, name in enumerate(TABS, 1)),
    ]

    def __init__(self, session: Session, follower: Follower | None = None, over_job: bool = False) -> None:
        """With `over_job`, the job's output waits until this is closed."""
        super().__init__()
        self._over_job = over_job
        self.animation_level = "none"  # Each frame costs a slow link time.
        self.session = session
        self.rank = session.survey.first_rank
        self._follower = follower
        self._found: list[int] = []
        self._is_reading = self._is_sampling = self._has_next = False
        self._is_closing = threading.Event()

    def compose(self) -> ComposeResult:
        case = self.session.case
        is_stepping = case.verdict.kind == "healthy" and (self.session.is_live or case.graph.job.outcome.timing)
        self._panel, self._tabs = VerdictPanel(), TabbedContent(initial="steps" if is_stepping else "")
        yield self._panel
        with self._tabs:
            for number, (name, pane) in enumerate(TABS.items(), 1):
                yield TabPane(f"{number} {name.title()}", pane(), id=name)
        yield Footer()

    def on_mount(self) -> None:
        self._take(self.session)
        if self._follower is not None:
            self.set_interval(FOLLOW_EVERY, self._follow)
        if not self.is_headless:
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self.exit)

    def on_unmount(self) -> None:
        self._is_closing.set()

    def on_resize(self, event: events.Resize) -> None:
        self.set_class(event.size.width >= WIDE, "wide")
        self.set_class(event.size.height >= TALL, "tall")

    def on_tabbed_content_tab_activated(self) -> None:
        self._draw()
        if self._tabs.active_pane is not None:
            next((widget for widget in self._tabs.active_pane.query("*") if widget.can_focus), self._panel).focus()

    def on_rank_map_chosen(self, event: RankMap.Chosen) -> None:
        self._choose(event.rank)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        """Keys for a live job are dimmed when there is none."""
        if action == "next":
            return bool(self._found) or self.session.survey.blamed not in ([], [self.rank])
        return None if action in ("sample", "end_job") and not self.session.is_live else True

    def action_tab(self, name: str) -> None:
        if name != self._tabs.active:
            self.set_focus(None)  # Or the tab that holds the focus would come back.
            self._tabs.active = name

    def action_step(self, by: int) -> None:
        if self.rank is not None and self.rank + by in self.session.survey.marks:
            self._choose(self.rank + by)

    def action_jump(self) -> None:
        survey = self.session.survey
        hint = f"From 0 to {max(survey.marks, default=0)}."
        if survey.graph.job.worlds:
            hint = "Give its world first: 2:0 is rank 0 of world 2."

        def jump(answer: str | None) -> None:
            if answer and (rank := self.session.survey.find(answer)) is not None:
                self._choose(rank)
            elif answer:
                self._say(f"There is no rank {answer}." + f" {hint}" * bool(survey.graph.job.worlds), is_error=True)

        self.push_screen(Prompt("Go to rank", hint), jump)

    def action_search(self) -> None:
        def search(wanted: str | None) -> None:
            self._found = []
            if wanted:
                self._search(wanted)

        hint = "A node, an operation, a group, a file or a function. Then n goes to the next."
        self.push_screen(Prompt("Search", hint), search)

    def action_next(self) -> None:
        """The next rank that was found or, without a search, that is blamed."""
        ranks = self._found or sorted(self.session.survey.blamed)
        if ranks:
            self._choose(next((rank for rank in ranks if self.rank is None or rank > self.rank), ranks[0]))

    def action_sample(self) -> None:
        self._is_sampling = True
        self._panel.show_state("sampling…")
        self._request("look")

    def action_end_job(self) -> None:
        consequence = "Every rank gets SIGTERM, and SIGKILL 5 s later. The evidence is saved first."
        self.push_screen(Confirm("End the job?", consequence), lambda agreed: self._end_job() if agreed else None)

    def action_export(self) -> None:
        def write(name: str | None) -> None:
            if name:
                self._export(self.session, Path(name))

        hint = "A page (.html), a bundle (.tar.gz), .txt or .json."
        self.push_screen(Prompt("Export to", hint, "nccl-doctor-report.html"), write)

    def _end_job(self) -> None:
        self._panel.show_state("ending the job…")
        self._request("kill")

    def _choose(self, rank: int) -> None:
        self.rank = rank
        if self.check_action("next", ()) != self._has_next:
            self._has_next = not self._has_next
            self.refresh_bindings()
        self._draw()

    def _draw(self) -> None:
        if self._tabs.active_pane is not None:
            self._tabs.active_pane.query_one(Pane).show(self.session, self.rank)

    def _take(self, session: Session) -> None:
        """The chosen rank stays, unless others are now to blame."""
        survey, before, was_live = session.survey, self.session.survey, self.session.is_live
        self.session = session
        back = " Press q for its output." if self._over_job else ""
        if was_live and not session.is_live:
            self._say(f"The job has ended.{back}", seconds=30)
        elif survey.verdict.kind == "healthy" != before.verdict.kind:
            self._say(f"The job is moving again, so that report is withdrawn.{back}", seconds=30)
        elif before.verdict.kind == "healthy" != survey.verdict.kind and self._tabs.active == "steps":
            self.action_tab("overview")
        if self.rank not in survey.marks or (survey.blamed and survey.blamed != before.blamed):
            self.rank = survey.first_rank
        self._found = [rank for rank in self._found if rank in survey.marks]
        self._panel.show(session.case.verdict)
        self._panel.show_state(session.state)
        if self._is_sampling:
            self._is_sampling = False
            self._say("Sampled again.")
        self._has_next = bool(self.check_action("next", ()))
        self.refresh_bindings()
        self._draw()

    def _say(self, message: str, is_error: bool = False, seconds: float = 4) -> None:
        self.notify(plain(message), severity="error" if is_error else "information", markup=False, timeout=seconds)

    def _follow(self) -> None:
        if not self._is_reading:
            self._is_reading = True
            self._read()

    @work(thread=True)
    def _read(self) -> None:
        try:
            if self._follower is not None and (session := self._follower.changed()):
                self.call_from_thread(self._take, session)
        except DoctorError as error:
            self._say(f"This is the last that could be read: {error}", is_error=True)
        finally:
            self._is_reading = False

    @work(thread=True, exclusive=True, group="search")
    def _search(self, wanted: str) -> None:
        self._found = found = self.session.survey.search(wanted)
        noun = "rank" if len(found) == 1 else "ranks"
        self._say(f"{len(found):,} {noun} with “{wanted}”", is_error=not found)
        if found:
            self.call_from_thread(self._choose, found[0])

    @work(thread=True)
    def _request(self, action: control.Action) -> None:
        try:
            if self.session.case.run is not None:
                # Closing the TUI withdraws a request to sample, but not a request to end the job.
                control.make(self.session.case.run, action, self._is_closing.is_set if action == "look" else bool)
        except DoctorError as error:
            if not self._is_closing.is_set():
                self._is_sampling = False
                self._say(str(error), is_error=True)
                self.call_from_thread(self._panel.show_state, self.session.state)

    @work(thread=True)
    def _export(self, session: Session, path: Path) -> None:
        try:
            path = Path(os.path.expanduser(path))
            if os.path.lexists(path):
                raise DoctorError(f"{path} exists already. Choose another name.")
            export.save(path, export.by_suffix(session.case, session.survey, path))
            self._say(f"Wrote {path}")
        except DoctorError as error:
            self._say(str(error), is_error=True)
