from dataclasses import dataclass

from .. import words
from ..detection import Detection, Stall, Text
from ..queries.servers import is_idle_server
from ..waitgraph.rank_status import RankState
from ..waitgraph.stacks import ThreadView
from ..wording import Wording
from .base import Context, rule


@rule("no-activity")
def no_activity(ctx: Context) -> list[Detection]:
    """No rank has made a call for the length of the stall threshold, and none is waiting in one.

    A long computation looks the same, so no rank is blamed.

    Needs: the probe.

    Silent when: a rank is importing modules, or every rank is a server that waits for a request. Also when a rank is
    computing or has finished, unless `--stall-after` was given.

    Example:

        lock.acquire()  # Every rank blocks here, outside torch.distributed.

    Fix: look at the lines that the report shows.
    """
    graph, outcome = ctx.graph, ctx.job.outcome
    ranks = graph.ranks_in(RankState.ALIVE) + graph.ranks_in(RankState.FROZEN)
    alive = [graph.processes[rank] for rank in ranks]
    is_waiting = not all(map(graph.is_in_background, graph.pending_ops.values()))
    if is_waiting or not alive or not ctx.is_running or not all(process.quiet for process in alive):
        return []
    if all(map(is_idle_server, alive)):
        return []
    views = [ThreadView(process) for process in alive]
    is_computing = any((view.is_busy or view.is_moving) and not view.awaits_device for view in views)
    may_be_at_work = is_computing or len(alive) < len(graph.processes)
    if any(view.is_importing for view in views) or (may_be_at_work and not outcome.explicit):
        return []
    paused = min(seconds for process in alive for seconds in process.quiet.values())
    stall = Stall([], paused, outcome.patience - paused)
    return [Detection(NoActivity(paused), "inconclusive", "unknown", stall=stall)]


@dataclass(frozen=True)
class NoActivity:
    seconds: float

    def describe(self, say: Wording) -> Text:
        return Text(
            "Silence",
            f"no rank has called a collective for {words.seconds(self.seconds)}, and none is waiting in one",
            "The job may only be slow, or be working in a way that the probe cannot see, such as calls to NCCL itself.",
            "Look at the line that each rank is at.",
        )
