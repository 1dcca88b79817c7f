from dataclasses import dataclass, replace

from ...model import Cause, Op, Report, State
from .. import words
from ..detection import Detection, Text
from ..explain import deaths
from ..explain.reports import FAILURES, fix, quote
from ..queries import reports
from ..queries.crashes import crashed_ranks, may_have_died_of_a_gpu, needing
from ..queries.log_caveats import is_waiting
from ..waitgraph import exceptions
from ..waitgraph.graph import PendingOp, WaitGraph
from ..waitgraph.rank_status import RankState, exit_status
from ..waitgraph.stacks import place
from ..wording import Wording
from ..words import Predicate
from .base import Context, rule


@rule("rank-died")
def rank_died(ctx: Context) -> list[Detection]:
    """A rank raised an exception, exited with an error or was killed, and its peers wait for it or fail because of it.

    Needs: the rank's exception or exit status, or a log line that names the rank as dead or its GPU as failed.

    Silent when: the rank died of a timeout, a closed connection or a peer's mismatched data, since those are
    consequences. Also while the job runs on and no rank needs the dead one.

    Example:

        loss = model(batch)  # Raises torch.OutOfMemoryError on rank 2.
        loss.backward()  # The other ranks wait here.

    Fix: fix the error that the report shows. The other ranks' timeouts and connection errors follow from it.
    """
    graph = ctx.graph
    crashed = crashed_ranks(graph, ctx.timeouts)
    logged = reports.on(graph, "gpu", "memory", "cuda", "dead")
    found = _crash(ctx, crashed)
    if found is None:
        return _reported_death(graph, logged)
    hosts = {graph.processes[rank].host for rank in crashed} | {""}
    own = [report for report in logged if crashed & set(report.ranks) or (not report.ranks and report.host in hosts)]
    if not any(may_have_died_of_a_gpu(graph, rank) for rank in crashed):
        own = [report for report in own if report.topic != "gpu"]
    if not own:
        return [found]
    assert isinstance(found.fact, Crash)
    cause = "machine" if reports.cause(own[0]) == "machine" else found.cause
    return [replace(found, fact=replace(found.fact, report=own[0]), cause=cause, evidence=reports.citations(own))]


def _crash(ctx: Context, crashed: set[int]) -> Detection | None:
    graph = ctx.graph
    pending_ops = needing(graph, crashed)
    victims = graph.ranks_in(RankState.PEER_ERROR)
    on_their_gpus = [rank for rank in graph.processes if crashed and graph.may_wait_unseen(rank)]
    if not (pending_ops or victims or on_their_gpus):
        # No rank needs it, so nothing stalls. An exit code alone is then the program's own business.
        crashed = set() if ctx.is_running else {rank for rank in crashed if _raised_or_was_killed(graph, rank)}
    if not crashed:
        return None
    proven = not ctx.is_running or bool(victims) or _surely_block(graph, pending_ops, crashed)
    paused = max([*map(ctx.timeouts.longest, pending_ops), *map(ctx.timeouts.quiet, on_their_gpus)], default=0.0)
    in_setup = all(_failed_to_join(graph, rank) for rank in crashed)
    waiting = {} if not pending_ops else {r: b.op for r, b in pending_ops[0].waiting.items() if r not in crashed}
    return Detection(
        Crash(crashed, in_setup, victims, waiting),
        "rendezvous" if in_setup else "rank-died",
        "proven" if proven else "likely",
        culprits=crashed,
        cause=_cause(graph, min(crashed)),
        stall=ctx.stall(pending_ops, paused, due_now=proven),
    )


def _raised_or_was_killed(graph: WaitGraph, rank: int) -> bool:
    process = graph.processes[rank]
    return graph.statuses[rank].error is not None or (exit_status(process) or 0) < 0 or bool(process.killed_for_memory)


def _surely_block(graph: WaitGraph, pending_ops: list[PendingOp], crashed: set[int]) -> bool:
    return any(
        rank not in crashed and blocker.certain and graph.is_settled(rank, blocker.op)
        for pending in pending_ops
        for rank, blocker in pending.waiting.items()
    )


def _failed_to_join(graph: WaitGraph, rank: int) -> bool:
    ops = graph.processes[rank].ops
    return bool(ops) and ops[-1].call.name == "init_process_group" and ops[-1].state is State.FAILED


def _cause(graph: WaitGraph, rank: int) -> Cause:
    error = graph.statuses[rank].error
    if error is None:
        return "code" if (exit_status(graph.processes[rank]) or 0) > 0 else "unknown"
    return exceptions.cause(error)


def _reported_death(graph: WaitGraph, logged: list[Report]) -> list[Detection]:
    # A rank that timed out is dead too by the time that RAS or a launcher says so.
    fatal = [
        report
        for report in logged
        if report.ranks and not (report.topic == "dead" and any(is_waiting(graph, rank) for rank in report.ranks))
    ]
    if not fatal:
        return []
    ranks, topic = reports.ranks(fatal), fatal[0].topic
    still_runs = topic == "gpu" and all(graph.blockers.get(rank) for rank in ranks)
    return [
        Detection(
            ReportedDeath(ranks, fatal[0]),
            "device-stall" if still_runs else "rank-died",
            "proven" if graph.has_timeout or topic == "dead" else "likely",
            culprits=ranks,
            cause=reports.cause(fatal[0]),
            hosts=[] if topic == "dead" else reports.hosts(fatal),
            evidence=reports.citations(fatal),
        )
    ]


@dataclass(frozen=True)
class Crash:
    ranks: set[int]
    in_setup: bool
    victims: list[int]
    """Ranks that failed with a timeout or a closed connection."""
    waiting: dict[int, Op]
    """The ranks in the first operation that needs a dead rank."""
    report: Report | None = None
    """What a log says about the dead rank's GPU or memory."""

    def describe(self, say: Wording) -> Text:
        ends = {rank: _death(say.graph, rank) for rank in self.ranks}
        differ = len(set(ends.values())) > 1
        first = min(self.ranks)
        error = say.graph.statuses[first].error
        stopped = say.graph.ranks_in(RankState.TERMINATED)
        of_node, node_step = deaths.by_its_node(say.graph.job, say.graph.processes[first]) or ("", "")
        why = words.sentences(
            quote(self.report) if self.report else of_node,
            words.listed(say.clauses(ends)) if differ else "",
            "" if differ else deaths.meaning(error),
            self._effect(say),
            f"{say.verb(stopped, 'was', 'were')} stopped afterwards" if stopped else "",
        )
        death = words.did("died") if differ else ends[first]
        if self.report is not None and self.report.topic in ("gpu", "memory"):
            step = fix(self.report)
        else:
            has_victims = bool(self.victims or self.waiting)
            step = node_step or deaths.fix(say.graph.processes[first], error, has_victims=has_victims)
        return Text("Start-up failed" if self.in_setup else "Crash", say.who_verb(self.ranks, *death), why, step)

    def _effect(self, say: Wording) -> str:
        if self.victims:
            failed = "raised" if all(say.graph.statuses[rank].error for rank in self.victims) else "failed"
            return f"{say.ranks(self.victims)} {failed} only because of that"
        if not self.waiting:
            return ""
        operation = say.operation(next(iter(self.waiting.values())))
        return f"{say.ranks(self.waiting)} needed {words.it(self.ranks)} for {operation}"


@dataclass(frozen=True)
class ReportedDeath:
    ranks: set[int]
    report: Report

    def describe(self, say: Wording) -> Text:
        topic = self.report.topic
        is_quoted = topic != "dead" or bool(self.report.error)
        why = quote(self.report) if is_quoted else words.sentence(self.report.text)
        return Text("Crash", f"{say.who(self.ranks)} {FAILURES[topic]}", why, fix(self.report))


def _death(graph: WaitGraph, rank: int) -> Predicate:
    status, exit_code = graph.statuses[rank], exit_status(graph.processes[rank])
    if status.error is not None:
        return words.did(f"raised {words.error(status.error)}{words.at(place(status.error.frames))}")
    if graph.processes[rank].killed_for_memory:
        return words.was("killed by Ray, because the node ran low on memory")
    if exit_code is not None and exit_code < 0:
        return words.did(f"died of {words.signal_name(-exit_code)}")
    if status.exit is not None:
        return words.did(words.ending(status.exit.code).one + words.at(place(status.exit.path)))
    return words.ending(exit_code)
