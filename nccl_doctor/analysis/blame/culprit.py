"""Picks the side at fault in a conflict, or none.

`TIE_BREAKERS`, at the end of this file, lists the ways to decide, strongest first. `Judge.blame` tries them in order.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ...model import Failure, Op, State
from ..waitgraph import exceptions
from ..waitgraph.cycles import components, without
from ..waitgraph.graph import WaitGraph
from ..waitgraph.stacks import distributed_call, place
from . import flags, phase_loops, pipeline, round_robin, uneven_steps
from .call_pattern import LEVELS, LONG_RUN, PatternBreak, Patterns
from .conflicts import Conflict, Side, earlier_mismatch
from .first_divergence import MIN_REPEATS, Divergence, first_divergence
from .rank_only import RankOnlyCall, rank_only_calls
from .replicas import Replicas
from .wrong_peer import intended_peer

MAX_COMPARED = 64
"""The most ranks whose histories are compared. That is slow, and a wider tie is the program's fault, not one rank's."""

MAX_CLEAN_UP_CALLS = 8
"""A rank that has made more calls than this while handling an exception is simply running inside an `except` block."""

MAX_COINCIDENT_SEQ = 16
"""Up to this sequence number, two different groups may well be at the same collective by chance."""


@dataclass
class Blame:
    """Who is at fault in one conflict, and the evidence that decided it. The dicts are keyed by rank."""

    culprits: set[int] = field(default_factory=set)
    suspects: set[int] = field(default_factory=set)
    errors: dict[int, Failure] = field(default_factory=dict)
    """The exception of its own that a culprit was handling."""
    pattern_breaks: dict[int, PatternBreak] = field(default_factory=dict)
    intended: dict[int, int] = field(default_factory=dict)
    """The peer that a culprit's send or recv should have named."""
    shifts: dict[int, round_robin.Shift] = field(default_factory=dict)
    withheld: dict[int, int] = field(default_factory=dict)
    """The rank that waits for a gradient which the culprit, a pipeline stage, never sent."""
    rank_only: dict[int, RankOnlyCall] = field(default_factory=dict)
    """The collective that a culprit called under a branch on the rank."""
    by_rule: bool = False
    """Strong evidence decided: an exception, a majority, the source, or the rank's own history."""
    by_history: bool = False
    """Only the rank's history decided. A program may change its pattern on purpose, and forget one of its ranks."""

    @property
    def is_certain(self) -> bool:
        return self.by_rule and not self.by_history


class Judge:
    """Judges the conflicts of one job. `disputed` holds the ranks that are in any of them."""

    def __init__(self, graph: WaitGraph, disputed: set[int]) -> None:
        self._graph = graph
        self._patterns = Patterns(graph.matching, graph.has_reached)
        self._replicas = Replicas(graph, disputed)

    def blame(self, conflict: Conflict) -> Blame:
        case = _Case(self._graph, self._patterns, self._replicas, conflict, conflict.sides)
        for tie_breaker in TIE_BREAKERS:
            blame = tie_breaker(case)
            if blame is not None:
                return blame
        return Blame(suspects=_ranks(_sides_on_every_cycle(case)))


def divergence_of(graph: WaitGraph, conflict: Conflict, rank: int) -> Divergence | None:
    """Where a rank first did something else than the largest of the other sides."""
    others = max((side for side in conflict.sides if rank not in side), key=len, default={})
    return first_divergence(graph.processes[rank], (graph.processes[other] for other in others), _calls(conflict))


@dataclass
class _Case:
    """One conflict while it is being judged."""

    graph: WaitGraph
    patterns: Patterns
    replicas: Replicas
    conflict: Conflict
    sides: list[Side]
    """The sides that may still be at fault."""

    def undecided(self) -> Blame:
        return Blame(suspects=_ranks(self.sides))

    def narrow_to(self, sides: list[Side]) -> Blame | None:
        """Clears all other sides, unless `sides` is empty. When only one side is left, it is at fault."""
        self.sides = sides or self.sides
        return Blame(_ranks(self.sides)) if len(self.sides) == 1 else None

    def singles_out(self, sides: list[Side]) -> bool:
        """Whether these are some of the sides, but not all."""
        return 0 < len(sides) < len(self.sides)

    def acts_like_a_replica(self, side: Side) -> bool:
        return all(self.replicas.has_peer_with_same_calls(rank, self.conflict) for rank in side)

    @property
    def cycle_is_doubtful(self) -> bool:
        """Without sequence numbers, a p2p op that has finished can look unfinished, so the cycle may not exist."""
        return not self.conflict.certain and any(op.aligned for op in _calls(self.conflict))


# Strong evidence.


def _own_exception(case: _Case) -> Blame | None:
    """A rank was handling an exception of its own. One that every side has from the same line decides nothing."""
    errors = {}
    for rank, op in case.conflict.current_ops.items():
        error = _error_in_flight(case.graph, rank, op)
        if error is not None and not (case.conflict.form == "mismatch" and _came_of_the_call(error, op)):
            errors[rank] = error
    origins = {rank: (error.type, error.frames[:1]) for rank, error in errors.items()}
    shared = set.intersection(*({origins[rank] for rank in side if rank in origins} for side in case.sides))
    errors = {rank: error for rank, error in errors.items() if origins[rank] not in shared}
    return Blame(set(errors), errors=errors, by_rule=True) if errors else None


def _error_in_flight(graph: WaitGraph, rank: int, op: Op | None) -> Failure | None:
    """The exception that a rank is cleaning up after."""
    at_call = exceptions.own(op.error) if op is not None and op.state is not State.FAILED else None
    error = at_call or graph.statuses[rank].handling
    if error is None:
        return None
    ops = graph.processes[rank].ops
    since = [other for other in ops if other.error == error and graph.completion.is_finished(rank, other)]
    keeps_training = len(since) > MAX_CLEAN_UP_CALLS or len({other.step for other in since}) > 2
    return None if keeps_training else error


def _came_of_the_call(error: Failure, op: Op | None) -> bool:
    """Whether torch raised it on the data that this call received, as all_gather_object does on a senseless size."""
    if op is None or op.error == error or not distributed_call(error.frames[:1]):
        return False
    return place(op.call.path) is not None and place(op.call.path) == place(error.frames)


def _group_out_of_turn(case: _Case) -> Blame | None:
    """The ranks take groups from a pool in turn, and one side used up a turn on a p2p op."""
    shifts = round_robin.shifted(case.graph, case.conflict)
    return Blame(set(shifts), shifts=shifts, by_rule=True) if shifts else None


def _gradient_not_sent(case: _Case) -> Blame | None:
    """A pipeline stage ran its backward step and never sent a gradient back."""
    withheld = pipeline.withheld(case.graph, case.conflict)
    return Blame(set(withheld), withheld=withheld, by_rule=True) if withheld else None


def _outvoted(case: _Case) -> Blame | None:
    """One side is larger than every other, so the others are at fault."""
    votes = max(len(side) for side in case.sides)
    smaller = [side for side in case.sides if len(side) < votes]
    has_one_largest = len(smaller) == len(case.sides) - 1
    if not (case.conflict.is_vote and has_one_largest and _vote_is_reliable(case.graph, case.conflict, votes)):
        return None
    pattern_breaks = next(filter(None, _pattern_breaks(case, smaller)), {})  # These only explain the mistake.
    rank_only = rank_only_calls(case.graph, case.conflict)
    rank_only = rank_only if rank_only.keys() == _ranks(smaller) else {}
    return Blame(_ranks(smaller), pattern_breaks=pattern_breaks, rank_only=rank_only, by_rule=True)


def _vote_is_reliable(graph: WaitGraph, conflict: Conflict, votes: int) -> bool:
    """Whether the largest side would win even if all members of which there is no record voted against it."""
    if _is_between_worlds(graph, conflict):
        return False
    if graph.job.tracks_processes:
        unknown = len({rank for pending in conflict.pending_ops for rank in pending.no_evidence})
    elif _cycle_rests_on_full_buffer(graph, conflict) or _may_be_two_groups(graph, conflict):
        return False
    else:
        members = set.intersection(*(set(pending.group.ranks) for pending in conflict.pending_ops))
        recorded = {rank for rank, process in graph.processes.items() if process.lists_every_call}
        unknown = len(members - recorded - conflict.current_ops.keys())
    against = len(conflict.current_ops) - votes
    return unknown == 0 or votes > against + unknown


def _is_between_worlds(graph: WaitGraph, conflict: Conflict) -> bool:
    """A world's ranks run one program, so their number does not show that it is right and another world's is wrong."""
    worlds = [{graph.processes[rank].world for rank in side} for side in conflict.sides]
    return sum(map(len, worlds)) == len(set().union(*worlds))


def _cycle_rests_on_full_buffer(graph: WaitGraph, conflict: Conflict) -> bool:
    """A rank whose Flight Recorder buffer has overflowed may be waiting in an older operation than it seems to be."""
    return conflict.form == "cycle" and any(graph.processes[rank].overflowed for rank in conflict.current_ops)


def _may_be_two_groups(graph: WaitGraph, conflict: Conflict) -> bool:
    """Whether the sides may be in different groups that the logs do not tell apart.

    The lowest ranks have the same numbers in a subgroup as in the world. So if the smaller sides hold only the lowest
    ranks, and some ranks are unaccounted for, those sides may be in a subgroup.
    """
    size = graph.job.world_size
    size_is_doubtful = size % 2 == 1 and not graph.job.size_is_known
    if len(conflict.current_ops) >= size and not size_is_doubtful:
        return False
    if not any(pending.group.guessed and pending.op_id.seq <= MAX_COINCIDENT_SEQ for pending in conflict.pending_ops):
        return False
    largest = max(conflict.sides, key=len)
    return max(conflict.current_ops.keys() - largest.keys()) < min(largest)


def _stop_if_voters_are_hidden(case: _Case) -> Blame | None:
    """Members on which no agent reports could decide the vote, and a vote counts for more than what follows."""
    has_hidden_voters = any(pending.no_evidence for pending in case.conflict.pending_ops)
    return case.undecided() if case.conflict.is_vote and has_hidden_voters and case.graph.job.tracks_processes else None


def _called_under_branch_on_rank(case: _Case) -> Blame | None:
    """Only one side can reach the line of a collective that all members must call."""
    rank_only = rank_only_calls(case.graph, case.conflict)
    return Blame(set(rank_only), rank_only=rank_only, by_rule=True) if rank_only else None


def _set_flag_alone(case: _Case) -> Blame | None:
    """A callback told the trainer to stop, save, evaluate or log, and did not tell it on the other ranks."""
    found = flags.one_sided(case.graph, case.conflict)
    if found is None or len(found.ranks) > len(found.others):
        return None
    return Blame(set(found.ranks), by_rule=True, by_history=True)


def _created_group_alone(case: _Case) -> Blame | None:
    """One rank is in a new_group call that no other rank has made. Torch requires every rank to make it."""
    creating = {rank: op for rank, op in case.conflict.current_ops.items() if op and op.call.name == "new_group"}
    if len(creating) != 1 or not case.graph.job.records_group_creation:
        return None
    ((rank, op),) = creating.items()
    callers = [other for other, process in case.graph.processes.items() if op.call.group in process.groups]
    return Blame({rank}, by_rule=True) if callers == [rank] else None


def _stop_without_histories(case: _Case) -> Blame | None:
    """What follows compares the ranks' earlier calls, and needs those of every rank in the conflict."""
    ranks = case.conflict.current_ops
    can_compare = len(ranks) <= MAX_COMPARED and all(_has_history(case.graph, rank) for rank in ranks)
    return None if can_compare else case.undecided()


def _has_history(graph: WaitGraph, rank: int) -> bool:
    """Whether the record shows both a rank's earlier calls and which call it is now in."""
    process = graph.processes[rank]
    if process.records_waits:
        return True
    if not process.lists_every_call:
        return False
    if not process.records_completion:  # What has finished is then inferred from the calls of all other ranks.
        return len(graph.processes) == graph.job.world_size
    return not process.overflowed and any(op.call.name and op.state is not State.ENQUEUED for op in process.ops)


def _loaders_differ(case: _Case) -> Blame | None:
    """Loaders of different lengths explain whatever the sides did afterwards, so only the lengths can decide."""
    if not uneven_steps.differing_loader_lengths(case.graph, case.conflict):
        return None
    return (None if case.graph.job.hidden else _unusual_step_count(case)) or case.undecided()


def _stop_if_a_phase_was_uneven(case: _Case) -> Blame | None:
    """One side generated more tokens, say. Whatever is new in the other side's later calls follows from that."""
    return case.undecided() if phase_loops.uneven_phase(case.graph, case.conflict) else None


def _broke_own_pattern(case: _Case) -> Blame | None:
    """Every rank of a side departed from the sequence of calls that it had been repeating."""
    least_run = LONG_RUN if case.cycle_is_doubtful else 0
    for found in _pattern_breaks(case, case.sides):
        breaks = {rank: pattern_break for rank, pattern_break in found.items() if pattern_break.habit >= least_run}
        sides = [side for side in case.sides if side.keys() <= breaks.keys()]
        if case.singles_out(sides) and not all(map(case.acts_like_a_replica, sides)):
            return Blame(_ranks(sides), pattern_breaks=breaks, by_rule=True, by_history=True)
    return None


def _pattern_breaks(case: _Case, sides: list[Side]) -> Iterator[dict[int, PatternBreak]]:
    """The pattern breaks of these sides' ranks, at each level of detail in turn.

    A break does not count if another rank broke a pattern that it had kept for at least four times as long.
    """
    conflict = case.conflict
    channels = {pending.op_id.channel for pending in conflict.component or conflict.pending_ops}
    current_ops = [item for side in sides for item in side.items()][:MAX_COMPARED]
    for level in range(len(LEVELS)):
        found = {}
        for rank, op in current_ops:
            if pattern_break := case.patterns.pattern_break(rank, op, channels, level):
                found[rank] = pattern_break
        longest = max((pattern_break.habit for pattern_break in found.values()), default=0)
        yield {rank: pattern_break for rank, pattern_break in found.items() if pattern_break.habit * 4 > longest}


def _stop_if_cycle_is_doubtful(case: _Case) -> Blame | None:
    """A cycle that may not exist supports no weaker evidence than the break of a long pattern."""
    return case.undecided() if case.cycle_is_doubtful else None


def _diverged_from_peers(case: _Case) -> Blame | None:
    """Every rank of a side did as its peers for a while, and then did something that they have never done."""

    def diverged(rank: int) -> bool:
        divergence = divergence_of(case.graph, case.conflict, rank)
        return divergence is not None and divergence.habit >= MIN_REPEATS and not divergence.usually

    sides = [side for side in case.sides if all(map(diverged, side))]
    return Blame(_ranks(sides), by_rule=True, by_history=True) if case.singles_out(sides) else None


# Weak evidence.


def _stop_if_ranks_are_hidden(case: _Case) -> Blame | None:
    """What follows compares the sides with the whole world, and takes all ranks to run one program."""
    is_unclear = case.graph.job.hidden or _is_between_worlds(case.graph, case.conflict)
    return case.undecided() if is_unclear else None


def _exited_early(case: _Case) -> Blame | None:
    """A side called exit inside a loop, or on an earlier line than the operation that the others wait in."""
    awaited = _calls(case.conflict)[0]

    def exited(rank: int, op: Op | None) -> bool:
        return op is None and uneven_steps.exited_early(case.graph.statuses[rank].exit, awaited)

    return case.narrow_to([side for side in case.sides if all(exited(rank, op) for rank, op in side.items())])


def _unusual_step_count(case: _Case) -> Blame | None:
    """The sides ran different numbers of steps, and most ranks of the world agree with one of them."""
    uneven = uneven_steps.uneven(case.graph, case.conflict, set())
    if uneven is None or uneven.skipped is not None:
        return None
    votes = uneven_steps.loader_lengths(case.graph, case.conflict)
    if len(set(votes.values())) < 2:
        votes = uneven_steps.have_left(case.graph, case.conflict, uneven)
    usual, count = Counter(votes.values()).most_common(1)[0] if votes else (0, 0)
    if count * 2 <= len(votes):
        return None
    return case.narrow_to([side for side in case.sides if all(votes.get(rank, usual) != usual for rank in side)])


def _outvoted_earlier(case: _Case) -> Blame | None:
    """A side was the minority in a recent mismatch. Members that have not called this operation yet voted there."""
    for rank, op in case.conflict.current_ops.items():
        earlier = earlier_mismatch(case.graph, rank, op) if op is not None else None
        if earlier is not None and len(earlier) == 2 and len(earlier[0]) != len(earlier[1]):
            minority = min(earlier, key=len)
            return case.narrow_to([side for side in case.sides if side.keys() <= minority.keys()])
    return None


def _unlike_its_replicas(case: _Case) -> Blame | None:
    """The other sides made the same calls as ranks with the same role elsewhere in the job, and this side did not."""
    return case.narrow_to([side for side in case.sides if not case.acts_like_a_replica(side)])


def _named_wrong_peer(case: _Case) -> Blame | None:
    """Exactly one rank's send or recv names another peer than the one that waits for it."""
    peers = {rank: intended_peer(case.graph, rank, op) for side in case.sides for rank, op in side.items()}
    intended = {rank: peer for rank, peer in peers.items() if peer is not None}
    if len(intended) == 1 and case.conflict.form != "mismatch":
        return Blame(set(intended), intended=intended)
    return None


def _sides_on_every_cycle(case: _Case) -> list[Side]:
    """Narrows the suspects when nothing has decided. If there is a single culprit, every cycle passes through it.

    There may be several culprits, though, so this never narrows the suspects down to one side.
    """
    component = case.conflict.component
    central = [side for side in case.sides if component and not any(components(without(component, set(side))))]
    return central if len(central) > 1 else case.sides


def _ranks(sides: list[Side]) -> set[int]:
    return {rank for side in sides for rank in side}


def _calls(conflict: Conflict) -> list[Op]:
    """The current calls of the ranks that have not finished."""
    return [op for op in conflict.current_ops.values() if op is not None]


TIE_BREAKERS: tuple[Callable[[_Case], Blame | None], ...] = (
    _own_exception,
    _group_out_of_turn,
    _gradient_not_sent,
    _outvoted,
    _stop_if_voters_are_hidden,
    _called_under_branch_on_rank,
    _set_flag_alone,
    _created_group_alone,
    _stop_without_histories,
    _loaders_differ,
    _stop_if_a_phase_was_uneven,
    _broke_own_pattern,
    _stop_if_cycle_is_doubtful,
    _diverged_from_peers,
    _stop_if_ranks_are_hidden,
    _exited_early,
    _unusual_step_count,
    _outvoted_earlier,
    _unlike_its_replicas,
    _named_wrong_peer,
)
"""The first to return a Blame decides. One that returns None passes the conflict on, perhaps with fewer sides.

A `_stop_` entry names suspects only. It applies where the evidence is too thin for the entries after it.
"""
