"""How long ranks have waited, and how long is too long."""

import math
import signal
from collections.abc import Sequence

from ...model import MAIN_THREAD, Op, State
from . import exceptions
from .graph import PendingOp, WaitGraph
from .rank_status import RankState, exit_status

BEFORE_TIMEOUT = 0.75
"""A stall is reported by this share of torch's own timeout, since that ends the job and destroys the evidence."""


class Timeouts:
    def __init__(self, graph: WaitGraph) -> None:
        self._graph = graph
        self.timeout: float | None = self._measured_timeout()
        """The length of a wait that torch gave up on, if there was one. Logs show no other durations."""
        if self.timeout is None:
            self.timeout = self._logged_timeout()

    def _measured_timeout(self) -> float | None:
        if not self._graph.job.has_timestamps:
            return None
        waits = [
            self.waited(rank, blocker.op)
            for rank, blockers in self._graph.blockers.items()
            for blocker in blockers
            if self._timed_out(rank, blocker.op)
        ]
        return max(waits, default=None)

    def _logged_timeout(self) -> float | None:
        waits = [event.waited or 0.0 for process in self._graph.job.processes for event in process.events]
        return max(waits, default=0.0) or None

    def quiet(self, rank: int, threads: set[int] | None = None) -> float:
        """Seconds since one of these threads, by default the main one, made a call or saw one finish."""
        process = self._graph.processes.get(rank)
        known = {} if process is None else process.quiet
        return min((known[thread] for thread in threads or {MAIN_THREAD} if thread in known), default=math.inf)

    def waited(self, rank: int, op: Op) -> float:
        """For how many seconds a rank has waited in an operation, or had when it got an error."""
        if not self._graph.job.has_timestamps:
            return 0.0 if self.timeout is None else self.timeout
        failed_at = self._failed_at(rank, op)
        if failed_at is not None and op.called_at is not None:
            return failed_at - op.called_at
        # In a process with very many threads, some have no time of their own. Such a thread has waited at least
        # since any thread last moved. A process with no times at all has only just made its first call.
        known = self._graph.processes[rank].quiet
        return known.get(op.call.thread, min(known.values(), default=0.0))

    def _failed_at(self, rank: int, op: Op) -> float | None:
        if op.state is State.FAILED:
            return op.ended_at
        status = self._graph.statuses[rank]
        return status.time if status.state is RankState.PEER_ERROR else None

    def longest(self, pending: PendingOp) -> float:
        """The longest wait of a rank that could go on if this operation finished."""
        waits = [
            self.waited(rank, blocker.op)
            for rank, blocker in pending.waiting.items()
            if self._graph.state(rank) not in (RankState.CRASHED, RankState.FROZEN)
        ]
        return max(waits, default=0.0)

    def shortest(self, pending: PendingOp) -> float:
        return min(self.waited(rank, blocker.op) for rank, blocker in pending.waiting.items())

    def stall_threshold(self, pending_ops: Sequence[PendingOp], least: float = 0.0) -> float:
        """For how many seconds ranks may wait in these operations before that is reported.

        `least` raises the default threshold while the job is still running.
        """
        outcome = self._graph.job.outcome
        if not self._graph.job.has_timestamps:
            return 0.0
        if self.timeout is not None:
            return min(outcome.patience, self.timeout / 2)
        if self._graph.was_cancelled:
            return outcome.interrupted().patience
        if outcome.explicit:
            return outcome.patience
        threshold = max(outcome.patience, least if outcome.state == "running" else 0.0)
        limits = [BEFORE_TIMEOUT * pending.group.timeout for pending in pending_ops if pending.group.timeout]
        return min([threshold, *limits])

    def _timed_out(self, rank: int, op: Op) -> bool:
        graph = self._graph
        if exceptions.is_timeout(op.error if op.state is State.FAILED else graph.statuses[rank].error):
            return True
        # NCCL's watchdog aborts the process without a Python exception.
        process, limit = graph.processes[rank], graph.job.groups[op.call.group].timeout
        ended = process.ending.time if process.ending is not None else None
        if exit_status(process) != -signal.SIGABRT or not limit or ended is None or op.called_at is None:
            return False
        return ended - op.called_at >= limit
