"""The third tab: the chosen rank's stack beside the majority's."""

from typing import ClassVar

from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.widgets import Static

from ..analysis import words
from ..views.stack_classes import StackClass, folded
from .pane import Pane
from .session import Session
from .styles import GREY, YELLOW, frame_line, lines, marked, said


class Stacks(Pane):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("full_stop", "other(1)", "other", key_display="."),
        Binding("comma", "other(-1)", show=False),
        Binding("f", "fold", "fold"),
    ]
    _is_unfolded = False

    def compose(self) -> ComposeResult:
        yield Static(id="classes", classes="title")
        with VerticalScroll(), Horizontal(id="pair"):
            yield Static(id="own-stack", classes="stack")
            yield Static(id="other-stack", classes="stack")

    def show(self, session: Session, rank: int | None) -> None:
        stacks = session.survey.stacks
        self._session, self._rank = session, rank
        self._own = stacks.of_rank.get(-1 if rank is None else rank)
        self._other = stacks.beside(self._own)
        self._draw()

    def action_other(self, by: int) -> None:
        others = [found for found in self._session.survey.stacks.classes if found is not self._own]
        if self._other is not None:
            self._other = others[(others.index(self._other) + by) % len(others)]
            self._draw()

    def action_fold(self) -> None:
        self._is_unfolded = not self._is_unfolded
        self._draw()

    def _draw(self) -> None:
        count = len(self._session.survey.stacks.classes)
        title = said((words.count(count, "distinct stack"), "bold"), ("  innermost call first", GREY))
        self.query_one("#classes", Static).update(title if count else said(("The evidence has no stacks.", GREY)))
        self.query_one("#pair").display = bool(count)
        self._fill({})
        self._read_sources(self._session, [found for found in (self._own, self._other) if found])

    @work(thread=True, exclusive=True, group="sources")
    def _read_sources(self, session: Session, shown: list[StackClass]) -> None:
        sources = {found: session.case.excerpts.source(found.place) for found in shown if found.place}
        self.app.call_from_thread(lambda: {self._own, self._other} - {None} == set(shown) and self._fill(sources))

    def _fill(self, sources: dict[StackClass, dict[int, str]]) -> bool:
        whose = "" if self._rank is None else f" of {self._session.survey.say.rank(self._rank)}"
        for name, found, lacking in (
            ("own", self._own, f"The evidence has no stack{whose}."),
            ("other", self._other, "No rank has another."),
        ):
            text = said((lacking, GREY)) if found is None else self._stack(found, sources.get(found, {}))
            self.query_one(f"#{name}-stack", Static).update(text)
        return True

    def _stack(self, found: StackClass, source: dict[int, str]) -> Text:
        """The stack's frames, with the source code under the innermost one in the user's code."""
        place, parts = found.place, [marked(found.mark, found.name) + said((f"  {found.origin}", GREY))]
        near = 2 if self.app.size.height < 30 else 4
        source = {number: line for number, line in source.items() if place and abs(number - place.line) <= near}
        indent = min((len(line) - len(line.lstrip()) for line in source.values() if line.strip()), default=0)
        if place is not None and place.line in source and self.app.size.width < 120:  # Room for the line itself.
            own = len(source[place.line]) - len(source[place.line].lstrip())
            indent = max(indent, own - 4)
        for line in folded(found.frames, self._is_unfolded):
            parts.append(frame_line(line))
            for number, code in source.items() if line.frame is place and place else ():
                is_here = place is not None and number == place.line
                gutter = (f"{number:>4} {'▶' if is_here else '│'} ", YELLOW if is_here else GREY)
                dedented = code[min(indent, len(code) - len(code.lstrip())) :]
                parts.append(said(gutter, (dedented, f"bold {YELLOW}" if is_here else "")))
        return lines(parts)
