"""Finds where a rank first did something else than its peers, however long ago.

When a rank skips a call, its later calls silently match the wrong calls of its peers, and the job may hang only
thousands of steps later. By then the skip is no longer in the history of calls. It is still in the transition counts
(`Process.trail`), which say how often each event directly followed each other event. An event is a call, or a point in
the training loop such as a new batch; see `Transition`.

A divergence is a transition that the peers did not make. It either skips events of theirs, or adds events of its own.
"""

from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from ...model import Call, Frame, Op, Process, Transition
from ..waitgraph.stacks import comes_before, loops, place

MAX_PEERS = 3

MIN_REPEATS = 2
"""What a rank has done this often counts as its normal behaviour."""

_EventKey = Hashable
"""What identifies an event across ranks. See `_key`."""

_IsRelevant = Callable[[Call], bool]


class Divergence(NamedTuple):
    skipped: bool
    """The rank skipped events. If False, it added events that its peers do not have."""
    stops: list[Call]
    """The events that were skipped or added, the most relevant one first."""
    step: int
    """The training step in which that happened, from 0."""
    calls: int
    """How many calls the rank had made by then."""
    habit: int
    """How many times the rank had done as its peers do before that. 0 if it was the peers that changed."""
    times: int = 1
    """How often the rank has diverged in this way."""
    usually: int = 0
    """How often its peers have done the same."""
    since: int = 0
    """The index of the first call that the divergence affects."""

    @property
    def is_backward(self) -> bool:
        return self.stops[0].name == "backward"


def first_divergence(process: Process, peers: Iterable[Process], waited: Sequence[Op]) -> Divergence | None:
    """The first divergence that is relevant to `waited`, the operations that ranks now wait in."""
    directions = _p2p_directions(process)
    alike = (peer for peer in peers if peer.world == process.world)  # Another world runs another program.
    comparable = [peer for peer in islice(alike, MAX_PEERS) if peer.trail and _p2p_directions(peer) == directions]
    is_relevant = _relevance([process, *comparable], waited)
    if not comparable:
        return _skipped_step(process, is_relevant)
    return _first(process, comparable, is_relevant) or _added_by_all_peers(process, comparable, is_relevant)


def iteration_of(process: Process, event: Call) -> list[Call]:
    """The events of the shortest loop iteration that leads from this event, through others, back to it."""
    flow, key = _Flow([process]), _key(event)
    between = flow.shortest_path(flow.successors.get(key, ()), goals={key}, avoid=key)
    return [flow.events[found][0] for found in between]


def _key(event: Call | None) -> _EventKey:
    """Leaves out the group and the peer, which differ between ranks that run the same line."""
    return event and (event.name, event.path, event.inner, event.program)


class _Flow:
    """The transitions of one rank, or of several taken together, as a graph of events."""

    def __init__(self, processes: Iterable[Process]) -> None:
        self.events: dict[_EventKey, list[Call]] = {}
        self.successors: dict[_EventKey, dict[_EventKey, int]] = {}
        """How often each event followed each other one, on the rank on which it did so most often."""
        for process in processes:
            counts: Counter[tuple[_EventKey, _EventKey]] = Counter()
            for transition in process.trail:
                source, target = _key(transition.source), _key(transition.target)
                counts[source, target] += transition.count
                self.events.setdefault(target, []).append(transition.target)
            for (source, target), count in counts.items():
                successors = self.successors.setdefault(source, {})
                successors[target] = max(count, successors.get(target, 0))

    def count(self, transition: Transition) -> int:
        return self.successors.get(_key(transition.source), {}).get(_key(transition.target), 0)

    def calls(self, keys: list[_EventKey]) -> list[Call]:
        return [event for key in keys for event in self.events[key]]

    def shortest_path(
        self, starts: Iterable[_EventKey], goals: Container[_EventKey], avoid: _EventKey
    ) -> list[_EventKey]:
        """The events from one of `starts` up to, and not including, one of `goals`. Empty if there is no such path."""
        paths = {start: [start] for start in starts if start != avoid}
        reached = list(paths)
        for event in reached:
            for following in self.successors.get(event, ()):
                if following in goals:
                    return paths[event]
                if following not in paths and following != avoid:
                    paths[following] = [*paths[event], following]
                    reached.append(following)
        return []


def _p2p_directions(process: Process) -> set[tuple[str, bool]]:
    """Whether the rank regularly sends to, and receives from, higher and lower ranks.

    This tells the first, middle and last stages of a pipeline apart. They run one program and rightly differ.
    """
    counts: Counter[tuple[str, bool]] = Counter()
    for transition in process.trail:
        call = transition.target
        if call.is_p2p:
            peer_is_higher = (call.peer or 0) > (process.rank or 0)
            counts[call.name, peer_is_higher] += transition.count
    return {direction for direction, count in counts.items() if count >= MIN_REPEATS}


def _relevance(processes: list[Process], waited: Sequence[Op]) -> _IsRelevant:
    """A test for events that can have put `waited` out of step: calls on the same groups, and backward passes."""
    groups = {op.call.group for op in waited}
    has_p2p = any(op.call.is_p2p for op in waited)
    training_lines = _training_backward_lines(processes)

    def is_relevant(event: Call) -> bool:
        if event.name == "backward":
            return place(event.path) in training_lines
        return has_p2p if event.is_p2p else event.group in groups

    return is_relevant


def _training_backward_lines(processes: list[Process]) -> set[Frame | None]:
    """The lines whose backward passes train the model: the most frequent one, and any during which a call is made.

    Another backward pass, such as one for a plot, concerns only its own rank.
    """
    passes: Counter[Frame | None] = Counter()
    lines = set()
    for process in processes:
        for transition in process.trail:
            source, target = transition.source, transition.target
            if target.name == "backward":
                passes[place(target.path)] += transition.count
            elif source and source.name == "backward" and place(source.path) == place(target.path):
                lines.add(place(source.path))
    lines.update(line for line, _ in passes.most_common(1))
    return lines


def _by_relevance(events: list[Call], is_relevant: _IsRelevant) -> list[Call]:
    """Sorts relevant events first, and among those a backward pass. Empty if no event is relevant."""
    ordered = sorted(events, key=lambda event: (not is_relevant(event), event.name != "backward"))
    return ordered if ordered and is_relevant(ordered[0]) else []


def _skipped_step(process: Process, is_relevant: _IsRelevant) -> Divergence | None:
    """For a rank with no comparable peer: it drew a batch and, unusually, went straight on to the next one."""
    for transition in process.trail:
        is_batch_to_batch = transition.target.name == "batch" and transition.source == transition.target
        is_rare = transition.habit >= max(MIN_REPEATS, 2 * transition.count)
        if not (is_batch_to_batch and is_rare):
            continue
        if events := _by_relevance(iteration_of(process, transition.target), is_relevant):
            step = _step(process, transition, events[0], skipped=True)
            return Divergence(True, events, step, transition.calls, transition.habit, transition.count)
    return None


def _added_by_all_peers(process: Process, peers: list[Process], is_relevant: _IsRelevant) -> Divergence | None:
    """The peers may all have done something new in one step, such as their first evaluation, and this rank not."""
    theirs = [_first(peer, [process], is_relevant) for peer in peers]
    first = theirs[0]
    if first is None or any(other is None or other.skipped or other.step != first.step for other in theirs):
        return None
    return first._replace(skipped=True, habit=0, times=1, usually=0)


def _first(process: Process, peers: list[Process], is_relevant: _IsRelevant) -> Divergence | None:
    """The first transition that the rank made more often than its peers, and that skips or adds a relevant event.

    One that the peers never made comes first, since the other counts may differ only as a consequence.
    """
    mine, theirs = _Flow([process]), _Flow(peers)
    for transition in sorted(process.trail, key=lambda transition: theirs.count(transition) > 0):
        times, usually = mine.count(transition), theirs.count(transition)
        if times <= usually or not _also_does_as_peers(transition, mine, theirs):
            continue
        skipped, events = _skipped_or_added(transition, mine, theirs)
        events = _by_relevance(events, is_relevant)
        if not events:
            continue
        # If the peers make this transition too, the rank may just be ahead. Only a skipped backward is never normal.
        # A call that follows itself, as for each bucket or buffer, skips nothing.
        repeats = bool(transition.target.group) and _key(transition.source) == _key(transition.target)
        if usually and (repeats or not (skipped and events[0].name == "backward")):
            continue
        step = _step(process, transition, events[0], skipped)
        since = transition.calls if transition.target.group else transition.calls + 1
        return Divergence(skipped, events, step, transition.calls, transition.habit, times, usually, since)
    return None


def _also_does_as_peers(transition: Transition, mine: _Flow, theirs: _Flow) -> bool:
    """Whether the rank at other times did as its peers do after the same event. One with another role never does."""
    source = _key(transition.source)
    if transition.source is None or source not in theirs.successors:
        return False
    alternatives = mine.successors[source].keys() - {_key(transition.target)}
    return not alternatives.isdisjoint(theirs.successors[source])


def _skipped_or_added(transition: Transition, mine: _Flow, theirs: _Flow) -> tuple[bool, list[Call]]:
    """Whether the transition skips events of the peers or adds some, and which events those are."""
    assert transition.source is not None
    source, target = _key(transition.source), _key(transition.target)
    shared_loops = _loops(transition.source) & _loops(transition.target)
    if target in theirs.events:
        starts = (key for key in theirs.successors[source] if key != target)
        bypassed = theirs.calls(theirs.shortest_path(starts, goals={target}, avoid=source))
        if any(event.name == "batch" for event in bypassed):
            return True, []  # The rank bypassed whole steps, so its loop just ended sooner.
        peers_left_loop = bool(bypassed) and not any(shared_loops <= _loops(event) for event in bypassed)
        if peers_left_loop and transition.target.name != "epoch":
            return False, [transition.target]  # The rank ran one more iteration of an inner loop.
        return True, bypassed
    added = mine.shortest_path([target], goals=theirs.events, avoid=source)
    if not added and transition.source.name == "forward" and loops(transition.source.path) != shared_loops:
        # The rank left the loop after the forward pass of its last step.
        rest_of_step = theirs.calls(theirs.shortest_path(theirs.successors[source], goals={source}, avoid=source))
        return True, [event for event in rest_of_step if event.name == "backward"]
    if len(added) == 1 and _takes_the_place_of_a_call(transition, mine, theirs):
        return False, []
    only_theirs = [key for key in theirs.successors[source] if key not in mine.events]
    if any(theirs.events[key][0].group for key in theirs.shortest_path(only_theirs, goals=mine.events, avoid=source)):
        return False, []  # Each side makes the same call from a line of its own.
    return False, mine.calls(added)


def _takes_the_place_of_a_call(transition: Transition, mine: _Flow, theirs: _Flow) -> bool:
    """Whether the rank made its call from another line, and then went on as its peers do after the same call."""
    after = mine.successors.get(_key(transition.target), {}).keys()
    usual = theirs.successors[_key(transition.source)].keys()
    same_calls = (key for key in usual if theirs.events[key][0].name == transition.target.name)
    return after.isdisjoint(usual) and any(after & theirs.successors.get(key, {}).keys() for key in same_calls)


def _loops(event: Call) -> frozenset[tuple[str, int]]:
    return loops(event.path) or frozenset()


def _step(process: Process, transition: Transition, event: Call, skipped: bool) -> int:
    """The step, from 0, in which a transition first skipped or added this event.

    Steps are counted by backward passes. Where a loop has none or several, they are counted by its iterations.
    """
    targets = (other.target for other in process.trail)
    passes = {place(target.path): target for target in targets if target.name == "backward"}
    batches = transition.visits if transition.source is not None and transition.source.name == "batch" else 0
    has_one_backward = len(passes) == 1 or (event.name == "backward" and not passes)
    # A pipeline runs several passes for each batch. Otherwise passes are the better count, because a loader that
    # prefetches has drawn one batch too many.
    if has_one_backward and not 0 < batches <= transition.steps:
        before_backward = event.name == "backward" or comes_before(event.path, next(iter(passes.values())).path)
        return transition.steps if before_backward else max(0, transition.steps - 1)
    if batches:
        return batches - 1
    return _iteration(process, transition, event, skipped)


def _iteration(process: Process, transition: Transition, event: Call, skipped: bool) -> int:
    """The iteration, from 0, of a loop that has neither a DataLoader nor a single backward pass."""
    if transition.usual is None:  # The source event had not been left before, so this is the first or second iteration.
        earlier = (other.target for other in process.trail if other.calls < transition.calls)
        return 1 if skipped and _key(event) in map(_key, earlier) else 0
    already_counted = not skipped and comes_before(transition.usual.path, event.path)
    return max(0, transition.habit - 1) if already_counted else transition.habit
