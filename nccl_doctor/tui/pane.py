"""What the tabs have in common."""

from textual.containers import Vertical

from .session import Session


class Pane(Vertical):
    """It is drawn only while it is in sight."""

    def show(self, session: Session, rank: int | None) -> None:
        raise NotImplementedError
