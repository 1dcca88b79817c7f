"""The wait-for graph.

A node is a `PendingOp`: an operation that some rank waits in. An edge leads from operation A to operation B if A needs
a rank that is blocked in B. Following the edges ends either in a cycle, or at a rank that is needed and that nothing
blocks. The nodes are operations and not ranks, so that the graph grows only linearly with the job.
"""

from dataclasses import dataclass, field

from ...model import MAIN_THREAD, Call, Group, Job, Op, State, Wait, World
from . import backends
from .blocking import Blocker, blockers
from .completion import Completion
from .matching import Matching, OpId
from .rank_status import RankState, statuses
from .rank_status_logs import statuses_in_logs
from .stacks import ThreadView
from .streams import NextCalls, Order
from .threads import Callers, at_work, awaited_thread, callers, entry_of

_STATES_AFTER_CANCEL = {RankState.TERMINATED, RankState.PEER_ERROR, RankState.FROZEN}


@dataclass(eq=False)
class PendingOp:
    """An operation that at least one rank waits in."""

    op_id: OpId
    group: Group
    waiting: dict[int, Blocker] = field(default_factory=dict)
    """The ranks that the operation blocks."""
    ops: dict[int, Op] = field(default_factory=dict)
    """Every member's call that is on record, finished or not."""
    edges: "dict[PendingOp, dict[int, Blocker]]" = field(default_factory=dict)
    """The operations that this one waits for, each with the members of this one that it blocks."""
    mismatched: bool = False
    """The members' calls differ so much that the operation can never finish."""
    missing: list[int] = field(default_factory=list)
    """Members that have not called the operation, or whose call is queued behind unfinished work."""
    not_blocked: list[int] = field(default_factory=list)
    """The ranks in `missing` that no other operation blocks."""
    no_evidence: list[int] = field(default_factory=list)
    """Ranks that seem to be missing and not blocked, but of which we have no record for this group."""
    any_one_will_do: bool = False
    """This is a recv from any source, so it needs only one of the missing ranks."""

    @property
    def op(self) -> Op:
        """The operation as the first of the waiting ranks called it."""
        return next(iter(self.waiting.values())).op

    @property
    def is_aligned(self) -> bool:
        """The calls were matched without their true sequence numbers. See `Op.aligned`."""
        return self.op.aligned

    @property
    def call(self) -> Call:
        return self.op.call

    @property
    def waits(self) -> frozenset[tuple[int, int]]:
        """The rank and `Op.index` of each waiting call."""
        return frozenset((rank, blocker.op.index) for rank, blocker in self.waiting.items())


class WaitGraph:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.matching = Matching(job)
        self.processes = self.matching.processes
        if job.tracks_processes:
            self.statuses = statuses(self.processes, job.groups, job.outcome.state == "interrupted")
        else:
            self.statuses = statuses_in_logs(job)
        states = {status.state for status in self.statuses.values()}
        self.has_timeout = self._logged_a_timeout() or (not job.has_timestamps and RankState.PEER_ERROR in states)
        """Some rank gave up waiting. Where waits have no measured length, any communication error counts."""
        self.was_cancelled = (
            job.outcome.state == "exited" and RankState.TERMINATED in states and states <= _STATES_AFTER_CANCEL
        )
        """The job was ended from outside, as by scancel, and the launcher got no signal."""
        self.completion = Completion(self.matching, self.statuses)
        self.blockers = {
            rank: blockers(rank, process, self.statuses[rank], self.completion)
            for rank, process in self.processes.items()
        }
        self.pending_ops: dict[OpId, PendingOp] = {}
        self._threads: dict[int, Callers] = {}
        self._late_threads: dict[int, int] = {}
        self._next_calls = {rank: NextCalls(process) for rank, process in self.processes.items()}
        self._startable = {rank: set(self.completion.startable(rank)) for rank in self.processes}
        if job.records_waits:
            self._add_unawaited_blockers()
        for rank, rank_blockers in self.blockers.items():
            for blocker in rank_blockers:
                self.pending_op(rank, blocker.op).waiting[rank] = blocker
        for pending in self.pending_ops.values():
            self._connect(pending)

    # Questions that the rules ask.

    def pending_op(self, rank: int, op: Op) -> PendingOp:
        op_id = self.matching.op_id(rank, op)
        if op_id not in self.pending_ops:
            self.pending_ops[op_id] = PendingOp(op_id, self.job.groups[op.call.group])
        return self.pending_ops[op_id]

    def in_flight(self) -> list[PendingOp]:
        """The operations that every member has started, with matching calls, and that wait for no other."""
        return [
            pending
            for pending in self.pending_ops.values()
            if not (pending.missing or pending.edges or pending.mismatched)
        ]

    def pending_in(self, world: World) -> list[PendingOp]:
        """The operations on the groups that lie within one world."""
        return [pending for pending in self.pending_ops.values() if pending.group.world == world.number]

    def state(self, rank: int) -> RankState | None:
        return self.statuses[rank].state if rank in self.statuses else None

    def ranks_in(self, state: RankState) -> list[int]:
        return sorted(rank for rank, status in self.statuses.items() if status.state is state)

    def has_reached(self, rank: int, op: Op) -> bool:
        """Whether the rank's call is not queued behind any unfinished operation."""
        return op in self._startable[rank] or self.completion.is_finished(rank, op)

    def is_settled(self, rank: int, op: Op) -> bool:
        """Whether the call was already there at the previous sample, or can no longer change."""
        process = self.processes[rank]
        if not self.job.has_timestamps:
            return self.has_timeout
        if op.state is State.FAILED or process.ending is not None:
            return True
        return len(process.samples) >= 2 and process.samples[-2].calls >= op.index

    def may_wait_unseen(self, rank: int) -> bool:
        """Whether the rank may be waiting for an operation that is only assumed to have finished.

        Without the Flight Recorder's status, a host that waits for its device may be waiting for any earlier call.
        """
        process = self.processes.get(rank)
        if not self.job.records_waits or process is None or not process.ops or process.unresponsive:
            return False
        latest = process.ops[-1]
        may_be_unfinished = backends.runs_ahead(latest.call) and latest in self.completion.assumed
        return may_be_unfinished and ThreadView(process).may_await_device

    def expected_threads(self, rank: int, pending: PendingOp) -> set[int]:
        """The threads of a rank that might make its call of this operation."""
        callers = self._callers(rank)
        used = callers.by_group.get(pending.group.id, set())
        if counterparts := self._counterparts(rank, pending, used):
            return counterparts
        if callers.main_leads:
            used = used | {MAIN_THREAD}
        if used - {MAIN_THREAD} or any(map(_is_on_main_thread, pending.waiting.values())):
            return used or callers.all
        # The waiting ranks use a side thread for this. So this rank may use one too, which has made no call yet.
        return used | callers.living

    def _counterparts(self, rank: int, pending: PendingOp, used: set[int]) -> set[int]:
        """Where only side threads wait: the rank's threads that are at work on the same task, and in no call."""
        waiter, blocker = next(iter(pending.waiting.items()))
        if MAIN_THREAD in used or any(map(_is_on_main_thread, pending.waiting.values())):
            return set()
        process, task = self.processes[rank], entry_of(self.processes[waiter], blocker.op.call.thread)
        free = at_work(process) - {own.op.call.thread for own in self.blockers[rank]}
        return {thread for thread in free if thread in used or (task and entry_of(process, thread) == task)}

    def late_thread(self, rank: int) -> int:
        """The thread that holds a rank up: the one that others need a call from, or the one that it waits for."""
        process = self.processes[rank]
        thread = self._late_threads.get(rank, MAIN_THREAD)
        return awaited_thread(process, thread).thread if process.other_waits else thread

    def _leading_threads(self, rank: int) -> set[int]:
        """The main thread, and the one that it waits for."""
        process = self.processes[rank]
        return {MAIN_THREAD, awaited_thread(process).thread} if process.other_waits else {MAIN_THREAD}

    def is_in_background(self, pending: PendingOp) -> bool:
        """Whether only side threads wait, such as one that listens for a stop message, while their ranks go on."""
        return all(
            blocker.op.call.thread not in self._leading_threads(rank) and self._callers(rank).main_leads
            for rank, blocker in pending.waiting.items()
        )

    def leading_blockers(self, rank: int) -> list[Blocker]:
        """The operations that block the thread that does the training."""
        found = self.blockers[rank]
        if not self.job.records_waits:
            return sorted(found, key=lambda blocker: blocker.op.wait is Wait.OVERTAKEN)
        if all(map(_is_on_main_thread, found)) or not self._callers(rank).main_leads:
            return found
        return [blocker for blocker in found if blocker.op.call.thread in self._leading_threads(rank)]

    def _callers(self, rank: int) -> Callers:
        if rank not in self._threads:
            self._threads[rank] = callers(self.processes[rank])
        return self._threads[rank]

    def _logged_a_timeout(self) -> bool:
        return any(event.kind == "timeout" for process in self.job.processes for event in process.events)

    # Which ranks wait, and which members are missing.

    def _add_unawaited_blockers(self) -> None:
        """Adds, as uncertain blockers, device operations that the program has not waited for.

        A host can wait for its whole device on any line, as when memory is freed, and no wait is then recorded. So such
        an operation counts if it can never finish, or if nothing else blocks any rank.
        """
        nothing_blocks = not any(self.blockers.values())
        cannot_finish: dict[OpId, bool] = {}
        for rank, process in self.processes.items():
            for op in self._unawaited_device_ops(rank):
                op_id = self.matching.op_id(rank, op)
                if op_id not in cannot_finish:
                    cannot_finish[op_id] = backends.cannot_finish(self.matching.ops(op_id))
                may_be_awaited = op in self.completion.certain and not ThreadView(process, op.call.thread).is_on_host
                if cannot_finish[op_id] or (nothing_blocks and may_be_awaited):
                    self.blockers[rank].append(Blocker(op, certain=False, on_host=False))
            self.blockers[rank].sort(key=lambda blocker: blocker.op.index)

    def _unawaited_device_ops(self, rank: int) -> list[Op]:
        if self.state(rank) is not RankState.ALIVE:
            return []
        unawaited = self._startable[rank] - {blocker.op for blocker in self.blockers[rank]}
        return [op for op in unawaited if backends.runs_ahead(op.call) and not self.completion.needs_no_peer(rank, op)]

    def _missing(self, pending: PendingOp) -> list[int]:
        if pending.any_one_will_do:
            return [] if self._has_a_sender(pending) else [r for r in pending.group.ranks if r not in pending.ops]
        if pending.op_id.seq < 0 or self._peer_receives_from_any(pending):
            return []
        # While the waiting ranks are still inside the call, NCCL is connecting. That needs only each member's host to
        # arrive. A barrier is the exception: it stays inside the call until every device has run it.
        is_connecting = all(blocker.op.state is State.CALLED for blocker in pending.waiting.values())
        members = self.matching.members(pending.op_id)
        missing = [rank for rank in members if self._is_missing(rank, pending, is_connecting)]
        if is_connecting and any(blocker.op.batch for blocker in pending.waiting.values()):
            # A batch of p2p ops uses the group's communicator, and creating that takes every member of the group.
            missing += [r for r in pending.group.ranks if r not in missing and self._lacks_communicator(r, pending)]
        return missing

    def _is_missing(self, rank: int, pending: PendingOp, is_connecting: bool) -> bool:
        op = pending.ops.get(rank)
        if op is None:
            return not self.matching.has_called(rank, pending.op_id)
        if self.has_reached(rank, op):
            return False
        # The rank has made the call, but its device has earlier work to finish first.
        if backends.runs_ahead(pending.call) and backends.blocks_until_finished(pending.call):
            return True
        return not is_connecting and op.state is not State.CALLED

    def _lacks_communicator(self, rank: int, pending: PendingOp) -> bool:
        """Whether the rank has never made a call that creates the communicator of this operation's group."""
        history = self.matching.histories.get(rank)
        if history is None or pending.group.eager or not backends.runs_ahead(pending.call):
            return False
        wanted = (pending.group.id, pending.call.backend, "")
        return not any((key.group, key.backend, key.lane) == wanted for key in history.channels)

    def _peer_receives_from_any(self, pending: PendingOp) -> bool:
        """Whether this is a send whose receiver is in a recv from any source."""
        call = pending.call
        return call.name == "send" and call.peer is not None and self._has_unfinished(call.peer, "recv", None, call)

    def _has_a_sender(self, pending: PendingOp) -> bool:
        """Whether some rank is sending to this recv from any source."""
        receiver = pending.op_id.channel.receiver
        return any(self._has_unfinished(rank, "send", receiver, pending.call) for rank in pending.group.ranks)

    def _has_unfinished(self, rank: int, name: str, peer: int | None, like: Call) -> bool:
        """Whether the rank has an unfinished p2p op with this name and peer, on the group and lane of `like`."""
        wanted = (name, peer, like.group, like.lane)
        calls = (op.call for op in self.completion.unfinished.get(rank, ()))
        return any((call.name, call.peer, call.group, call.lane) == wanted for call in calls)

    # The edges.

    def _connect(self, pending: PendingOp) -> None:
        """Fills in an operation's calls, its missing members, and its edges."""
        waiting_ops = {rank: blocker.op for rank, blocker in pending.waiting.items()}
        pending.ops = self.matching.ops(pending.op_id) | waiting_ops
        call = pending.call
        pending.any_one_will_do = call.name == "recv" and call.peer is None and not backends.runs_ahead(call)
        pending.missing = self._missing(pending)
        # P2p ops that were matched without their sequence numbers may differ only because they were matched wrongly.
        if not call.is_creation and not (call.is_p2p and pending.is_aligned):
            pending.mismatched = backends.cannot_finish(pending.ops)
        self._connect_missing_members(pending)
        if not pending.missing and not pending.mismatched and backends.runs_ahead(call):
            self._connect_to_older(pending)
            self._connect_to_batch(pending)

    def _connect_missing_members(self, pending: PendingOp) -> None:
        root = pending.call.peer
        # While the root of a broadcast or the like is missing, the other missing members make no difference.
        only_root_matters = backends.is_rooted(pending.call) and root in pending.missing
        for rank in pending.missing:
            obstacles = self._obstacles(rank, pending)
            has_record = self._has_record(rank, pending)
            if not obstacles:
                (pending.not_blocked if has_record else pending.no_evidence).append(rank)
                self._note_late_thread(rank, pending)
            elif not pending.mismatched and (rank == root or not only_root_matters):
                is_needed = has_record and not pending.any_one_will_do
                for blocker in obstacles:
                    certain = is_needed and blocker.certain and _keeps_waiting(blocker, pending)
                    self._add_edge(pending, rank, blocker._replace(certain=certain))
        if pending.any_one_will_do and pending.not_blocked:
            pending.edges.clear()

    def _note_late_thread(self, rank: int, pending: PendingOp) -> None:
        if rank in self.processes and self.job.records_waits and not self.is_in_background(pending):
            threads = self.expected_threads(rank, pending)
            if len(threads) == 1 and MAIN_THREAD not in threads:
                self._late_threads.setdefault(rank, min(threads))

    def _add_edge(self, pending: PendingOp, rank: int, blocker: Blocker) -> None:
        pending.edges.setdefault(self.pending_op(rank, blocker.op), {})[rank] = blocker

    def _has_record(self, rank: int, pending: PendingOp) -> bool:
        """Whether the evidence would show it if this rank had called the operation."""
        if self.job.tracks_processes:
            return rank not in self.job.hidden and rank not in self.job.outsiders
        process = self.processes.get(rank)
        if process is None:
            return False
        return process.lists_every_call or pending.op_id.channel in self.matching.histories[rank].channels

    def _obstacles(self, rank: int, pending: PendingOp) -> list[Blocker]:
        """The blockers that keep a missing member from starting this operation."""
        if self.state(rank) in (None, RankState.CRASHED, RankState.FROZEN):
            return []
        op = pending.ops.get(rank)
        return self._obstacles_to_calling(rank, pending) if op is None else self._obstacles_in_queue(rank, op)

    def _obstacles_in_queue(self, rank: int, op: Op) -> list[Blocker]:
        """For a member that has made the call: what its device must finish first."""
        older = [blocker for blocker in self.blockers[rank] if blocker.op.index < op.index]
        # The order of calls that have been made is fixed, so these are as binding as a blocked host.
        ahead = [blocker._replace(on_host=True) for blocker in older if backends.precedes(blocker.op, op)]
        return ahead or _uncertain(older)

    def _obstacles_to_calling(self, rank: int, pending: PendingOp) -> list[Blocker]:
        """For a member that has not made the call: what blocks the threads that might make it."""
        threads = self.expected_threads(rank, pending)
        by_thread = {thread: self._obstacles_of_thread(rank, thread, pending) for thread in threads}
        if MAIN_THREAD in threads and not by_thread[MAIN_THREAD]:
            return []
        found = sorted({b.op: b for own in by_thread.values() for b in own}.values(), key=lambda b: b.op.index)
        blocked = threads | {blocker.op.call.thread for blocker in found}
        another_thread_may_call = len(threads) != 1 or bool(self._callers(rank).may_call - blocked)
        return _uncertain(found) if another_thread_may_call else found

    def _obstacles_of_thread(self, rank: int, thread: int, pending: PendingOp) -> list[Blocker]:
        """The thread's own blockers, and those that block the host in a thread that it waits for."""
        process, found = self.processes[rank], []
        awaited, is_sure = awaited_thread(process, thread) if process.other_waits else (thread, True)
        for blocker in self.blockers[rank]:
            if blocker.op.call.thread == thread:
                order = self._next_calls[rank].after(blocker, pending.call)
            else:
                is_awaited = blocker.op.call.thread == awaited
                order = Order.NONE if not is_awaited else Order.SURE if is_sure and blocker.on_host else Order.POSSIBLE
            if order is not Order.NONE:
                found.append(blocker if order is Order.SURE else blocker._replace(certain=False))
        return found

    def _connect_to_older(self, pending: PendingOp) -> None:
        """Adds uncertain edges from an operation that every member has started to each member's oldest blocker.

        A device may run a rank's operations one at a time, even if they are on different groups.
        """
        for rank, op in pending.ops.items():
            older = [blocker for blocker in self.blockers[rank] if blocker.op.index < (op.batch or op.index)]
            if not older or self.completion.is_finished(rank, op) or older[0].op.wait is Wait.POLLED:
                continue
            for blocker in older:
                if blocker.op.is_launched_with(older[0].op):
                    self._add_edge(pending, rank, blocker._replace(certain=False))

    def _connect_to_batch(self, pending: PendingOp) -> None:
        """Adds edges to the operations of the same batch that are the first with their peer.

        NCCL launches a batch as a whole, and only once it has connected to every new peer in it.
        """
        for rank, op in pending.ops.items():
            if op.state is State.CALLED and op.batch is not None and (op.seq or 1) > 1:
                for blocker in self.blockers[rank]:
                    if blocker.op.batch == op.batch and blocker.op.seq == 1:
                        self._add_edge(pending, rank, blocker)


def _keeps_waiting(blocker: Blocker, pending: PendingOp) -> bool:
    """Whether a missing member's blocker is enough to keep the ranks in `pending` waiting.

    It may not be, if it blocks only the member's device: the member's host can then still make the call.
    """
    if blocker.on_host:
        return True
    if not backends.runs_ahead(pending.call):
        return False
    # Creating a communicator needs only that call. A rank that is inside an async call goes on after it.
    return all(waiter.op.state is not State.CALLED or waiter.op.call.sync for waiter in pending.waiting.values())


def _is_on_main_thread(blocker: Blocker) -> bool:
    return blocker.op.call.thread == MAIN_THREAD


def _uncertain(found: list[Blocker]) -> list[Blocker]:
    return [blocker._replace(certain=False) for blocker in found]
