"""How a report names the ranks, groups and operations of one job."""

from collections.abc import Iterable, Mapping

from .. import frameworks
from ..model import COMMUNICATOR_SETUP, HANDMADE, Arguments, Call, Group, Op, format_ranks, name_ranks, name_worlds
from ..model.backends import NCCL
from . import phases, words
from .waitgraph.graph import WaitGraph
from .waitgraph.stacks import distributed_call
from .words import Predicate


class Wording:
    """Every text that names a rank goes through one of these, so that `WithoutRanks` can name processes instead."""

    def __init__(self, graph: WaitGraph) -> None:
        self.graph = graph
        own = (frameworks.of_world(name) for name in {process.framework for process in graph.job.processes})
        self.terms = next((framework.terms for framework in own if framework), frameworks.Terms())
        self._operations: dict[tuple[Call, int | None, bool], str] = {}

    def ranks(self, ranks: Iterable[int]) -> str:
        """`rank 2`, `ranks 0-1,3`, `rank 1 of world 2`."""
        job, distinct = self.graph.job, set(ranks)
        unknown = distinct & job.outsiders
        if not unknown:
            return name_ranks(distinct, job.worlds)
        others = "an unknown member" if len(unknown) == 1 else f"{len(unknown)} unknown members"
        return others if unknown == distinct else f"{name_ranks(distinct - unknown, job.worlds)} and {others}"

    def rank(self, rank: int) -> str:
        return self.ranks([rank])

    def who(self, ranks: Iterable[int]) -> str:
        """As `ranks`, and a single rank gets its node and pid: `rank 2 (node gpu-a01, pid 4121)`."""
        distinct = set(ranks)
        process = self.graph.processes.get(min(distinct)) if len(distinct) == 1 else None
        known = [f"actor {process.actor.name}"] if process is not None and process.actor else []
        if process is not None and process.host:
            known.append(f"node {process.host}")
        if process is not None and process.pid:
            known.append(f"pid {process.pid}")
        return self.ranks(distinct) + (f" ({', '.join(known)})" if known else "")

    def verb(self, ranks: Iterable[int], one: str, several: str) -> str:
        """`rank 2 is`, `ranks 0-1 are`."""
        distinct = set(ranks)
        return f"{self.ranks(distinct)} {one if len(distinct) == 1 else several}"

    def who_verb(self, ranks: Iterable[int], one: str, several: str) -> str:
        """As `verb`, with the node and pid of a single rank."""
        distinct = set(ranks)
        return f"{self.who(distinct)} {one if len(distinct) == 1 else several}"

    def clauses(self, predicates: Mapping[int, Predicate]) -> list[str]:
        """One clause for each set of ranks of which the same is said, the smallest set first."""
        return [self.verb(ranks, *predicate) for ranks, predicate in words.grouped(predicates)]

    def sides(self, texts: Mapping[int, str], separator: str) -> str:
        """`broadcast on rank 2 and all_reduce on ranks 0-1,3`."""
        return words.listed((f"{text} on {self.ranks(ranks)}" for ranks, text in words.grouped(texts)), separator)

    def numbers(self, group: Group) -> str:
        """`0-1,3`: the known members of a group within one world, by their numbers in that world."""
        job = self.graph.job
        first = job.worlds[group.world - 1].first if group.world else 0
        if not first and not job.outsiders:
            return format_ranks(group.ranks)
        return format_ranks(rank - first for rank in group.ranks if rank not in job.outsiders)

    def members(self, group: Group) -> str:
        job = self.graph.job
        if job.worlds and not group.world:
            known = (rank for rank in group.ranks if rank not in job.outsiders)
            return f" across {name_worlds(job.world_of(rank).number for rank in known)}"
        has_more = group.partial or (group.desc == HANDMADE and not job.outsiders.isdisjoint(group.ranks))
        return f" [{self.numbers(group)}{',...' * has_more}]" + (f" of world {group.world}" if group.world else "")

    def group(self, group: Group) -> str:
        if group.desc == "world":
            return f"world {group.world}" if group.world else "world"
        if group.desc == HANDMADE:
            return (f"group {group.name}" if group.name else "a hand-made group") + self.members(group)
        if role := frameworks.role(group):
            return f"{role} group{self.members(group)}"
        name = group.desc or group.name[:8]
        return (f"group {name}" if name else "a group") + self.members(group)

    def call(self, call: Call) -> str:
        """The name of the function, or of the compiled program that the call stands for."""
        if call.program:
            return f"{call.program}()"
        return self.terms.init if call.name == "init_process_group" else call.name

    def operation(self, op: Op, details: bool = False, numbered: bool = True) -> str:
        """`all_reduce #9 on world`. With `details`, its arguments follow."""
        call = op.call
        seq = op.seq if numbered and not op.aligned and call.name != COMMUNICATOR_SETUP else None
        key = (call, seq, details)
        if key not in self._operations:  # Listing the members of a large group takes time.
            self._operations[key] = self._operation(call, seq, details)
        return self._operations[key]

    def _operation(self, call: Call, seq: int | None, details: bool) -> str:
        group = self.graph.job.groups[call.group]
        if call.name == "init_process_group":
            return self.terms.init
        if call.name == "new_group":
            return f"new_group #{group.name[:8]} of{self.members(group)}"
        # The watchdog calls a barrier by the all_reduce that implements it.
        name = "barrier" if call.name == "all_reduce" and distributed_call(call.path) == "barrier" else call.name
        text = (name or "collective") + (f" #{seq}" if seq else "")
        if call.is_p2p and (call.peer is not None or call.backend not in NCCL):
            text += f" {self.peer(call)}" + (f", {call.lane}," if call.lane.startswith("tag") else "")
        if call.program:
            text += f" in {call.program}()"
        text += f" on {self.group(group)}"
        arguments = words.arguments(call) if details and "barrier" not in name else ""
        return f"{text}, {arguments}" if arguments else text

    def peer(self, call: Call) -> str:
        """`to rank 1`, `from any rank`."""
        return f"{'to' if call.name == 'send' else 'from'} {'any rank' if call.peer is None else self.rank(call.peer)}"

    def counterpart(self, name: str, caller: int) -> str:
        """The p2p op that would match the caller's: `the send to rank 0` for rank 0's recv."""
        return f"the {'recv from' if name.startswith('send') else 'send to'} {self.rank(caller)}"

    def sampled_call(self, call: Arguments) -> str:
        """A call that is known from a stack's variables: `recv from rank 1`, `broadcast, root 0`."""
        if call.peer is None:
            return call.name
        way = {"send": "to", "recv": "from"}.get(call.name.partition("_")[0])
        return f"{call.name} {way} {self.rank(call.peer)}" if way else f"{call.name}, root {call.peer}"

    def waiting(self, ops: Mapping[int, Op | None]) -> str:
        """Which ranks wait in which operation."""
        calls = {op.call for op in ops.values() if op is not None}
        within = {call: phases.within(call.frames) for call in calls}
        texts = {rank: self.operation(op) + within[op.call] for rank, op in ops.items() if op is not None}
        return words.listed(f"{self.verb(ranks, 'waits', 'wait')} in {text}" for ranks, text in words.grouped(texts))


class WithoutRanks(Wording):
    """For evidence that shows no ranks. Its processes were only numbered to compare them, so no number is shown."""

    def ranks(self, ranks: Iterable[int]) -> str:
        distinct = set(ranks)
        if len(distinct) != 1:
            return f"{len(distinct)} processes"
        process = self.graph.processes.get(min(distinct))
        if process is None or (not process.pid and process.cited is None):
            return "a process that left no evidence"
        return words.process(process) if process.pid else f"the process in {process.cited}"

    def who(self, ranks: Iterable[int]) -> str:
        return self.ranks(ranks)

    def members(self, group: Group) -> str:
        return ""


def wording_for(graph: WaitGraph) -> Wording:
    return WithoutRanks(graph) if graph.job.provisional else Wording(graph)
