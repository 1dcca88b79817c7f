"""Puts a judged conflict into words: what happened, what to do, and at which lines. `conflict_reason` says why."""

from dataclasses import dataclass

from ...model import Op, Site
from .. import phases, words
from ..blame.classify import Classification
from ..blame.judging import Judged
from ..detection import Text, sites
from ..waitgraph.rank_status import RankState
from ..waitgraph.stacks import place
from ..wording import Wording
from . import advice, history
from .conflict_reason import reason


@dataclass(frozen=True)
class Disagreement:
    judged: Judged
    classification: Classification
    proven: bool

    def describe(self, say: Wording) -> Text:
        found, (conflict, blame, likewise) = self.classification, self.judged
        if blame.culprits:
            what = f"{say.who(blame.culprits | likewise)} {_mistake(say, found)}"
        else:
            what = f"{say.ranks(blame.suspects)} {_undecided(found)}"
        if not conflict.certain and say.graph.job.outcome.state == "running":
            what += ", and the job may only be slow"
        return Text(self._lead(), what, reason(say, found, likewise), _fix(found))

    def _lead(self) -> str:
        found = self.classification
        waiting = (rank for pending in found.conflict.pending_ops for rank in pending.waiting)
        if not any(found.graph.state(rank) in (RankState.ALIVE, RankState.FINISHED) for rank in waiting):
            return "Failure"
        if not found.uneven and any(
            op and phases.is_starting(found.graph.processes[rank], op) for rank, op in found.current_ops.items()
        ):
            return "Start-up is stuck"
        return "Deadlock" if self.proven else "Stall"


def _fix(found: Classification) -> str:
    if found.set_flag is not None:
        return found.set_flag.flag.advice
    return found.uneven_phase.uneven if found.uneven_phase else advice.for_conflict(found)


def _unit(found: Classification) -> str:
    return found.uneven_phase.unit if found.uneven_phase else "steps"


def _undecided(found: Classification) -> str:
    if found.set_flag is not None:
        return f"disagree on {found.set_flag.flag.text}"
    if found.uneven is not None:
        return f"ran different numbers of {_unit(found)}"
    if found.about_creation:
        return "disagree on which process groups to create"
    if found.conflict.form == "left":
        return "disagree: one side has finished, and the other still needs it"
    if found.conflict.form == "mismatch":
        return "disagree on " + ("a p2p op's size or type" if found.conflict.has_p2p else "a collective")
    if found.kind == "group-order":
        return "use process groups in different orders"
    return "wait for each other" if len(found.blame.suspects) == 2 else "wait for one another in a cycle"


def _mistake(say: Wording, found: Classification) -> str:
    """What the culprits did: an earlier mistake if one is known, or else how their present call differs."""
    rank = min(found.blame.culprits)
    op = found.current_ops[rank]
    if earlier := _earlier_mistake(say, found, rank):
        return earlier
    if op is None:
        return f"exited while others still needed {words.it(found.blame.culprits)}"
    if found.about_creation:
        return "did not create the same process groups as the others"
    if found.blame.intended:
        return f"named the wrong peer in a {op.call.name}"
    if found.kind == "group-order":
        return "used process groups in a different order from the others"
    if found.conflict.form == "left":
        return f"called {say.call(op.call)} after its peers had finished"
    return _different_call(say, found, op, _call_of_others(found, rank))


def _earlier_mistake(say: Wording, found: Classification, rank: int) -> str:
    blame, uneven, op = found.blame, found.uneven, found.current_ops[rank]
    if blame.errors:
        then = "left the job" if op is None else f"went on to {say.call(op.call) or 'a collective'}"
        return f"raised {blame.errors[rank].type} and {then}"
    if blame.shifts:
        return "fell out of step in a pool of process groups, through a send or receive"
    if blame.withheld:
        return "never sent a gradient back to the previous pipeline stage"
    if found.set_flag is not None:
        return history.flag_mistake(found.set_flag, rank)
    if found.divergence is not None and not found.about_creation:
        return history.mistake(say, found.divergence)
    if rank in blame.rank_only:
        alone = "alone called" if len(blame.culprits) == 1 else "called"
        return f"{alone} {say.call(blame.rank_only[rank].op.call)}, under a branch on the rank"
    if uneven is None:
        return ""
    if uneven.skipped is not None:
        return "skipped a backward pass" if rank in uneven.fewer else "ran an extra backward pass"
    return f"ran {'fewer' if rank in uneven.fewer else 'more'} {_unit(found)} than the others"


def _different_call(say: Wording, found: Classification, own: Op, theirs: Op) -> str:
    name, argument = say.call(own.call), found.differing()
    if argument and found.lines_differ():
        here, there = words.at(place(own.call.path)), words.at(place(theirs.call.path))
        return f"called {name}{here}, which paired with the others' {name}{there}"
    if argument:
        return f"called {name} with a different {argument}"
    if own.call.is_p2p:
        return f"called {name} {say.peer(own.call)}, which has no matching {'recv' if name == 'send' else 'send'}"
    if found.conflict.form == "cycle":
        called, needed = (say.operation(op, numbered=False) for op in (own, theirs))
        return f"called {called} while others waited in {needed}"
    return f"called {name} where the others called {say.call(theirs.call)}"


def _call_of_others(found: Classification, rank: int) -> Op:
    side = max((side for side in found.conflict.sides if rank not in side), key=len, default={})
    return next((op for op in side.values() if op is not None), found.ops[0])


def divergence_sites(found: Classification) -> list[Site]:
    """For each culprit and suspect: where it first went wrong, if that is known, and then its present call."""
    blame, lines = found.blame, []
    for rank in sorted(blame.culprits | blame.suspects):
        paths = []
        if rank in blame.errors:
            paths.append(blame.errors[rank].frames)
        elif rank in blame.shifts:
            paths.append(blame.shifts[rank].message.call.path)
        elif found.set_flag is not None:
            paths.append(found.set_flag.event.path)
        elif rank in blame.rank_only:
            paths.append(blame.rank_only[rank].op.call.path)
        elif rank in found.divergences:
            paths.append(found.divergences[rank].stops[0].path)
        if rank in blame.pattern_breaks and rank not in blame.errors:
            paths.append(blame.pattern_breaks[rank].op.call.path)
        if (op := found.current_ops[rank]) is not None:
            paths.append(op.call.path)
        lines += [site for path in paths for site in sites(rank, place(path), "diverged")]
    return lines
