"""A group's operations side by side, with one column for each set of ranks that called alike."""

from collections.abc import Hashable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from ..analysis import Wording, words
from ..analysis.blame.first_divergence import first_divergence
from ..analysis.explain import history
from ..analysis.waitgraph.backends import Channel, channel, signature
from ..analysis.waitgraph.matching import OpId
from ..analysis.waitgraph.stacks import place
from ..model import Op
from .marks import ORDER, Mark, briefly, most_important

BEFORE, AFTER = 8, 3  # Operations that are shown around the one that ranks wait in.
MADE_UP = 1 << 40
MAX_COLUMNS = 8
MAX_CHANNELS = 64
SAMPLED = 16  # So many members' whole histories are searched for the first difference.


class Cell(NamedTuple):
    name: str
    arguments: str
    place: str
    is_open: bool


UNRECORDED = Cell("", "", "", False)
"""A call that may or may not have been made. None stands for a call that is known not to have been made."""


class Column(NamedTuple):
    name: str
    mark: Mark
    cells: list[Cell | None]


class Alignment(NamedTuple):
    title: str
    numbers: list[int]
    columns: list[Column]
    diverged: int | None
    """The number of the first operation on which the members differ."""
    remark: str

    def label(self, number: int) -> str:
        return _label(number)


def _label(number: int) -> str:
    """A dump that has lost its counts pairs only the oldest unfinished calls, under made-up numbers."""
    return f"#{number}" if number < MADE_UP else "open"


class Alignments:
    def __init__(self, say: Wording, marks: Mapping[int, Mark]) -> None:
        self._say = say
        self._graph = graph = say.graph
        self._marks = marks
        self._known: dict[Channel, Alignment] = {}
        # On each channel: the first mismatch or, without one, the operation that most ranks wait in.
        waited = [pending for pending in graph.pending_ops.values() if pending.op_id.seq > 0 and pending.waiting]
        waited.sort(key=lambda m: (m.mismatched, 0 if m.mismatched else len(m.waiting), -m.op_id.seq))
        self._stuck = {pending.op_id.channel: pending for pending in waited}

    def channels(self, rank: int) -> list[Channel]:
        """The groups and pairs of a rank: first where it differs or is missed, then where it waits, then its latest."""
        graph = self._graph
        held = [graph.matching.op_id(rank, blocker.op).channel for blocker in graph.blockers.get(rank, ())]
        ops = graph.matching.histories[rank].ops if rank in graph.processes else []
        latest = dict.fromkeys(op.call for op in reversed(ops) if not op.call.is_creation)
        stuck = [key for key in held if key in self._stuck]
        missed = [key for key, m in self._stuck.items() if rank in m.missing[:SAMPLED] and rank not in m.ops]
        missed.sort(key=lambda key: (self._stuck[key].is_aligned, -len(self._stuck[key].waiting)))
        differing = [key for key in stuck if self._stuck[key].mismatched]
        found = dict.fromkeys((*differing, *missed, *stuck, *(channel(rank, call) for call in latest)))
        return list(islice(found, MAX_CHANNELS))

    def title(self, key: Channel) -> str:
        group = self._say.group(self._graph.job.groups[key.group])
        if key.sender is None and key.receiver is None:
            return f"{group} (jax set-up)" if key.backend == "jax" else group
        job = self._graph.job
        name = self._say.rank if job.worlds or job.outsiders else str
        sender, receiver = ("any" if end is None else name(end) for end in (key.sender, key.receiver))
        tag = f", {key.lane}" if key.lane.startswith("tag") else ""
        return f"{sender} → {receiver} on {group}{tag}"

    def of(self, key: Channel) -> Alignment:
        if key not in self._known:
            self._known[key] = self._align(key)
        return self._known[key]

    def is_ready(self, key: Channel) -> bool:
        return key in self._known

    def _align(self, key: Channel) -> Alignment:
        graph = self._graph
        members = [rank for rank in graph.matching.members(OpId(key, 1)) if rank in self._marks]
        members.sort(key=lambda rank: (ORDER[self._marks[rank]], rank))
        histories = graph.matching.histories
        calls = {rank: histories[rank].channels.get(key, {}) if rank in histories else {} for rank in members}
        sampled = {rank: calls[rank] for rank in (*members[: SAMPLED // 2], *members[-SAMPLED // 2 :])}
        diverged, remark = min(self._divergences(key, sampled), key=lambda found: found[0], default=(None, ""))
        last = max((max(numbered, default=0) for numbered in sampled.values()), default=0)
        focus = self._stuck[key].op_id.seq if key in self._stuck else last
        wanted = {*range(focus - BEFORE, focus + AFTER + 1), *(range(diverged - 2, diverged + 3) if diverged else ())}
        numbers = [n for n in sorted(wanted) if n > 0 and any(n in numbered for numbered in calls.values())]

        alike: dict[Hashable, list[int]] = {}
        for rank, numbered in calls.items():
            unfinished = graph.completion.unfinished.get(rank, ())
            shown = tuple((op.call, op in unfinished) if (op := numbered.get(n)) else None for n in numbers)
            known = tuple(self._is_uncalled(rank, key, n) for n in numbers if n not in numbered)
            alike.setdefault((self._marks[rank].is_blamed, known, shown), []).append(rank)
        classes = sorted(alike.values(), key=lambda ranks: (not self._marks[ranks[0]].is_blamed, -len(ranks)))
        if len(classes) > MAX_COLUMNS:
            largest = max(classes, key=len)
            classes = [*islice((ranks for ranks in classes if ranks is not largest), MAX_COLUMNS - 1), largest]
            remark += f" {len(members) - sum(map(len, classes))} more ranks are left out."
        columns = [
            Column(
                briefly(ranks, graph.job.worlds),
                most_important(self._marks[rank] for rank in ranks),
                [self._cell(ranks[0], key, number) for number in numbers],
            )
            for ranks in classes
        ]
        return Alignment(self.title(key), numbers, columns, diverged, remark.strip())

    def _is_uncalled(self, rank: int, key: Channel, number: int) -> bool:
        process = self._graph.processes.get(rank)
        if process is None or not process.lists_every_call or process.blind:
            return False
        return not self._graph.matching.has_called(rank, OpId(key, number))

    def _cell(self, rank: int, key: Channel, number: int) -> Cell | None:
        op = self._graph.matching.op(rank, OpId(key, number))
        if op is None:
            return None if self._is_uncalled(rank, key, number) else UNRECORDED
        arguments = "" if "barrier" in op.call.name else words.arguments(op.call)
        where = words.line(place(op.call.path))
        is_open = not self._graph.completion.is_finished(rank, op)
        return Cell(self._say.call(op.call) or "collective", arguments, where, is_open)

    def _divergences(self, key: Channel, calls: dict[int, dict[int, Op]]) -> Iterator[tuple[int, str]]:
        """Each place where the calls differ, with a remark. Calls that differ only in their line are normal."""
        yield from self._earlier_divergence(key, calls)
        for number in sorted({number for numbered in calls.values() for number in numbered if number}):
            known = [op.call for numbered in calls.values() if (op := numbered.get(number)) and op.call.dtype]
            if len(set(map(signature, known))) > 1:
                yield number, f"The calls first differ at {_label(number)}."
                break
        pending = self._stuck.get(key)
        if pending is not None and pending.mismatched:
            yield pending.op_id.seq, f"The calls first differ at {_label(pending.op_id.seq)}."
        elif pending is not None and pending.missing:
            number = pending.op_id.seq
            absent = [rank for rank in pending.missing if rank not in pending.ops]
            uncalled = [rank for rank in absent if self._is_uncalled(rank, key, number)]
            what = _label(number) if number < MADE_UP else "the open one"
            said = (
                f"not called {what}"
                if uncalled
                else f"no record of {what}"
                if absent
                else f"{what} queued behind other work"
            )
            yield (
                number,
                words.sentence(f"{self._say.verb(uncalled or absent or pending.missing, 'has', 'have')} {said}"),
            )
        elif pending is not None and (past := [rank for rank in calls if rank not in pending.waiting]):
            number = pending.op_id.seq
            left = f"{self._say.verb(pending.waiting, 'has', 'have')} not finished {_label(number)}"
            yield number, words.sentence(f"{left}, which {self._say.verb(past, 'does', 'do')} not wait in")

    def _earlier_divergence(self, key: Channel, calls: dict[int, dict[int, Op]]) -> Iterator[tuple[int, str]]:
        processes = self._graph.processes
        rank = next(iter(calls), -1)
        if self._marks.get(rank) is not Mark.CULPRIT or not calls[rank]:
            return
        peers = (processes[other] for other in calls if other in processes and not self._marks[other].is_blamed)
        divergence = first_divergence(processes[rank], peers, list(calls[rank].values())[-1:])
        if divergence is not None and not divergence.usually:
            said = words.sentence(f"{self._say.rank(rank)} {history.mistake(self._say, divergence)}")
            first = next((n for n, op in calls[rank].items() if n and op.index >= divergence.since), None)
            if first is not None and (first - 1 in calls[rank] or first == 1):
                yield first, f"{said} It is out of step from #{first} on."
            elif first is not None:
                yield (
                    self._stuck[key].op_id.seq if key in self._stuck else first,
                    f"{said} That is further back than the calls on record.",
                )
