"""Puts a judged conflict into words: its kind, why it happened, and what to do."""

from ..model import Kind, Op, Site, name_ranks
from . import steps, words
from .blame import Blame
from .conflicts import Conflict
from .fates import Fate
from .graph import Graph
from .root import sites
from .setup import CREATION_FIX
from .stacks import loops, place

IN_ORDER = "Make every member call the same collectives in order: look for a branch on rank or on local data."
SAME_STEPS = (
    "Run the same steps on every rank: decide to skip or stop together (all_reduce the flag), "
    "or wrap a DDP loop in model.join()."
)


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
        self._uneven = None if blame.errors or self._quit or strayed else steps.uneven(graph, conflict, blame.culprits)
        self._about_creation = not blame.errors and self._is_about_creation()
        self.kind = self._kind()

    def _is_about_creation(self) -> bool:
        """A side is making a group, or uses one that the other side has not made."""
        used = {op.call.group for op in self._ops}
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
        if self._about_creation:
            return "group-order"
        if self._uneven is not None:
            return "uneven-steps"
        if self._culprit_left:
            return "rank-died"
        if conflict.has_p2p:
            return "p2p-mismatch"
        if conflict.form == "left":
            return "collective-mismatch" if self._blame.culprits else "rank-died"
        if conflict.form == "circle" and not self._blame.errors and self._only_order_differs():
            return "group-order"
        return "collective-mismatch"

    def _only_order_differs(self) -> bool:
        """False where a side has left the others' loop, or went astray before the call that it is in."""
        earlier = any(d.op is not self._stances[rank] and d.op.index < self._index(rank)
                      for rank, d in self._blame.departures.items())  # fmt: skip
        return not earlier and len({bool(loops(op.call.path)) for op in self._ops}) == 1

    def _index(self, rank: int) -> float:
        op = self._stances[rank]
        return float("inf") if op is None else op.index

    def summary(self, proven: bool) -> str:
        graph, blame = self._graph, self._blame
        stuck = any(
            graph.fate(rank) in (Fate.ALIVE, Fate.FINISHED) for r in self._conflict.meetings for rank in r.waiting
        )
        lead = "Failure" if not stuck else "Deadlock" if proven else "Stall"
        if not blame.culprits:
            return f"{lead}: {name_ranks(blame.suspects)} {self._undecided()}."
        return f"{lead}: {words.who(blame.culprits, graph.processes)} {self._deed()}."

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
            else (f"called {op.call.name} where the others called {self._other(rank).call.name}")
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

    def why(self) -> str:
        blame = self._blame
        parts = []
        if blame.errors:
            said = {r: f"raised {words.error(e)}{words.at(place(e.frames))}" for r, e in blame.errors.items()}
            parts += [f"{name_ranks(ranks)} {text}, and is cleaning up" for ranks, text in words.grouped(said)[:2]]
        if self._uneven is not None:
            parts.append(self._counts(self._uneven))
        else:
            parts.append(self._positions())
            parts += [self._departure(rank) for rank in sorted(blame.departures.keys() & blame.culprits)[:2]]
        parts += [f"rank {peer} is the one that waits for rank {rank}" for rank, peer in blame.intended.items()]
        if not blame.culprits:
            parts.append("nothing shows which side is wrong")
        return " ".join(words.sentence(part) for part in parts if part)

    def _positions(self) -> str:
        conflict, job = self._conflict, self._graph.job
        if conflict.form == "circle":
            # Each side is held in the operation after the one that needs it, which the next side must join.
            following = conflict.sides[1:] + conflict.sides[:1]
            return words.listed(
                f"{words.verb(side, 'waits', 'wait')} for {name_ranks(needed)} in {words.operation(op, job, False)}"
                for side, needed in zip(conflict.sides, following, strict=True)
                if (op := next(iter(side.values())))
            )
        if conflict.form == "left":
            waiting, left = conflict.sides
            operation = words.operation(self._ops[0], job, details=False)
            return f"{name_ranks(waiting)} called {operation}, and {name_ranks(left)} finished without it"
        op = self._ops[0]
        said = {
            rank: words.arguments(theirs.call) if self._differing() else theirs.call.name
            for rank, theirs in self._stances.items()
            if theirs is not None
        }
        sides = words.listed((f"{text} on {name_ranks(ranks)}" for ranks, text in words.grouped(said)), " and ")
        what = "message" if op.call.is_p2p else "collective"
        return f"{what}{'' if op.aligned else f' #{op.seq}'} on {words.group(job.groups[op.call.group])} is {sides}"

    def _departure(self, rank: int) -> str:
        op, expected, _ = self._blame.departures[rank]
        before = f"{expected.call.name}{words.at(place(expected.call.path))}"
        if (op.call.name, op.call.path) == (expected.call.name, expected.call.path):
            before = words.operation(expected, self._graph.job).replace(f" #{expected.seq}", "")
        if op is self._stances[rank]:
            return f"in earlier rounds, rank {rank} called {before} at this point"
        what = f"{words.operation(op, self._graph.job, False)}{words.at(place(op.call.path))}"
        return f"rank {rank} left its pattern earlier, with {what}, where it used to call {before}"

    def _counts(self, uneven: steps.Uneven) -> str:
        processes = self._graph.processes
        if uneven.skipped is not None:
            where = words.at(place(uneven.skipped.call.path))
            return f"{name_ranks(uneven.fewer)} came to {uneven.skipped.call.name}{where} without a backward pass"
        lengths = steps.loader_lengths(self._graph, self._conflict)
        (few, size), *rest = words.grouped({r: str(n) for r, n in lengths.items()}) or [([], "")]
        if rest:
            whose = f"rank {few[0]}'s DataLoader has" if len(few) == 1 else f"the DataLoaders of {name_ranks(few)} have"
            others = "; ".join(f"on {name_ranks(ranks)} it has {n}" for ranks, n in rest[:3])
            if len(rest) == 1 and len(rest[0][0]) > len(few):
                others = f"the others' have {rest[0][1]}"
            return f"{whose} {words.count(int(size), 'batch', 'batches')}; {others}"
        short, long = self._stances[uneven.fewer[0]], self._stances[uneven.more[0]]
        assert long is not None
        done = processes[uneven.fewer[0]].steps if short is None else short.step or 0
        after = f" after {words.count(done, 'backward pass', 'backward passes')}" if done else ""
        reached = f", with {long.step} begun" if done and long.step != done else ""
        return (
            f"{name_ranks(uneven.fewer)} left the loop{after}; "
            f"{words.verb(uneven.more, 'is', 'are')} still in it{words.at(place(long.call.path))}{reached}"
        )

    def fix(self) -> str:
        if self._blame.errors:
            return "Mend that exception, and keep collectives out of `except` and `finally` blocks."
        if self._about_creation:
            return CREATION_FIX
        if self._uneven is not None:
            if len(set(steps.loader_lengths(self._graph, self._conflict).values())) > 1:
                return "Give every rank the same number of batches, or wrap the loop in model.join()."
            return SAME_STEPS
        if self._differing():
            return f"Use the same {self._differing()} on both sides" + (
                ": pad, or exchange sizes first." if self._differing() == "shape" else "."
            )
        if self.kind == "rank-died":
            return "Keep every rank in the job until its last operation: decide to stop together."
        if self.kind == "p2p-mismatch":
            return (
                "Give each send a matching recv, in the same order on both ranks. "
                "For a two-way exchange, use batch_isend_irecv."
            )
        if self.kind == "group-order":
            return "Use the groups in the same order on every rank."
        return IN_ORDER

    def sites(self) -> list[Site]:
        blame = self._blame
        found = []
        for rank in sorted(blame.culprits | blame.suspects):
            op = self._stances[rank]
            if rank in blame.errors:
                found += sites(rank, place(blame.errors[rank].frames), "diverged")
            elif rank in blame.departures:
                found += sites(rank, place(blame.departures[rank].op.call.path), "diverged")
            if op is not None:
                found += sites(rank, place(op.call.path), "diverged")
        return found
