from dataclasses import dataclass

from ...model import Kind, Op, SilentNode, name_hosts
from .. import words
from ..detection import Detection, Text
from ..queries.hidden_ranks import waiting_for_hidden
from ..queries.stack_places import places_of
from ..waitgraph import exceptions
from ..waitgraph.graph import WaitGraph
from ..waitgraph.rank_status import RankState
from ..wording import Wording
from .base import Context, rule

SLACK = 5.0
"""How many seconds the end of a node's heartbeats may be from the start of a stall that it has caused."""
EXIT_SLACK = 20.0  # A node agent outlives its ranks, and its last evidence is of their end.


@rule("node-lost")
def node_lost(ctx: Context) -> list[Detection]:
    """A whole node stopped answering at the moment when the job stalled, and ranks on other nodes wait for it.

    Needs: the node agents' heartbeats under `run`, or a Slurm step that could not start there under `attach`.

    Silent when: the node went silent at another time, or its ranks are known to be running, because a node agent also
    goes silent when only its file system hangs. Also when its evidence came over `NCCL_DOCTOR_LINK`,
    when most nodes are silent, or when the job was cancelled.

    Example:

        gpu-a02 loses power, and ranks 0-7 on gpu-a01 wait in all_reduce for ranks 8-15.

    Fix: check that node's console log, and start the job again on other nodes.
    """
    return _ignores_slurm(ctx.graph) or _lost_its_heartbeat(ctx)


def is_cut_off(node: SilentNode) -> bool:
    """Whether its agent is not known to have stopped at all: its evidence came over a connection, which was lost."""
    return node.at_least < 0


def _ignores_slurm(graph: WaitGraph) -> list[Detection]:
    job = graph.job
    if not job.unanswering or any(found.state == "elsewhere" for found in places_of(graph).values()):
        return []
    fact = NoAnswerToSlurm(job.unanswering, job.hidden)
    return [
        Detection(
            fact, "rank-frozen", "unknown", suspects=job.hidden, cause="machine", hosts=job.unanswering, leads=True
        )
    ]


def _lost_its_heartbeat(ctx: Context) -> list[Detection]:
    graph, job = ctx.graph, ctx.job
    nodes = [node for node in job.silent_nodes if not is_cut_off(node) and _stopped_with_the_job(graph, node)]
    if not nodes or len(job.silent_nodes) > len({process.host for process in graph.processes.values()}):
        return []
    ranks = {rank for node in nodes for rank in node.ranks}
    pending_ops = waiting_for_hidden(graph, ranks)
    waiters = {rank for pending in pending_ops for rank in pending.waiting}
    errors = [graph.statuses[rank].error for rank in waiters]
    is_down = ctx.timeouts.timeout is None and any(map(exceptions.is_closed_connection, errors))
    if (not is_down and any(node.is_running for node in nodes)) or _was_cancelled(graph, waiters, is_down):
        return []
    hosts = sorted({node.host for node in nodes})
    stall = ctx.stall(pending_ops, due_now=is_down)
    fact = LostNodes(hosts, ranks, waiters, is_down, stall.paused, any(link.peer in hosts for link in job.links))
    kind: Kind = "rank-died" if is_down else "rank-frozen"
    return [Detection(fact, kind, "likely", culprits=ranks, cause="machine", hosts=hosts, stall=stall)]


def _was_cancelled(graph: WaitGraph, waiters: set[int], is_down: bool) -> bool:
    outcome = graph.job.outcome
    if is_down and outcome.state == "interrupted":
        return True
    return not outcome.stalled and all(graph.state(rank) is RankState.TERMINATED for rank in waiters)


def _stopped_with_the_job(graph: WaitGraph, node: SilentNode) -> bool:
    spans = [
        span
        for pending in waiting_for_hidden(graph, set(node.ranks))
        for rank, blocker in pending.waiting.items()
        if (span := _stopped_between(graph, rank, blocker.op)) is not None
    ]
    if not spans:
        return False
    slack = SLACK if all(process.ending is None for process in graph.processes.values()) else EXIT_SLACK
    outlived_the_job = node.at_most + SLACK < min(least for least, _ in spans)
    return not outlived_the_job and node.at_least - slack <= max(most for _, most in spans)


def _stopped_between(graph: WaitGraph, rank: int, op: Op) -> tuple[float, float] | None:
    """The ages of a rank's stuck call and of its previous call on that group, by the rank's own clock."""
    process = graph.processes[rank]
    if process.seen_at is None or op.called_at is None:
        return None
    earlier = (other for other in reversed(process.ops) if other.index < op.index and other.call.group == op.call.group)
    previous = next((other.called_at for other in earlier), None) or op.called_at
    return process.seen_at - op.called_at, process.seen_at - previous


@dataclass(frozen=True)
class LostNodes:
    hosts: list[str]
    ranks: set[int]
    waiters: set[int]
    is_down: bool
    """Connections to it have closed. Otherwise it only does not answer."""
    paused: float
    has_stuck_sockets: bool

    def describe(self, say: Wording) -> Text:
        hosts = name_hosts(self.hosts)
        nodes, is_, does = ("node", "is", "does") if len(self.hosts) == 1 else ("nodes", "are", "do")
        subject = f"{nodes} {hosts}, with {say.ranks(self.ranks)},"
        effect = "lost contact" if self.is_down else f"waited {words.seconds(self.paused)}"
        why = words.sentences(
            f"the node agent there went silent when the job stopped, and {say.ranks(self.waiters)} {effect}",
            "bytes that were sent there stay unacknowledged" if self.has_stuck_sockets else "",
        )
        fix = (
            f"Check that {hosts} {is_} up and can reach the run directory, and read the console log and dmesg there. "
            "Start the job again on other nodes."
        )
        if self.is_down:
            return Text("Crash", f"{subject} went down", why, fix)
        return Text("Stall", f"{subject} {does} not answer", why, fix)


@dataclass(frozen=True)
class NoAnswerToSlurm:
    hosts: list[str]
    ranks: frozenset[int]

    def describe(self, say: Wording) -> Text:
        hosts = name_hosts(self.hosts)
        why = "No step could run there"
        if self.ranks:
            why += f", and {say.verb(self.ranks, 'was', 'were')} found on no other node"
        fix = f"Check that {hosts} is up, and that nccl-doctor is installed at the same path there."
        return Text("Stall", f"{hosts} did not answer Slurm", words.sentence(why), fix)
