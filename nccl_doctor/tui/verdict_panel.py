"""The verdict on top: who, where, why and the fix."""

import textwrap

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.widgets import Static

from ..model import Verdict
from ..report import text
from .styles import GREEN, GREY, PLACE, RED, YELLOW, said

ROWS = {"where": "Where", "since": "Since", "slow": "Slow", "why": "Why", "fix": "Fix"}


class VerdictPanel(Vertical):
    def compose(self) -> ComposeResult:
        with Horizontal(id="banner"):
            yield Static(id="kind")
            yield Static(id="state")
        yield Static(id="summary")
        for name, label in ROWS.items():
            with Horizontal(id=f"{name}-row", classes="row"):
                yield Static(said(label), classes="label")
                yield Static(id=name, classes="value")

    def show(self, verdict: Verdict) -> None:
        self._verdict = verdict
        self.call_after_refresh(self._fill)

    def show_state(self, state: str) -> None:
        self.query_one("#state", Static).update(said((state, GREY)))

    def on_resize(self) -> None:
        if hasattr(self, "_verdict"):
            self._fill()

    def _fill(self) -> None:
        """A small screen gets the first lines of each part, and the last tab has the rest."""
        verdict, (width, height) = self._verdict, self.app.size
        colour = RED if verdict.culprits else GREEN if text.is_well(verdict) else YELLOW
        kind = said((" nccl-doctor ", f"bold reverse {colour}"), " ", (text.classified(verdict, width >= 120), colour))
        self.query_one("#kind", Static).update(kind)
        self.query_one("#summary", Static).update(said((_cut(verdict.summary, width - 2, 2), "bold")))
        places = {label: said((where, PLACE), f"  {source}") for label, where, source in reversed(text.places(verdict))}
        room = 2 if height < 30 else 3 if height < 40 else 5
        why = verdict.why or " ".join([*verdict.warnings, *verdict.notes])
        slow = text.stragglers(verdict) if verdict.kind == "healthy" else []
        values = {
            "where": places.get("Where"),
            "since": places.get("Since"),
            "slow": said(_cut(" ".join(slow), width - 9, room)),
            "why": said(_cut(why, width - 9, room + (room == 2 and "Since" not in places))),
            "fix": said(_cut(verdict.fix, width - 9, room)),
        }
        for name, value in values.items():
            self.query_one(f"#{name}-row").display = bool(value)
            self.query_one(f"#{name}", Static).update(value or said())


def _cut(sentences: str, width: int, rows: int) -> str:
    return " ".join(
        textwrap.wrap(sentences, max(width, 24), max_lines=rows, placeholder=" … (press 5)", break_on_hyphens=False)
    )
