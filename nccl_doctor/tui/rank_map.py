"""All ranks by node, one symbol each. Only the lines in sight are drawn."""

from collections import Counter
from itertools import groupby
from typing import ClassVar

from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from ..views import Mark, Survey
from .styles import GREY, said, style

MAX_LABEL, WORLD_LABEL, MAX_RUN, GAP = 16, 9, 16, 2
NUMBERED = 32  # In a job of at most this size, each rank has its number beside it.


def legend(survey: Survey) -> Text:
    counts = Counter(survey.marks.values())
    parts = (said((mark.value, style(mark)), f" {counts[mark]:,} {mark.label}") for mark in Mark if counts[mark])
    return Text("   ").join(parts)


class RankMap(ScrollView, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "step(-1)", "choose", key_display="←→"),
        Binding("right", "step(1)", show=False),
        Binding("up", "row(-1)", show=False),
        Binding("down", "row(1)", show=False),
        Binding("pageup", "row(-8)", show=False),
        Binding("pagedown", "row(8)", show=False),
    ]

    class Chosen(Message):
        def __init__(self, rank: int) -> None:
            super().__init__()
            self.rank = rank

    def __init__(self) -> None:
        super().__init__()
        self._marks: dict[int, Mark] = {}
        self._numbers: dict[int, int] = {}
        self._cells: list[tuple[str, list[int]]] = []
        self._spots: dict[int, tuple[int, int]] = {}
        self._rank: int | None = None
        self._label = self._digits = self._wide = self._across = 1

    def show(self, survey: Survey) -> None:
        self._marks, job = survey.marks, survey.graph.job
        self._numbers = {rank: rank - job.world_of(rank).first for rank in survey.marks} if job.worlds else {}
        self._digits = len(str(max(survey.marks, default=0))) + 3 if len(survey.marks) <= NUMBERED else 0
        run = MAX_RUN // 2 if self._digits else MAX_RUN
        self._cells = [
            (host if len(ranks) <= run or not at else f"{self._number(ranks[at])}…", ranks[at : at + run])
            for host, ranks in survey.nodes
            for at in range(0, len(ranks), run)
        ]
        self._spots = {rank: (cell, at) for cell, (_, ranks) in enumerate(self._cells) for at, rank in enumerate(ranks)}
        room = MAX_LABEL + WORLD_LABEL * bool(job.worlds)
        self._label = min(room, max((len(host) for host, _ in self._cells), default=0))
        longest = max((len(ranks) for _, ranks in self._cells), default=0)
        self._wide = self._label + 1 + longest * (self._digits + 1) + GAP
        self._lay_out()

    def _number(self, rank: int) -> int:
        """The number that the rank has in its own world."""
        return self._numbers.get(rank, rank)

    def select(self, rank: int | None) -> None:
        self._rank = rank
        if rank in self._spots:
            row = self._spots[rank][0] // self._across
            self.scroll_to_region(
                Region(0, max(0, row - 1), 1, min(3, max(1, self.size.height))), animate=False, immediate=True
            )
        self.refresh()

    def on_resize(self) -> None:
        self._lay_out()

    def _lay_out(self) -> None:
        self._across = max(1, (self.size.width - 1 + GAP) // self._wide)
        self.virtual_size = Size(0, -(-len(self._cells) // self._across))
        self.call_after_refresh(self._centre)

    def _centre(self) -> None:
        if self._rank in self._spots:
            self.scroll_to(y=self._spots[self._rank][0] // self._across - self.size.height // 2, animate=False)

    def render_line(self, y: int) -> Strip:
        first = (y + int(self.scroll_offset.y)) * self._across
        line = Text(end="")
        for host, ranks in self._cells[first : first + self._across]:
            is_blamed = any(self._marks[rank].is_blamed for rank in ranks)
            name = host if len(host) <= self._label else "…" + host[1 - self._label :]
            cell = said((name.rjust(self._label) + " ", "bold" if is_blamed else GREY))
            for (mark, is_chosen), run in groupby(ranks, lambda rank: (self._marks[rank], rank == self._rank)):
                for rank in run:
                    symbol = f"{mark.value} {self._number(rank)}" if self._digits else mark.value
                    cell.append(symbol, f"{style(mark)} reverse" if is_chosen else style(mark))
                    cell.append(" " * (self._digits - 1 - len(str(self._number(rank)))) if self._digits else "")
            cell.truncate(self._wide, pad=True)
            line.append(cell)
        strip = Strip(line.render(self.app.console)).apply_style(self.rich_style)
        return strip.crop_extend(0, self.size.width, self.rich_style)

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is not None and offset.x // self._wide < self._across:
            cell = (offset.y + int(self.scroll_offset.y)) * self._across + offset.x // self._wide
            if cell < len(self._cells):
                self._choose(cell, (offset.x % self._wide - self._label - 1) // (self._digits + 1))

    def action_step(self, by: int) -> None:
        if self._rank in self._spots:
            cell, at = self._spots[self._rank]
            if 0 <= at + by < len(self._cells[cell][1]):
                self._choose(cell, at + by)
            else:
                self._choose((cell + by) % len(self._cells), 0 if by > 0 else MAX_RUN)

    def action_row(self, by: int) -> None:
        if self._rank in self._spots:
            cell, at = self._spots[self._rank]
            self._choose(min(max(cell + by * self._across, 0), len(self._cells) - 1), at)

    def _choose(self, cell: int, at: int) -> None:
        ranks = self._cells[cell][1]
        self._rank = ranks[min(max(at, 0), len(ranks) - 1)]
        self.post_message(self.Chosen(self._rank))
