"""Stalls in which all members have called alike, or nothing is pending at all."""

from ..model import Finding, Op, State, name_ranks
from . import backends, words
from .durations import Durations
from .fates import Fate
from .graph import Graph, Meeting
from .root import Root
from .stacks import View


def device_stalls(graph: Graph, durations: Durations, excused: set[int]) -> list[Root]:
    """A rank's oldest unfinished operation is one that its peers have finished."""
    stalled: dict[int, Meeting] = {}
    for meeting in graph.in_flight():
        rank, hold = next(iter(meeting.waiting.items()))
        if rank not in excused and backends.runs_ahead(hold.op.call) and _is_last(graph, rank, hold.op):
            stalled[rank] = meeting
    if not stalled:
        return []
    meetings = list(stalled.values())
    paused = max(durations.longest(meeting) for meeting in meetings)
    rank = min(stalled)
    operation = words.operation(stalled[rank].waiting[rank].op, graph.job, details=False)
    hosts = ", ".join(sorted({graph.processes[rank].host for rank in stalled}))
    finding = Finding(
        "device-stall",
        "likely",
        f"Stall: the device of {words.who(stalled, graph.processes)} has stopped.",
        sorted(stalled),
        cause="machine",
        why=f"Rank {rank} enqueued {operation} and has not finished it in {words.seconds(paused)}. Its peers have.",
        fix=f"Check the GPUs of {hosts} (nvidia-smi -q, Xid lines in dmesg). If they are sound, suspect a kernel.",
    )
    return [Root(finding, meetings, paused, durations.patience(meetings) - paused)]


def _is_last(graph: Graph, rank: int, op: Op) -> bool:
    completion = graph.completion
    unfinished = list(completion.unfinished[rank])
    work = [other for other in unfinished if other is op or (op.batch is not None and other.batch == op.batch)]
    if op not in completion.certain or op.state is State.CALLED or unfinished[0] is not work[0]:
        return False
    for part in work:
        slot = graph.ledger.slot(rank, part)
        for peer in set(graph.ledger.members(slot)) - {rank}:
            theirs = graph.ledger.op(peer, slot)
            if not graph.ledger.has_called(peer, slot):
                return False
            if theirs is not None and (theirs in completion.assumed or not completion.is_finished(peer, theirs)):
                return False
    return len(graph.ledger.members(graph.ledger.slot(rank, op))) > 1


def agreed(graph: Graph, durations: Durations) -> list[Root]:
    """Everyone has called the same operation, and it does not finish."""
    meetings = graph.in_flight()
    if not meetings:
        return []
    meeting = max(meetings, key=durations.shortest)
    paused = durations.shortest(meeting)
    op = next(iter(meeting.waiting.values())).op
    errors = [error for rank in sorted(graph.standings) if (error := graph.standings[rank].error) is not None]
    aborted = [rank for rank, standing in graph.standings.items() if standing.fate is Fate.ABORTED]
    why = f"The first error was {words.error(errors[0])}. " if errors else ""
    if op.call.name == "init_process_group":
        finding = Finding(
            "rendezvous",
            "likely",
            "Start-up failed: every rank called init_process_group, and they did not meet.",
            why=why + f"They were to meet at {graph.processes[min(meeting.waiting)].address or 'a store'}.",
            fix="Check that MASTER_ADDR is rank 0's host, that MASTER_PORT is free, and that all nodes reach it.",
        )
    elif aborted and durations.timeout is None:
        finding = Finding(
            "rank-died",
            "unknown",
            f"Crash: {words.who(aborted, graph.processes)} aborted during {words.operation(op, graph.job, False)}.",
            suspects=aborted,
            why="A rank also aborts on a peer's bad data or on a link error, so it may not be at fault.",
            fix="Read the last lines of its output. For an all_to_all, compare the split sizes across ranks.",
        )
    else:
        finding = Finding(
            "inconclusive",
            "unknown",
            f"Stall: {name_ranks(meeting.ops)} all called {words.operation(op, graph.job, False)}, "
            "and it has not finished.",
            why=why + "Their calls agree, so no rank stands out. It may only be slow.",
            fix="Check the links between the nodes, and each GPU. For an all_to_all, compare the split sizes.",
        )
    failed = graph.job.outcome.state == "exited" or any(graph.fate(r) is Fate.VICTIM for r in meeting.waiting)
    return [Root(finding, [meeting], paused, 0.0 if failed else durations.patience([meeting]) - paused)]


def silence(graph: Graph) -> list[Root]:
    """No call is pending. That is also how CUDA graphs and long computations look."""
    outcome = graph.job.outcome
    alive = [graph.processes[rank] for rank, s in graph.standings.items() if s.fate in (Fate.ALIVE, Fate.FROZEN)]
    waiting = not all(graph.is_in_background(meeting) for meeting in graph.meetings.values())
    if waiting or not alive or outcome.state != "running" or not all(p.quiet for p in alive):
        return []
    paused = min(seconds for process in alive for seconds in process.quiet.values())
    views = [View(process) for process in alive]
    at_work = any(view.is_busy or view.is_moving for view in views) or len(alive) < len(graph.processes)
    if any(view.is_importing for view in views) or (at_work and not outcome.explicit):
        return []
    finding = Finding(
        "inconclusive",
        "unknown",
        f"Silence: no rank has called a collective for {words.seconds(paused)}, and none is waiting in one.",
        why="The job may only be slow, or be working in a way that the probe cannot see, such as CUDA graphs.",
        fix="Look at the lines where the ranks stand.",
    )
    return [Root(finding, [], paused, outcome.patience - paused)]
