"""One mark for each rank, and the ranks of each node."""

from collections.abc import Iterable, Sequence
from enum import Enum

from ..analysis import WaitGraph
from ..analysis.waitgraph.rank_status import RankState
from ..analysis.waitgraph.stacks import ThreadView, distributed_call
from ..model import Verdict, World, by_world, name_ranks, name_worlds

MAX_NAME = 24
NO_NODE = "node not known"


class Mark(Enum):
    """The most important comes first. The value is the symbol."""

    CULPRIT = "X"
    SUSPECT = "?"
    DEAD = "†"
    NO_EVIDENCE = "·"
    RUNNING = ">"
    WAITING = "o"
    FINISHED = "="

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")

    @property
    def css_class(self) -> str:
        return self.name.lower()

    @property
    def is_blamed(self) -> bool:
        return self in (Mark.CULPRIT, Mark.SUSPECT)


ORDER = {mark: at for at, mark in enumerate(Mark)}


def most_important(found: Iterable[Mark]) -> Mark:
    return min(set(found), key=ORDER.__getitem__)


def briefly(ranks: list[int], worlds: Sequence[World] = ()) -> str:
    """`ranks 0-1,3`, or `31 ranks (525,533,…)` where the list would crowd out the rest of a line."""
    if worlds:
        own = by_world(worlds, ranks)
        name = briefly(next(iter(own.values()))) if len(own) == 1 else f"{len(ranks):,} ranks"
        return f"{name} of {name_worlds(filter(None, own))}"
    name = name_ranks(ranks)
    return name if len(name) <= MAX_NAME else f"{len(ranks):,} ranks ({name[6:17].rpartition(',')[0]},…)"


def marks(verdict: Verdict, graph: WaitGraph) -> dict[int, Mark]:
    """In the order of the ranks. Empty where they were only numbered in order to compare them."""
    if graph.job.provisional:
        return {}
    blamed = dict.fromkeys(verdict.suspects, Mark.SUSPECT) | dict.fromkeys(verdict.culprits, Mark.CULPRIT)
    ranks = sorted({*range(graph.job.world_size), *graph.processes, *blamed})
    return {rank: blamed.get(rank) or _state(graph, rank) for rank in ranks}


def _state(graph: WaitGraph, rank: int) -> Mark:
    process, state = graph.processes.get(rank), graph.state(rank)
    if process is None:
        return Mark.NO_EVIDENCE
    if state is RankState.FINISHED:
        return Mark.FINISHED
    if state is RankState.CRASHED:
        return Mark.DEAD
    # A rank that timed out, or was ended, in a wait had only been waiting.
    if graph.leading_blockers(rank) or state is RankState.PEER_ERROR:
        return Mark.WAITING
    if process.ending is not None or state in (RankState.ABORTED, RankState.TERMINATED):
        return Mark.DEAD
    if graph.job.records_waits:
        return Mark.RUNNING
    view = ThreadView(process)
    if distributed_call(view.frames) or view.waits_natively or any(e.kind == "waiting" for e in process.events):
        return Mark.WAITING
    return Mark.RUNNING if view.frames or process.lists_every_call else Mark.NO_EVIDENCE


def nodes(graph: WaitGraph, ranks: Iterable[int]) -> list[tuple[str, list[int]]]:
    """Where there are several worlds, a node is listed once for each."""
    silent = {rank: node.host for node in graph.job.silent_nodes for rank in node.ranks}
    found: dict[str, list[int]] = {}
    for rank in ranks:
        process = graph.processes.get(rank)
        host = (process.host if process else silent.get(rank)) or NO_NODE
        name = f"{host}, world {graph.job.world_of(rank).number}" if graph.job.worlds else host
        found.setdefault(name, []).append(rank)
    return list(found.items())
