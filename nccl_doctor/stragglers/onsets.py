"""Estimates the step at which a delay began, which may be long before it is sure enough to report."""

from typing import NamedTuple

from .delays import MIN_COST, Delay
from .roles import Key, Role, typical

FIRST_SECONDS = 2.5  # The first window to be judged may begin this far into the steps.


class _Sign(NamedTuple):
    """The first of the windows in a row in which a rank was busier than the others."""

    first: int
    last: int
    seconds: float
    """Its extra time per step."""


class Onsets:
    def __init__(self) -> None:
        self._signs: dict[Key, _Sign] = {}

    def update(self, role: Role) -> None:
        usual = typical(role)[-1].busy
        for rank in role:
            window = rank.window
            if rank.busy - usual >= MIN_COST / 2:
                self._signs.setdefault(
                    rank.timed.key, _Sign(window.first, window.last, (rank.busy - usual) * window.step)
                )
            elif self._signs:
                self._signs.pop(rank.timed.key, None)

    def step(self, delay: Delay) -> int:
        """A window that has a third of the delay is taken to have it in its last third. 0 stands for the start."""
        window = delay.rank.window
        step = window.first
        if sign := self._signs.get(delay.rank.timed.key):
            share = sign.seconds / (delay.cost * window.step)
            estimate = sign.first if share > 0.8 else round(sign.last - share * (sign.last - sign.first))
            step = min(estimate, window.first)
        return step if step * window.step > FIRST_SECONDS else 0
