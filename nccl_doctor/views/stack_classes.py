"""Ranks merged by their stacks, and a stack with its library frames folded."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from ..analysis import WaitGraph, phases, words
from ..analysis.waitgraph.stacks import ThreadView, place
from ..model import MAIN_THREAD, Frame, World
from .marks import ORDER, Mark, briefly


class StackClass:
    def __init__(self, frames: tuple[Frame, ...], mark: Mark, origin: str, worlds: tuple[World, ...] = ()) -> None:
        self.frames = frames
        self.mark = mark
        self.origin = origin
        """Where the frames come from, unless that is a sample."""
        self.ranks: list[int] = []
        self._worlds = worlds

    @cached_property
    def name(self) -> str:
        return briefly(self.ranks, self._worlds)

    @property
    def place(self) -> Frame | None:
        return place(self.frames)


class StackClasses:
    def __init__(self, graph: WaitGraph, marks: Mapping[int, Mark]) -> None:
        alike: dict[tuple[tuple[Frame, ...], Mark, str], StackClass] = {}
        self.of_rank: dict[int, StackClass] = {}
        for rank, mark in marks.items():
            frames, origin = _stack(graph, rank)
            if frames:
                key = (frames, mark, origin)
                found = alike.get(key) or alike.setdefault(key, StackClass(*key, graph.job.worlds))
                self.of_rank[rank] = found
                found.ranks.append(rank)
        self.classes = sorted(alike.values(), key=lambda found: (ORDER[found.mark], -len(found.ranks)))

    def beside(self, chosen: StackClass | None) -> StackClass | None:
        """The stack to compare with: the majority's or, for the majority itself, the most important other one."""
        others = [found for found in self.classes if found is not chosen]
        largest = max(others, key=lambda found: (not found.mark.is_blamed, len(found.ranks)), default=None)
        is_majority = chosen and largest and not chosen.mark.is_blamed and len(chosen.ranks) > len(largest.ranks)
        return others[0] if is_majority else largest


def _stack(graph: WaitGraph, rank: int) -> tuple[tuple[Frame, ...], str]:
    process = graph.processes.get(rank)
    if process is None:
        return (), ""
    error, held = graph.statuses[rank].error, graph.leading_blockers(rank)
    if error is not None and error.frames:
        return error.frames, f"where it raised {error.type}"
    if frames := ThreadView(process, held[0].op.call.thread if held else MAIN_THREAD).frames:
        return frames, ""
    op = held[0].op if held else process.ops[-1] if process.ops else None
    return (op.call.frames, "at its call" if held else "at its last call") if op else ((), "")


class Line(NamedTuple):
    text: str
    place: str = ""
    frame: Frame | None = None
    """None for a fold."""


def folded(frames: Sequence[Frame], unfold: bool = False) -> list[Line]:
    """Innermost first. Each run of library frames is one line, which names the function that was called."""
    lines: list[Line] = []
    own = place(frames)
    for is_shown, run in groupby(frames, lambda frame: unfold or frame.origin == "user" or frame is own):
        found = list(run)
        if is_shown:
            lines += [Line(f.function, words.line(f), f) for f in found]
        else:
            named = [f.function for f in found if not f.function.startswith("_") and "wrap" not in f.function]
            called = f": {phases.text(found) or (named or [found[-1].function])[-1]}" if not lines else ""
            lines.append(Line(words.count(len(found), "library frame") + called))
    return lines
