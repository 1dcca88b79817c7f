"""Works out which operations are unfinished.

The evidence decides where it can. Where it does not, an operation counts as finished if it could have finished: every
member has made a matching call, and on none of them is an unfinished operation queued before it.
"""

from collections.abc import Hashable

from ...model import Op, Process, State, Wait
from . import backends, recorder_status
from .matching import Matching, OpId
from .rank_status import RankState, RankStatus


class Completion:
    def __init__(self, matching: Matching, statuses: dict[int, RankStatus]) -> None:
        self._matching = matching
        self.unfinished: dict[int, dict[Op, None]] = {}
        """Each rank's unfinished operations, oldest first. The inner dict is an ordered set."""
        self.certain: set[Op] = set()
        """Operations that the evidence shows to be unfinished."""
        self.assumed: set[Op] = set()
        """Operations that count as finished only because they could have finished."""
        for rank in matching.histories:
            self._read_evidence(rank, statuses[rank].state is RankState.PEER_ERROR)
        self._finish_what_could_have()

    def is_finished(self, rank: int, op: Op) -> bool:
        return op not in self.unfinished[rank]

    def needs_no_peer(self, rank: int, op: Op) -> bool:
        """Whether an unfinished operation may yet finish, or have finished, without its peers."""
        if op.state in (State.CALLED, State.FAILED) or not backends.may_finish_alone(rank, op.call):
            return False
        if op not in self.certain:
            return True
        op_id = self._matching.op_id(rank, op)
        histories = [self._matching.histories.get(member) for member in self._matching.members(op_id)]
        matched = min(history.counts.get(op_id.channel, 0) if history else 0 for history in histories)
        return backends.fits_in_buffer(op.call, max(1, op_id.seq - matched))

    def startable(self, rank: int) -> list[Op]:
        """The rank's unfinished operations that are not queued behind another unfinished one."""
        found = []
        first_on_communicator: dict[Hashable, Op] = {}
        delayed_from: dict[Hashable, int] = {}  # Per stream, the index from which its operations wait for earlier work.
        for op in self.unfinished[rank]:
            if not backends.runs_ahead(op.call):
                found.append(op)
                continue
            first = first_on_communicator.setdefault(backends.communicator(op.call), op)
            stream_is_free = op.index < delayed_from.get(backends.stream(op), op.index + 1)
            if stream_is_free and not backends.precedes(first, op):
                found.append(op)
            for stream, index in backends.waiting_streams(op):
                delayed_from[stream] = min(index, delayed_from.get(stream, index))
        return found

    def _read_evidence(self, rank: int, has_peer_error: bool) -> None:
        """Lists the operations that one rank's own record does not show to be finished."""
        process, ops = self._matching.processes[rank], self._matching.histories[rank].ops
        counted = recorder_status.states(process, ops, has_peer_error)
        unfinished = []
        finished_on: dict[Hashable, int] = {}  # Per stream, the index of the latest operation that has finished.
        succeeded_at = 0.0
        for op in reversed(ops):
            state = _state(op, counted)
            if state is State.COMPLETED:
                succeeded_at = max(succeeded_at, op.called_at or 0.0)
                if backends.runs_ahead(op.call):
                    finished_on.setdefault(backends.stream(op), op.index)
            elif state is State.FAILED and succeeded_at > (op.ended_at or succeeded_at):
                pass  # The program caught the error and went on.
            elif state is not State.UNKNOWN:
                self.certain.add(op)
                unfinished.append(op)
            elif self._must_have_finished(rank, op, finished_on):
                pass
            elif process.unresponsive and backends.may_finish_alone(rank, op.call):
                self.assumed.add(op)
            else:
                unfinished.append(op)
        self.unfinished[rank] = dict.fromkeys(reversed(unfinished))

    def _must_have_finished(self, rank: int, op: Op, finished_on: dict[Hashable, int]) -> bool:
        """Whether the rest of the rank's record shows that an operation in an unknown state has finished."""
        if op.call.peer == rank and op.call.is_p2p:
            return True
        if backends.runs_ahead(op.call):
            return _later_work_has_finished(op, finished_on)
        # Normally the peers' calls show this. When some ranks have no record, the step count has to.
        has_hidden_ranks = bool(self._matching.job.hidden or self._matching.job.outsiders)
        return has_hidden_ranks and op.wait is Wait.UNSEEN and _is_from_earlier_step(op, self._matching.processes[rank])

    def _finish_what_could_have(self) -> None:
        """Plays the job forward: finishes each operation that all members can start, until no more can finish."""
        yet_to_start: dict[OpId, set[int]] = {}
        started: set[Op] = set()
        ranks_to_visit = {rank for rank, ops in self.unfinished.items() if ops}
        while ranks_to_visit:
            rank = ranks_to_visit.pop()
            for op in self.startable(rank):
                if op in started or (op.state is State.CALLED and backends.runs_ahead(op.call)):
                    continue
                started.add(op)
                op_id = self._matching.op_id(rank, op)
                if op_id.seq <= 0:
                    continue
                if op_id not in yet_to_start:
                    members = self._matching.members(op_id)
                    yet_to_start[op_id] = {member for member in members if not self._is_past(member, op_id)}
                yet_to_start[op_id].discard(rank)
                if not yet_to_start[op_id]:
                    ranks_to_visit.update(self._finish(op_id))

    def _is_past(self, rank: int, op_id: OpId) -> bool:
        """Whether a member has done its part of an operation."""
        process = self._matching.processes.get(rank)
        lacks_record = process is None or not process.lists_every_call
        if lacks_record and not self._matching.job.tracks_processes and op_id.channel.backend == "gloo":
            # A gloo dump looks the same whether a call succeeded or failed. So a call counts as failed only if a
            # member's own dump shows that this member never made it.
            return True
        op = self._matching.op(rank, op_id)
        return self._matching.has_called(rank, op_id) if op is None else self.is_finished(rank, op)

    def _finish(self, op_id: OpId) -> list[int]:
        """Marks an operation as finished on each member whose evidence allows that, and returns those ranks."""
        ops = self._matching.ops(op_id)
        if backends.cannot_finish(ops):
            return []
        remaining = [rank for rank, op in ops.items() if not self.is_finished(rank, op)]
        # On gloo, an unresponsive rank that is the last one in wait() only needs the GIL in order to return.
        needs_only_gil = len(remaining) == 1 and self._matching.processes[remaining[0]].unresponsive
        finished = []
        for rank in remaining:
            op = ops[rank]
            is_in_wait = op.wait is Wait.BLOCKED and op.state is not State.FAILED
            if op not in self.certain or (needs_only_gil and is_in_wait):
                del self.unfinished[rank][op]
                self.assumed.add(op)
                finished.append(rank)
        return finished


def _later_work_has_finished(op: Op, finished_on: dict[Hashable, int]) -> bool:
    """Whether a stream that waited for the operation has since finished another one."""
    if not finished_on:
        return False
    return any(index <= finished_on.get(stream, 0) for stream, index in backends.waiting_streams(op))


def _is_from_earlier_step(op: Op, process: Process) -> bool:
    """On gloo, a backward pass begins only when DDP's earlier calls have finished."""
    return op.step is not None and op.step < process.steps


def _state(op: Op, counted: dict[Op, State]) -> State:
    if op.state is not State.UNKNOWN:
        return op.state
    if backends.wait_proves_completion(op):
        return State.COMPLETED
    if op.wait is Wait.BLOCKED and not backends.runs_ahead(op.call):
        return State.ENQUEUED
    return counted.get(op, State.UNKNOWN)
