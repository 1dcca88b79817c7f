"""Follows the waits between ranks that are not collectives or p2p ops: those for a file lock and for a store key.

A rank that is in no recorded call need not be free. This module also tells which ranks may be waiting in a way that
cannot be followed at all.
"""

import re
from functools import cached_property
from typing import NamedTuple

from ...model import MAIN_THREAD, NOTICEABLE, OtherWait
from ..waitgraph.graph import PendingOp, WaitGraph
from ..waitgraph.rank_status import RankState
from ..waitgraph.stacks import ThreadView, gil_holder, is_idle, loops, place
from ..waitgraph.threads import at_work
from .servers import is_idle_server

_WAITING_WORD = re.compile(
    r"wait|recv|poll|spin|barrier|sync|dispatch|acquire|lock|select|\.(get|read\w*|join|result)\("
    r"|(TCPStore|ProcessGroup\w+)\(",
    re.IGNORECASE,
)
_WAITS_FOR_PROCESS = re.compile(r"/(socket|ssl|selectors|subprocess)\.py$|/(multiprocessing|asyncio|distributed)/")


class Link(NamedTuple):
    """One rank's wait for a lock or a key."""

    rank: int
    wait: OtherWait
    peers: frozenset[int]
    """The ranks that hold the lock, or that have set such a key before. Empty if none is known."""


class Roots(NamedTuple):
    """Where a rank's waiting leads."""

    ranks: frozenset[int]
    """The ranks that wait for nobody. Empty if it leads to a rank that is dead or blocked, for another rule to find."""
    links: tuple[Link, ...] = ()
    is_sure: bool = True
    """Otherwise any one of `ranks` may be at fault."""


class OtherWaits:
    def __init__(self, graph: WaitGraph) -> None:
        self._graph = graph
        living = (rank for rank, process in graph.processes.items() if process.other_waits and process.ending is None)
        self.links = {rank: link for rank in living if (link := self._link(rank))}

    def _link(self, rank: int) -> Link | None:
        wait = self.wait_of(rank)
        if wait is None or wait.kind not in ("lock", "store"):
            return None
        peers = self._holders(rank, wait.what) if wait.kind == "lock" else self._setters(wait.what)
        return Link(rank, wait, peers - {rank})

    def wait_of(self, rank: int) -> OtherWait | None:
        """The wait of the thread that holds the rank up, if it is in one that is not an operation."""
        waits = self._graph.processes[rank].other_waits
        thread = self._graph.late_thread(rank) if waits else MAIN_THREAD
        return next((wait for wait in reversed(waits) if wait.thread == thread), None)

    def _holders(self, rank: int, file: str) -> frozenset[int]:
        """One path can be a different file on each host, so holders on the rank's own host come first."""
        processes = self._graph.processes
        holders = frozenset(self._locked.get(file, ()))
        return frozenset(other for other in holders if processes[other].host == processes[rank].host) or holders

    @cached_property
    def _locked(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for rank, process in self._graph.processes.items():
            for file in process.locks if process.ending is None else ():
                found.setdefault(file, []).append(rank)
        return found

    def _setters(self, key: str) -> frozenset[int]:
        return frozenset(self._set_by.get(re.sub(r"\d+", "#", key), ()))

    @cached_property
    def _set_by(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for rank, process in self._graph.processes.items():
            for pattern in process.store_keys:
                found.setdefault(pattern, []).append(rank)
        return found

    @cached_property
    def free(self) -> frozenset[int]:
        """As `unblocked`, without the servers that wait for a request and that no operation needs."""
        graph = self._graph
        if not graph.job.worlds:
            return self.unblocked
        needed = {rank for pending in graph.pending_ops.values() for rank in pending.not_blocked}
        return frozenset(rank for rank in self.unblocked if rank in needed or not is_idle_server(graph.processes[rank]))

    @cached_property
    def unblocked(self) -> frozenset[int]:
        """The ranks that are alive, have been quiet for a while, and are not known to wait for any other."""
        graph = self._graph
        alive = (rank for rank in graph.ranks_in(RankState.ALIVE) if not graph.leading_blockers(rank))
        quiet = (rank for rank in alive if min(graph.processes[rank].quiet.values(), default=0.0) >= NOTICEABLE / 2)
        return frozenset(rank for rank in quiet if not self._is_followed(rank) and not graph.may_wait_unseen(rank))

    def _is_followed(self, rank: int) -> bool:
        link = self.links.get(rank)
        return link is not None and (link.wait.kind == "store" or bool(link.peers))

    def roots(self, rank: int, seen: frozenset[int] = frozenset()) -> Roots:
        """Follows a rank that no operation blocks to those that it waits for. It is its own root if there are none."""
        if not self._is_followed(rank):
            return Roots(frozenset({rank}))
        link = self.links[rank]
        if link.wait.kind == "store":
            return self._roots_of_key(link)
        holders = (peer for peer in sorted(link.peers - seen) if not self._graph.leading_blockers(peer))
        alive = next((peer for peer in holders if self._graph.state(peer) is not RankState.FROZEN), None)
        if alive is None:
            return Roots(frozenset(), (link,))
        further = self.roots(alive, seen | {rank})
        return further._replace(links=(link, *further.links))

    def _roots_of_key(self, link: Link) -> Roots:
        """Only a rank that is free can still set the key."""
        free = self.free & link.peers if link.peers else self.free
        if len(free) == 1:
            return Roots(free, (link,))
        is_dead = any(self._graph.state(peer) in (RankState.FROZEN, RankState.CRASHED) for peer in link.peers)
        if not free and (is_dead or any(map(self.needed_by, link.peers))):
            return Roots(frozenset(), (link,))
        return Roots(frozenset({link.rank, *(free or link.peers)}), (link,), is_sure=not free and not link.peers)

    def closes_cycle(self, link: Link) -> bool:
        """Whether the link is a wait for a key, whose usual setters wait for the link's rank."""
        if link.wait.kind != "store" or self.free & link.peers:
            return False
        return any(link.rank in self.needed_by(peer) for peer in link.peers)

    def needed_by(self, rank: int, certain_only: bool = False) -> dict[int, PendingOp]:
        """The ranks outside any operation that this rank's operations lead to, each with the one that needs it."""
        graph = self._graph
        blockers = [blocker for blocker in graph.leading_blockers(rank) if blocker.certain or not certain_only]
        reached = [graph.pending_op(rank, blocker.op) for blocker in blockers]
        for pending in reached:
            for target, blocked in pending.edges.items():
                if target not in reached and (not certain_only or any(one.certain for one in blocked.values())):
                    reached.append(target)
        return {needed: pending for pending in reversed(reached) for needed in pending.not_blocked}

    def may_wait(self, rank: int) -> bool:
        """Whether the rank may be waiting for another one, in a way that cannot be followed."""
        process = self._graph.processes.get(rank)
        if process is None or self._graph.statuses[rank].handling is not None:
            return False
        view, wait = ThreadView(process, self._graph.late_thread(rank)), self.wait_of(rank)
        if wait is not None and wait.kind in ("lock", "store", "group"):
            return True
        if not view.frames or view.is_in_loader or view.is_importing:
            return False
        if is_idle(view.frames):  # Only a thread of its own can wake it.
            return bool(at_work(process))
        return self._polls(rank, view) or is_in_opaque_call(view, holds_gil=gil_holder(process) is not None)

    def _polls(self, rank: int, view: ThreadView) -> bool:
        """Whether the rank is in a `while` loop that waits for something, and that is not its training loop."""
        training = {loop for op in self._graph.processes[rank].ops[-8:] for loop in loops(op.call.path) or ()}
        innermost = [frame for frame in view.frames if frame.loops][:1]
        return any(frame.polls and (frame.file, max(frame.loops or ())) not in training for frame in innermost)


def is_in_opaque_call(view: ThreadView, holds_gil: bool) -> bool:
    top, shown = view.frames[0], place(view.frames)
    if top.origin == "library" or (top.origin == "runtime" and _WAITS_FOR_PROCESS.search(top.file)):
        return True
    if shown is not None and _WAITING_WORD.search(f"{shown.function} {shown.source.partition('#')[0]}"):
        return True
    spins_in_native_code = view.is_busy and view.is_still and top.origin == "user" and top.source.endswith(")")
    return spins_in_native_code and not holds_gil
