"""The launcher's side of its exchange with the node agents.

Everything goes through the run directory. The launcher writes a numbered request to one file. Each agent writes a
heartbeat file, which says among other things which request it has carried out last.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from ..node.rundir_paths import NodeDir, RunDir, pace, slowdown
from ..rundir import schema
from ..rundir.schema import Action, Heartbeat
from .leader_lease import LeaderLease
from .liveness import Liveness
from .stall_policy import Activity

READ_ALL_WITHIN = 0.5
"""Seconds in which every heartbeat is read once. A large job multiplies this by `slowdown`."""
MISSED_BEATS = 3
"""An agent that misses this many heartbeats in a row has stopped answering."""
UNKNOWN = 1e9
"""Stands for a duration with no known upper limit."""
MAY_NOT_HAVE_STOPPED = -1.0
"""The lower bound on an agent's silence when it may be only the link to its node that is lost."""


@dataclass
class _Node:
    files: NodeDir
    beat: Heartbeat | None = None
    heard_at: float = 0.0
    """When the heartbeat last changed, by the launcher's clock. The node's own clock may differ."""
    not_listening: float = 0.0
    """Seconds since then in which the launcher was busy or suspended. They do not count as the agent's silence."""
    has_changed: bool = False
    """Whether the launcher has seen at least two different heartbeats from this agent."""
    warning_bytes_shown: int = 0
    is_linked: bool = False
    """Its files come over the link."""


class Agents:
    """Tracks the heartbeats of all node agents, and sends requests to them."""

    def __init__(
        self, run: RunDir, own: NodeDir, lease: LeaderLease, wake_own: Callable[[], None] = lambda: None
    ) -> None:
        self._run = run
        self._lease = lease
        self._own = _Node(own)
        self._wake_own = wake_own
        self._liveness = Liveness(own.path.name)
        self._nodes = {own.path.name: self._own}
        self._unread: deque[_Node] = deque()
        self._started = self._read_at = self._refreshed_at = time.monotonic()
        self._asked_at = 0.0
        self.request = 0
        """The number of the latest request for snapshots."""

    @property
    def _count(self) -> int:
        return max(len(self._nodes), self._lease.request.nodes)

    @property
    def slowdown(self) -> float:
        return slowdown(self._count)

    def refresh(self, everything: bool = False) -> None:
        """Reads the next share of the heartbeats, so that the load on the file system is spread over time.

        A launcher that is not the leader reads only its own node's heartbeat.
        """
        if self._own.beat is not None and self._own.beat.members:
            self._lease.rank = min(self._own.beat.members)
        self._lease.refresh(self._count)
        now = time.monotonic()
        gap, self._refreshed_at = now - self._refreshed_at, now
        if gap > pace(self._count, False).beat:  # The launcher was busy, or suspended with the whole job.
            for node in self._nodes.values():
                node.not_listening += gap
        if self._own.beat is not None and self._own.beat.quiet:  # In a deadlock, this node's ranks are quiet too.
            self._read([self._own])
        share = (time.monotonic() - self._read_at) / (READ_ALL_WITHIN * self.slowdown)
        count = min(int(share * len(self._nodes)), len(self._nodes))
        if not count and not everything:
            return
        self._read_at = time.monotonic()
        if everything or not self._unread:
            self._discover()
            self._unread = deque(self._nodes.values() if self._lease.is_leader else [self._own])
        count = len(self._unread) if everything else min(count, len(self._unread))
        self._read(self._unread.popleft() for _ in range(count))

    def _discover(self) -> None:
        with suppress(OSError):
            for path in self._run.nodes.iterdir() if self._lease.is_leader else ():
                if path.name not in self._nodes:
                    self._nodes[path.name] = _Node(NodeDir(path))

    def _read(self, nodes: Iterable[_Node]) -> None:
        for node in nodes:
            if node.beat is None or not node.beat.closed:
                beat = schema.peek(node.files.heartbeat, Heartbeat)
                if beat is not None and beat != node.beat:
                    node.has_changed = node.beat is not None
                    node.is_linked = node.is_linked if node.has_changed else node.files.origin.exists()
                    node.beat, node.heard_at, node.not_listening = beat, time.monotonic(), 0.0

    @property
    def _silence_cutoff(self) -> float:
        """An agent that was last heard before this time has stopped answering.

        The time is counted back from the last refresh, and not from now. The launcher may have been suspended since
        then, and only the next refresh allows for that.
        """
        return self._refreshed_at - MISSED_BEATS * pace(self._count, False).beat

    def _open(self) -> list[tuple[_Node, Heartbeat]]:
        return [(node, node.beat) for node in self._nodes.values() if node.beat is not None and not node.beat.closed]

    def _answering(self) -> list[tuple[_Node, Heartbeat]]:
        since = self._silence_cutoff
        return [(node, beat) for node, beat in self._open() if node.heard_at + node.not_listening > since]

    def heartbeats(self) -> list[Heartbeat]:
        """The last heartbeat of every agent, including agents that have ended."""
        return [node.beat for node in self._nodes.values() if node.beat is not None]

    def silent(self) -> list[Heartbeat]:
        """The last heartbeats of the agents that stopped answering while their ranks were running."""
        since = self._silence_cutoff
        return [beat for node, beat in self._open() if beat.members and node.heard_at + node.not_listening <= since]

    def linked_hosts(self) -> set[str]:
        return {node.beat.host for node in self._nodes.values() if node.beat is not None and node.is_linked}

    @property
    def all_gone(self) -> bool:
        return not self._answering() and self._started + self._own.not_listening < self._silence_cutoff

    @property
    def ranks_alive(self) -> int:
        """The number of living ranks on the nodes that have answered the latest request."""
        return sum(beat.alive for _, beat in self._answering() if beat.answered >= self.request)

    @property
    def has_other_launchers(self) -> bool:
        return any(beat.has_launcher and node is not self._own for node, beat in self._answering())

    def activity(self) -> Activity:
        return Activity.of(((node.files.path.name, beat) for node, beat in self._answering()), len(self.silent()))

    def ask(
        self, action: Action, timeout: float, give_up: Callable[[], bool] = bool, in_full: Iterable[int] = ()
    ) -> bool:
        """Sends a request to every agent, and waits until all have carried it out.

        Returns False if the request could not be sent or the wait ended early. `in_full` lists the ranks whose whole
        call history is wanted.
        """
        number = self._lease.post(action, list(in_full))
        if number is None:
            return False
        self._wake_own()
        if action in ("look", "glance"):
            self.request, self._asked_at = number, time.monotonic()
        # If an agent's ranks have ended, or it missed the last request, Slurm has probably killed it along with its job
        # step. The launcher waits only briefly for such an agent.
        doubtful_until = time.monotonic() + 2 * pace(self._count, False).poll + 0.5

        def is_awaited(beat: Heartbeat) -> bool:
            is_doubtful = not beat.members if number == self.request else beat.answered < self.request
            is_needed = beat.has_launcher or not is_doubtful or time.monotonic() < doubtful_until
            return is_needed and beat.answered < number

        return self._wait(is_awaited, timeout, give_up)

    def wait_for_readings(self, give_up: Callable[[], bool]) -> bool:
        """After a rank's death, gives the agents their usual time to read their nodes. Returns whether any was."""
        seconds = max((beat.reading for _, beat in self._answering()), default=0.0)
        deadline = time.monotonic() + seconds
        if seconds:
            self._wait(lambda beat: bool(beat.reading), seconds, lambda: give_up() or time.monotonic() >= deadline)
        return bool(seconds)

    def wait_closed(self, timeout: float, give_up: Callable[[], bool] = bool) -> bool:
        """Waits until the agents that received a `kill` request have ended their ranks."""
        return self._wait(lambda beat: beat.answered >= self._lease.request.number, timeout, give_up)

    def _wait(self, is_awaited: Callable[[Heartbeat], bool], timeout: float, give_up: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + timeout + 2 * pace(self._count, False).poll
        self.refresh(everything=True)
        pause = 0.002
        while True:
            pending = [node for node, beat in self._answering() if is_awaited(beat)]
            if self._own.beat is None and not self.all_gone:  # This node's agent is still starting.
                pending.append(self._own)
            if not pending:
                return True
            if time.monotonic() >= deadline or give_up() or not self._lease.is_leader:
                return False
            time.sleep(max(pause := min(2 * pause, 0.03), len(pending) / 2000))
            self.refresh()
            self._read(pending)

    def unheard(self) -> dict[str, tuple[float, float]]:
        """The agents that have been silent since the latest request, for `Outcome.unheard`.

        Each node's name maps to the least and the most seconds for which its agent can have been silent before that
        request.
        """
        usual, found = pace(self._count, False), {}
        for node in self._nodes.values():
            if node.beat and node.beat.answered < self.request and node.heard_at <= self._asked_at + usual.poll:
                seconds = self._asked_at - node.heard_at
                most = seconds + READ_ALL_WITHIN * self.slowdown + usual.poll + 2 if node.has_changed else UNKNOWN
                least = MAY_NOT_HAVE_STOPPED if node.is_linked and node.beat.members else max(0.0, seconds - usual.beat)
                found[node.files.path.name] = (round(least, 1), round(most, 1))
        return found

    def lost_one_midway(self) -> bool:
        """Whether an agent fell silent after the latest request had been made, and before it answered."""
        since, unheard = self._silence_cutoff, self.unheard()
        return any(
            beat.members and beat.answered < self.request and node.files.path.name not in unheard
            for node, beat in self._open()
            if node.heard_at + node.not_listening <= since
        )

    def running(self, may_ask: bool = False) -> list[str]:
        """Those nodes of `unheard` whose ranks are known to run, for `Outcome.running`.

        `may_ask` allows a query through Slurm, which takes seconds.
        """
        beats = {name: beat for name in self.unheard() if (beat := self._nodes[name].beat) and beat.members}
        return self._liveness.running(beats, may_ask)

    def new_warnings(self) -> list[str]:
        """NCCL's WARN lines since the last call. If each node has a launcher, each gets only its own node's."""
        lines: list[str] = []
        for node in [self._own] if self._lease.peer else self._nodes.values():
            if node.beat is not None and node.beat.warned > node.warning_bytes_shown:
                with suppress(OSError), open(node.files.warnings, "rb") as file:
                    file.seek(node.warning_bytes_shown)
                    data = file.read()
                    whole = data[: data.rfind(b"\n") + 1]
                    node.warning_bytes_shown += len(whole)
                    lines += whole.decode(errors="replace").splitlines()
        return lines
