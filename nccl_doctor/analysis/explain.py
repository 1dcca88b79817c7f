"""Puts a judged conflict into words: its kind, why it happened, and what to do."""

from itertools import islice

from ..model import Frame, Kind, Op, Site, name_ranks
from . import history, phases, stages, steps, words
from .backends import makes_groups
from .blame import Blame, lapse_of
from .conflicts import Conflict
from .fates import Fate
from .graph import Graph
from .root import sites
from .setup import CREATION_FIX
from .stacks import View, loops, place

MAX_TRACED = 8

IN_ORDER = "Make every member call the same collectives in order: look for a branch on rank or on local data."
SAME_STEPS = (
    "Run the same steps on every rank: decide to skip or stop together (all_reduce the flag), "
    "or wrap a DDP loop in model.join()."
)
SAME_BATCHES = "Give every rank the same number of batches, or wrap the loop in model.join()."
SKIP_TOGETHER = (
    "Skip on every rank or on none: all_reduce the flag first, or run the step anyway with its loss set to zero."
)
OWN_GROUP = "Give messages a group of their own outside the pool, or advance the iterator on every rank."


class Explanation:
    def __init__(self, graph: Graph, conflict: Conflict, blame: Blame) -> None:
        self._graph = graph
        self._conflict = conflict
        self._blame = blame
        self._stances = conflict.stances
        self._ops = [op for op in self._stances.values() if op is not None]
        self._culprit_left = bool(blame.culprits) and all(self._stances[r] is None for r in blame.culprits)
        self._quit = self._culprit_left and any(
            steps.exited_early(graph.standings[rank].exit, self._ops[0]) for rank in blame.culprits
        )
        strayed = conflict.has_p2p and any(d.op.call.path != d.expected.call.path for d in blame.departures.values())
        explained = bool(blame.errors or blame.shifts or blame.withheld)
        traced = [] if explained or self._quit else sorted(blame.culprits)[:MAX_TRACED]
        self._lapses = {rank: lapse for rank in traced if (lapse := lapse_of(graph, conflict, rank))}
        self._lapse = self._lapses.get(min(blame.culprits, default=-1))
        # Where steps are backward passes, a lapse that has none leaves the counts of steps alone.
        explained |= bool(self._lapse and not self._lapse.is_backward and any(op.step for op in self._ops))
        self._uneven = None if explained or self._quit or strayed else steps.uneven(graph, conflict, blame.culprits)
        self._about_creation = not blame.errors and self._is_about_creation()
        self.kind = self._kind()

    def _is_about_creation(self) -> bool:
        """A side is making a group, or uses one that the other side has not made."""
        used = {op.call.group for op in self._ops if makes_groups(op.call)}
        histories = self._graph.ledger.histories
        if not self._graph.job.watched:  # Logs list only the groups that a rank has used.
            return False
        if self._culprit_left or any(op.call.name == "init_process_group" for op in self._ops):
            return False
        return any(op.call.name == "new_group" for op in self._ops) or any(
            key not in histories[rank].groups and rank in self._graph.job.groups[key].ranks
            for rank in self._stances
            for key in used
        )

    def _kind(self) -> Kind:
        conflict = self._conflict
        if self._about_creation or self._blame.shifts:
            return "group-order"
        if self._uneven is not None or (self._lapse is not None and self._lapse.is_backward):
            return "uneven-steps"
        if self._culprit_left and self._lapse is None and not self._blame.withheld:
            return "rank-died"
        if conflict.has_p2p:
            return "p2p-mismatch"
        if conflict.form == "left":
            return "collective-mismatch" if self._blame.culprits else "rank-died"
        if conflict.form == "circle" and not self._blame.errors and not self._lapse and self._only_order_differs():
            return "group-order"
        return "collective-mismatch"

    def _only_order_differs(self) -> bool:
        """False where a side has left the others' loop, or went astray before the call that it is in."""
        earlier = any(d.op is not self._stances[rank] and d.op.index < self._index(rank)
                      for rank, d in self._blame.departures.items())  # fmt: skip
        return not earlier and not self._phase_advice() and len({bool(loops(op.call.path)) for op in self._ops}) == 1

    def _index(self, rank: int) -> float:
        op = self._stances[rank]
        return float("inf") if op is None else op.index

    def summary(self, proven: bool, likewise: set[int]) -> str:
        graph, blame = self._graph, self._blame
        stuck = any(
            graph.fate(rank) in (Fate.ALIVE, Fate.FINISHED) for r in self._conflict.meetings for rank in r.waiting
        )
        lead = "Failure" if not stuck else "Deadlock" if proven else "Stall"
        lead = "Start-up is stuck" if stuck and any(map(phases.is_starting, self._ops)) else lead
        if not blame.culprits:
            return f"{lead}: {name_ranks(blame.suspects)} {self._undecided()}."
        return f"{lead}: {words.who(blame.culprits | likewise, graph.processes)} {self._deed()}."

    def _undecided(self) -> str:
        if self._uneven is not None:
            return "ran different numbers of steps"
        if self._about_creation:
            return "disagree on which process groups to create"
        if self._conflict.form == "left":
            return "disagree: one side has finished, and the other still needs it"
        if self._conflict.form == "mismatch":
            return "disagree on " + ("a message's size or type" if self._conflict.has_p2p else "a collective")
        if self.kind == "group-order":
            return "use process groups in different orders"
        return "wait for each other" if len(self._blame.suspects) == 2 else "wait for one another in a circle"

    def _deed(self) -> str:
        blame = self._blame
        rank = min(blame.culprits)
        op = self._stances[rank]
        if blame.errors:
            then = "left the job" if op is None else f"went on to {op.call.name or 'a collective'}"
            return f"raised {blame.errors[rank].type} and {then}"
        if blame.shifts:
            return "fell out of step in a pool of process groups, through a send or receive"
        if blame.withheld:
            return "never sent a gradient back to the previous pipeline stage"
        if self._lapse is not None and not self._about_creation:
            return history.deed(self._lapse)
        if self._uneven is not None:
            if self._uneven.skipped is not None:
                return "skipped a backward pass" if rank in self._uneven.fewer else "ran an extra backward pass"
            return f"ran {'fewer' if rank in self._uneven.fewer else 'more'} steps than the others"
        if op is None:
            return "exited while others still needed " + ("it" if len(blame.culprits) == 1 else "them")
        if self._about_creation:
            return "did not create the same process groups as the others"
        if blame.intended:
            return f"named the wrong peer in a {op.call.name}"
        if self.kind == "group-order":
            return "used process groups in a different order from the others"
        if self._conflict.form == "left":
            return f"called {op.call.name} after its peers had finished"
        differing = self._differing()
        if differing:
            return f"called {op.call.name} with a different {differing}"
        return (
            "fell out of step with the others"
            if op.call.is_p2p or self._conflict.form == "circle"
            else f"called {words.named(op.call)} where the others called {words.named(self._other(rank).call)}"
        )

    def _other(self, rank: int) -> Op:
        side = max((side for side in self._conflict.sides if rank not in side), key=len)
        return next((op for op in side.values() if op is not None), self._ops[0])

    def _differing(self) -> str:
        """The argument that differs, where the operation itself is the same."""
        calls = {op.call for op in self._ops}
        if self._conflict.form != "mismatch" or (len({c.name for c in calls}) > 1 and not self._conflict.has_p2p):
            return ""
        fields = {"dtype": "dtype", "numel": "shape", "reduce_op": "reduce op", "peer": "root"}
        return next((word for name, word in fields.items() if len({getattr(c, name) for c in calls} - {None}) > 1), "")

    def why(self, likewise: set[int]) -> str:
        blame, job = self._blame, self._graph.job
        said = {rank: words.raised(e, place(e.frames), self._frames(rank)) for rank, e in blame.errors.items()}
        parts = [words.agreeing(ranks, text) for ranks, text in words.grouped(said)[:2]]
        parts += history.shifts_told(job, blame.shifts) if blame.shifts else []
        parts += self._lapses_told()
        if self._uneven is None or self._lapse is not None:
            parts.append(self._positions())
        else:
            parts.append(history.counts_told(self._graph, self._conflict, self._uneven))
        if self._uneven is None:
            parts += [
                history.departure_told(job, rank, departure, departure.op is self._stances[rank])
                for rank in sorted(blame.departures.keys() & blame.culprits - self._lapses.keys())[:2]
                if (departure := blame.departures[rank])
            ]
        parts += [f"rank {peer} is the one that waits for rank {rank}" for rank, peer in blame.intended.items()]
        parts += [
            f"rank {rank} has run its backward step and never sent rank {waiter} the gradient of its input"
            for rank, waiter in blame.withheld.items()
        ] or self._never_sent()
        parts += [f"the same goes for {name_ranks(likewise)}"] if likewise else []
        if not blame.culprits:
            parts.append("nothing shows which side is wrong")
        return " ".join(words.sentence(part) for part in parts if part)

    def _frames(self, rank: int) -> tuple[Frame, ...]:
        op = self._stances[rank]
        return View(self._graph.processes[rank]).frames if op is None else op.call.path

    def _lapses_told(self) -> list[str]:
        alike: dict[str, list[int]] = {}
        for rank, lapse in self._lapses.items():
            alike.setdefault(history.deed(lapse), []).append(rank)
        told = []
        for ranks in list(alike.values())[:2]:
            stance, ops = self._stances[ranks[0]], self._graph.processes[ranks[0]].ops
            told += history.lapse_told(ranks, self._lapses[ranks[0]], (stance or ops[-1]).index)
        return told

    def _never_sent(self) -> list[str]:
        """Of use only where messages have gone the other way."""
        return [
            f"rank {op.call.peer} has never sent rank {rank} anything"
            for rank, op in self._stances.items()
            if op is not None and op.call.name == "recv" and op.call.peer is not None
            if stages.never_sent(self._graph, op.call.peer, rank)
            and not stages.never_sent(self._graph, rank, op.call.peer)
        ][:2]

    def _positions(self) -> str:
        conflict, job = self._conflict, self._graph.job
        first, second = conflict.sides[0], conflict.sides[-1]
        making = [next(iter(side.values())) for side in (first, second)]
        if making[0] and making[0].call.name == "new_group" and not (making[1] and making[1].call.is_creation):
            call = f"{words.operation(making[0], job)}{words.at(place(making[0].call.path))}"
            extra = "an extra " * (len(first) <= len(second))
            made = f"{words.verb(first, 'is', 'are')} in {extra}{call}, which {name_ranks(second)} did not call"
            return f"{made}. {words.sentence(phases.waiting(job, second))}" if making[1] else made
        if conflict.form == "circle":
            # Each side is held in the operation after the one that needs it, which the next side must join.
            following = conflict.sides[1:] + conflict.sides[:1]
            return words.listed(
                f"{words.verb(side, 'waits', 'wait')} for {name_ranks(needed)} in {words.operation(op, job, False)}"
                + phases.within(op.call.frames)
                for side, needed in zip(conflict.sides, following, strict=True)
                if (op := next(iter(side.values())))
            )
        if conflict.form == "left":
            waiting, left = conflict.sides
            operation = words.operation(self._ops[0], job, details=False)
            return f"{name_ranks(waiting)} called {operation}, and {name_ranks(left)} finished without it"
        op = self._ops[0]
        said = {
            rank: words.arguments(theirs.call) if self._differing() else words.named(theirs.call)
            for rank, theirs in self._stances.items()
            if theirs is not None
        }
        sides = words.listed((f"{text} on {name_ranks(ranks)}" for ranks, text in words.grouped(said)), " and ")
        what = "message" if op.call.is_p2p else "collective"
        return f"{what}{'' if op.aligned else f' #{op.seq}'} on {words.group(job.groups[op.call.group])} is {sides}"

    def fix(self) -> str:
        if self._blame.errors:
            return "Mend that exception, and keep collectives out of `except` and `finally` blocks."
        if self._about_creation:
            return CREATION_FIX
        if self._blame.shifts:
            return OWN_GROUP
        ranks = sorted(self._stances, key=lambda rank: rank not in self._blame.culprits)
        used = phases.in_use([self._graph.processes[rank] for rank in (ranks[0], ranks[-1])])
        if self._blame.withheld:
            return next(
                filter(None, (f.no_gradients for f in used)), "Make each stage use the tensor that it receives."
            )
        if self._lapse is not None and self._lapse.skipped and self._lapse.is_backward:
            return SKIP_TOGETHER
        if self._uneven is not None:
            lengths = set(steps.loader_lengths(self._graph, self._conflict).values())
            usual = SAME_BATCHES if len(lengths) > 1 else SAME_STEPS
            return next(filter(None, (framework.uneven for framework in used)), usual)
        if advice := self._phase_advice():
            return advice
        if self._differing():
            return f"Use the same {self._differing()} on both sides" + (
                ": pad, or exchange sizes first." if self._differing() == "shape" else "."
            )
        if self.kind == "rank-died":
            return "Keep every rank in the job until its last operation: decide to stop together."
        if self.kind == "p2p-mismatch":
            if driver := next((f for f in used if f.uneven), None):
                return f"Look for a call that only some stages make. {driver.uneven}"
            return (
                "Give each send a matching recv, in the same order on both ranks. "
                "For a two-way exchange, use batch_isend_irecv."
            )
        if self.kind == "group-order":
            return "Use the groups in the same order on every rank."
        return " ".join([IN_ORDER, *[framework.mismatch for framework in used if framework.mismatch][:1]])

    def _phase_advice(self) -> str:
        """Of a phase that one side is in, or was in when it went astray, and another is not."""
        calls = [op.call for side in self._conflict.sides for op in islice(filter(None, side.values()), 1)]
        found = [{phase.advice for phase in phases.of_call(call)} - {""} for call in calls]
        shared = set.intersection(*found) if len(found) == len(self._conflict.sides) else set()
        earlier = [phase.advice for lapse in self._lapses.values() for phase in phases.of_call(lapse.stops[0])]
        return next(filter(None, (*earlier, *(text for advice in found for text in sorted(advice - shared)))), "")

    def sites(self) -> list[Site]:
        blame = self._blame
        found = []
        for rank in sorted(blame.culprits | blame.suspects):
            op = self._stances[rank]
            if rank in blame.errors:
                found += sites(rank, place(blame.errors[rank].frames), "diverged")
            elif rank in blame.shifts:
                found += sites(rank, place(blame.shifts[rank].message.call.path), "diverged")
            elif rank in self._lapses:
                found += sites(rank, place(self._lapses[rank].stops[0].path), "diverged")
            if rank in blame.departures and rank not in blame.errors:
                found += sites(rank, place(blame.departures[rank].op.call.path), "diverged")
            if op is not None:
                found += sites(rank, place(op.call.path), "diverged")
        return found
