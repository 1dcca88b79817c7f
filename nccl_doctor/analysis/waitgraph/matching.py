"""Pairs operations across ranks."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from ...model import Call, Job, Op, Process, State, Wait
from .backends import Channel, channel
from .exceptions import is_communication


class OpId(NamedTuple):
    """One operation of the job: the n-th on a channel, as called by all of its members."""

    channel: Channel
    seq: int
    """0 for a group's creation. Negative for a call that could not be numbered."""


class History:
    """One rank's operations, by channel and sequence number."""

    def __init__(self, rank: int, process: Process) -> None:
        self._rank = rank
        # A call that torch rejected, as for a bad argument, never reached a peer.
        self.ops = [op for op in process.ops if op.state is not State.FAILED or _reached_peers(op)]
        self.groups = set(process.groups)

    @cached_property
    def channels(self) -> dict[Channel, dict[int, Op]]:
        channels: dict[Channel, dict[int, Op]] = {}
        of_call: dict[Call, dict[int, Op]] = {}
        for op in self.ops:
            numbered = of_call.get(op.call)
            if numbered is None:
                numbered = of_call[op.call] = channels.setdefault(channel(self._rank, op.call), {})
            if op.seq is not None or op.call.is_creation:
                numbered[op.seq or 0] = op
        return channels

    @cached_property
    def counts(self) -> dict[Channel, int]:
        """How many calls the rank has made on each channel."""
        return {key: max(numbered, default=0) for key, numbered in self.channels.items()}


def _reached_peers(op: Op) -> bool:
    return op.error is None or op.wait is not Wait.UNSEEN or is_communication(op.error)


def unbroken(ops: list[Op]) -> list[Op]:
    """The operations since the last gap in a history."""
    for position in reversed(range(1, len(ops))):
        if ops[position].index != ops[position - 1].index + 1:
            return ops[position:]
    return ops[:]


class Matching:
    """Finds the calls that all ranks made for one operation."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.processes = {process.rank: process for process in job.processes if process.rank is not None}
        self.histories = {rank: History(rank, process) for rank, process in self.processes.items()}

    def op_id(self, rank: int, op: Op) -> OpId:
        if op.call.is_creation:
            return OpId(channel(rank, op.call), 0)
        # A call without a sequence number gets a negative one that no other call has, so it matches nothing.
        return OpId(channel(rank, op.call), op.seq or -(op.index + (rank << 40)))

    def members(self, op_id: OpId) -> Sequence[int]:
        """The ranks that must call the operation."""
        key = op_id.channel
        if key.sender is not None and key.receiver is not None:
            return tuple({key.sender, key.receiver})
        group = self.job.groups[key.group]
        return self.job.each_world[max(group.world - 1, 0)].ranks if group.eager and op_id.seq == 0 else group.ranks

    def op(self, rank: int, op_id: OpId) -> Op | None:
        history = self.histories.get(rank)
        return None if history is None else history.channels.get(op_id.channel, {}).get(op_id.seq)

    def ops(self, op_id: OpId) -> dict[int, Op]:
        if op_id.seq < 0:
            return {}
        return {rank: op for rank in self.members(op_id) if (op := self.op(rank, op_id)) is not None}

    def has_called(self, rank: int, op_id: OpId) -> bool:
        """Whether the rank has called the operation, even if that call is older than the history that was kept."""
        history = self.histories.get(rank)
        if history is None:
            return False
        if op_id.seq == 0:
            return op_id.channel.group in history.groups
        return 0 < op_id.seq <= history.counts.get(op_id.channel, 0)
