"""A verdict's evidence, arranged for a person to explore. The TUI and the HTML page draw the same views of it."""

import re
from collections.abc import Iterator
from functools import cached_property

from ..analysis import WaitGraph, Wording, words
from ..analysis.worlds.numbering import in_job
from ..model import Verdict
from .alignment import Alignments
from .marks import Mark, marks, nodes
from .node_states import NodeState, node_states
from .stack_classes import StackClasses
from .waiting import Waiting

__all__ = ["Mark", "Survey"]


class Survey:
    def __init__(self, verdict: Verdict, graph: WaitGraph) -> None:
        self.verdict = verdict
        self.graph = graph
        self.say = Wording(graph)
        verdict = in_job(verdict, graph.job)
        self.rows = verdict.positions
        """The verdict's positions. Here and below, ranks have the graph's numbers, which run through all worlds."""
        self.positions = {rank: position for position in self.rows for rank in position.ranks}
        self.marks = marks(verdict, graph)
        self.nodes = nodes(graph, self.marks)
        self.blamed = [rank for rank in (*verdict.culprits, *verdict.suspects) if rank in self.marks]
        self.waiting = Waiting(verdict, self.say, self.marks, self.positions)
        self.stacks = StackClasses(graph, self.marks)
        self.alignments = Alignments(self.say, self.marks)

    @property
    def first_rank(self) -> int | None:
        """The rank to look at first."""
        waiting = (rank for rank, mark in self.marks.items() if mark is Mark.WAITING)
        return next(iter(self.blamed), next(waiting, next(iter(self.marks), None)))

    def find(self, text: str) -> int | None:
        """The rank that a person means by `5` or, where there are several worlds, by `2:5` for rank 5 of world 2."""
        match = re.fullmatch(r"(?:(\d{1,9})\s*:\s*)?(\d{1,9})", text)
        worlds = {world.number: world for world in self.graph.job.each_world}
        world = worlds.get(int(match[1] or 0)) if match else None
        if not match or world is None or (world.number and int(match[2]) >= world.size):
            return None
        rank = world.first + int(match[2])
        return rank if rank in self.marks else None

    @cached_property
    def node_states(self) -> list[NodeState]:
        return node_states(self.graph.job)

    def search(self, wanted: str) -> list[int]:
        """The ranks whose node, operation, groups' names, line or stack has this text."""
        wanted = wanted.casefold()
        return sorted({rank for text, ranks in self._index if wanted in text for rank in ranks})

    @cached_property
    def _index(self) -> list[tuple[str, list[int]]]:
        return [(text.casefold(), ranks) for text, ranks in self._texts()]

    def _texts(self) -> Iterator[tuple[str, list[int]]]:
        yield from self.nodes
        for rank_set in self.waiting.sets:
            yield f"{rank_set.mark.label} {rank_set.doing} {rank_set.place} {rank_set.source}", rank_set.ranks
        for position in self.rows:
            yield f"{position.doing} {position.phase}", position.ranks
        for alike in self.stacks.classes:
            yield " ".join(f"{f.function} {f.file}:{f.line} {f.source}" for f in alike.frames), alike.ranks
        for rank, status in self.graph.statuses.items():
            if status.error is not None:
                yield words.error(status.error), [rank]
