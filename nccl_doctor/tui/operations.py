"""The second tab: one group's operations, side by side across its ranks."""

from typing import ClassVar

from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import DataTable, Static

from ..analysis.waitgraph.backends import Channel
from ..views import Survey
from ..views.alignment import UNRECORDED, Alignment, Cell, Column
from .pane import Pane
from .session import Session
from .styles import GREY, PLACE, RED, marked, said


class Operations(Pane):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("full_stop", "group(1)", "group", key_display="."),
        Binding("comma", "group(-1)", show=False),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._survey: Survey | None = None
        self._channels: list[Channel] = []
        self._at = 0

    def compose(self) -> ComposeResult:
        yield Static(id="group", classes="title")
        yield Static(id="remark")
        yield DataTable(cursor_type="row", fixed_columns=1, cursor_foreground_priority="renderable")
        yield Static(said(("✓ finished   … unfinished   — not called   · not on record", GREY)))

    def show(self, session: Session, rank: int | None) -> None:
        self._survey, self._rank = session.survey, rank
        self._channels, self._at = [] if rank is None else session.survey.alignments.channels(rank), 0
        self.action_group(0)

    def action_group(self, by: int) -> None:
        assert self._survey is not None
        self.query_one(DataTable).clear(columns=True)
        self.query_one("#remark", Static).update(said())
        rank = "" if self._rank is None else self._survey.say.rank(self._rank)
        if not self._channels:
            whose = rank and f" of {rank}"
            self.query_one("#group", Static).update(said((f"The evidence has no operations{whose}.", GREY)))
            return
        self._at = (self._at + by) % len(self._channels)
        key, alignments = self._channels[self._at], self._survey.alignments
        count = f"  {self._at + 1} of {len(self._channels)} that {rank} uses"
        self.query_one("#group", Static).update(said((alignments.title(key), "bold"), (count, GREY)))
        # The heading comes first, so that a key is answered before the table is laid out.
        self.call_after_refresh(self._draw if alignments.is_ready(key) else self._align, self._survey, key)

    @work(thread=True, exclusive=True, group="align")
    def _align(self, survey: Survey, key: Channel) -> None:
        """A group may have thousands of members."""
        survey.alignments.of(key)
        self.app.call_from_thread(self._draw, survey, key)

    def _draw(self, survey: Survey, key: Channel) -> None:
        if survey is not self._survey or self._channels[self._at : self._at + 1] != [key]:
            return
        aligned: Alignment = survey.alignments.of(key)
        table: DataTable[Text] = self.query_one(DataTable).clear(columns=True)
        remark = (aligned.remark, RED) if aligned.remark else "No difference is on record here."
        self.query_one("#remark", Static).update(said(remark))
        table.add_columns(said(), *(marked(column.mark, column.name) for column in aligned.columns))
        room = (self.app.size.width - 12) // max(2, len(aligned.columns)) - 2
        row = None
        for at, number in enumerate(aligned.numbers):
            if at and number > aligned.numbers[at - 1] + 1:
                table.add_row(said(("  ⋮", GREY)))
            is_first = number == aligned.diverged
            row = table.row_count if is_first else row
            label = said(
                (f"▶ {aligned.label(number)}", f"bold {RED}") if is_first else (f"  {aligned.label(number)}", GREY)
            )
            differ = len({cell.arguments for column in aligned.columns if (cell := column.cells[at]) and cell.name}) > 1
            table.add_row(label, *(_cell(c, c.cells[at], room, is_first, differ) for c in aligned.columns))
        table.move_cursor(row=table.row_count - 1 if row is None else min(row + 2, table.row_count - 1))
        self.call_after_refresh(table.move_cursor, row=row)


def _cell(column: Column, cell: Cell | None, room: int, is_first: bool, arguments_differ: bool) -> Text:
    if cell is None or cell is UNRECORDED:
        return said(("—" if cell is None else "·", GREY))
    # Where there is little room, arguments that all agree on go first, and then the file's name.
    fits = len(f"  {cell.name} {cell.arguments} {cell.place}") <= room
    arguments = cell.arguments if fits or arguments_differ else ""
    fits = len(f"  {cell.name} {arguments} {cell.place}") <= room
    place = cell.place if fits or not cell.place else "line " + cell.place.rpartition(":")[2]
    emphasis = "bold" if cell.is_open or is_first else ""
    name = (cell.name, f"bold {RED}" if is_first and column.mark.is_blamed else emphasis)
    return said(("… " if cell.is_open else "✓ ", GREY), name, f" {arguments}".rstrip() + " ", (place, PLACE))
