from dataclasses import dataclass

from ...model import Failure, name_hosts
from .. import words
from ..detection import Detection, Text
from ..queries.hidden_ranks import waiting_for_hidden
from ..waitgraph.graph import PendingOp
from ..wording import Wording
from .base import Context, rule
from .node_lost import is_cut_off


@rule("ranks-not-visible")
def ranks_not_visible(ctx: Context) -> list[Detection]:
    """Every visible rank waits for ranks that no node agent reports on. That blames nobody: those may be waiting too.

    Needs: the probe's record of the waiting ranks.

    Silent when: the visible ranks show a fault of their own.

    Example:

        nccl-doctor run --run-dir /tmp/run -- torchrun --nnodes 2 ...  # Each node has its own /tmp.

    Fix: put the run directory on a shared file system, or give all nodes' run directories to `nccl-doctor analyze`.
    """
    pending_ops = waiting_for_hidden(ctx.graph, ctx.job.hidden)
    if not pending_ops:
        return []
    pending = max(pending_ops, key=ctx.timeouts.longest)
    error = next(filter(None, (ctx.graph.statuses[rank].error for rank in pending.waiting)), None)
    return [
        Detection(
            WaitingForUnseenRanks(pending, error, ctx.is_running),
            "rendezvous" if pending.call.name == "init_process_group" else "inconclusive",
            "unknown",
            stall=ctx.stall(pending_ops, due_now=error is not None),
        )
    ]


@dataclass(frozen=True)
class WaitingForUnseenRanks:
    pending: PendingOp
    error: Failure | None
    is_running: bool

    def describe(self, say: Wording) -> Text:
        if self.error is not None:
            lead, verb, first_error = "Failure", words.did("failed"), f"the first error was {words.error(self.error)}"
        else:
            lead, first_error = "Stall", ""
            verb = words.Predicate("waits", "wait") if self.is_running else words.did("waited")
        what = (
            f"{say.verb(self.pending.waiting, *verb)} in {say.operation(self.pending.op)}, "
            f"and {say.ranks(say.graph.job.hidden)} cannot be seen from here"
        )
        reason, fix = self._reason_and_fix(say)
        return Text(lead, what, words.sentences(first_error, reason), fix)

    def _reason_and_fix(self, say: Wording) -> tuple[str, str]:
        job = say.graph.job
        if cut_off := [node.host for node in job.silent_nodes if is_cut_off(node)]:
            return (
                f"Nothing comes over nccl-doctor's link from {name_hosts(cut_off)}. The ranks there may be running.",
                "Check whether they are. Then run `nccl-doctor analyze` on the run directories of all nodes, or on "
                "their console logs.",
            )
        if running := [node.host for node in job.silent_nodes if node.is_running]:
            return (
                f"The ranks on {name_hosts(running)} are running, but their node agent does not answer.",
                "Check there whether the file system that holds the run directory hangs. It may hold up a rank too.",
            )
        if silent := [node.host for node in job.silent_nodes]:
            return (
                f"The node agent on {name_hosts(silent)} does not answer, which need not be the cause.",
                "Look at those nodes, and at the file system that holds the run directory.",
            )
        if job.outcome.peer:
            or_late = ", or have not started" if self.pending.call.name == "init_process_group" else ""
            return (
                f"The other nodes do not share this run directory{or_late}.",
                "Run `nccl-doctor analyze` on the run directories of all nodes, or on their console logs. For the "
                "whole verdict while the job runs, the launchers need a working NCCL_DOCTOR_LINK.",
            )
        return (
            "The probe has not reported on the rest of the job.",
            "Run `nccl-doctor check` the way that the job is started.",
        )
