from dataclasses import dataclass

from ...model import MAIN_THREAD, Process
from .. import words
from ..detection import Detection, Stall, Text
from ..explain import absence, advice
from ..explain import other_waits as explain
from ..queries.other_waits import Link
from ..waitgraph.stacks import ThreadView, distributed_call, place, stack_of
from ..waitgraph.threads import awaited_thread
from ..wording import Wording
from ..words import Predicate
from .base import Context, rule

WHILE_WORKING = 600.0  # The default stall threshold for a rank that is still working on its way out, as in an upload.


@rule("exit-hang")
def exit_hang(ctx: Context) -> list[Detection]:
    """A rank's program has ended and its process does not exit, so the job keeps its allocation.

    Python may be waiting for a thread that is not a daemon, for a multiprocessing queue or a child process, for an
    atexit handler, or in `destroy_process_group`. The wait may yet end, so this is never `proven`.

    Needs: the probe.

    Silent when: another rank is still running its program, or the wait is shorter than the stall threshold. A rank
    that is visibly at work on its way out gets 10 minutes, unless `--stall-after` was given.

    Example:

        threading.Thread(target=upload_forever).start()  # Not a daemon, so Python waits for it at exit.

    Fix: tell the thread to stop before the program ends, or start it with `daemon=True`.
    """
    by_world: dict[int, dict[int, Process]] = {}
    for rank, process in ctx.graph.processes.items():
        if process.ending is None:
            by_world.setdefault(process.world, {})[rank] = process
    return [detection for living in by_world.values() for detection in _of_world(ctx, living)]


def _of_world(ctx: Context, living: dict[int, Process]) -> list[Detection]:
    exiting = {rank: seconds for rank, process in living.items() if (seconds := _exiting_for(process)) is not None}
    if not ctx.is_running or not exiting or ctx.job.hidden:
        return []
    destroying = {rank for rank in exiting if _is_destroying(living[rank])}
    running = living.keys() - exiting.keys()
    if running and (not destroying or (any(_is_at_work(living[r]) for r in running) and not ctx.job.outcome.explicit)):
        return []
    # A rank waits for its children, and on NCCL destroy_process_group can wait for any peer.
    parents = {(process.host, process.parent) for process in living.values()}
    stuck = {rank for rank in exiting.keys() - destroying if (living[rank].host, living[rank].pid) not in parents}
    links = [link for rank in stuck if (link := ctx.other_waits.links.get(rank)) and link.peers & living.keys()]
    culprits = running or stuck - {link.rank for link in links} or destroying
    if not culprits:
        return []
    paused = min([*exiting.values(), *(quiet for process in living.values() for quiet in process.quiet.values())])
    least = WHILE_WORKING if any(_is_at_work(living[rank]) for rank in culprits) else 0.0
    stall = Stall([], paused, ctx.timeouts.stall_threshold([], least) - paused)
    fact = CannotExit(culprits, living.keys() - culprits, paused, bool(running), links)
    is_clear = len(running) <= 1
    named = {"culprits": culprits} if is_clear else {"suspects": culprits}
    return [Detection(fact, "missing-rank", "likely", cause="code", stall=stall, **named)]  # type: ignore[arg-type]


def _exiting_for(process: Process) -> float | None:
    """For how many seconds the process has been trying to exit, or None if its program still runs."""
    kinds = ("leave",) if _is_destroying(process) else ("exiting", "finished")
    times = [event.time for event in process.events if event.kind in kinds and event.time]
    if not times or process.seen_at is None:
        return min(process.quiet.values(), default=0.0) if _is_destroying(process) else None
    return process.seen_at - max(times)


def _is_destroying(process: Process) -> bool:
    view = ThreadView(process)
    return view.is_still and distributed_call(view.frames) == "destroy_process_group"


def _is_at_work(process: Process) -> bool:
    view = ThreadView(process, awaited_thread(process).thread)
    return view.is_moving or (view.is_busy and not _is_destroying(process))


@dataclass(frozen=True)
class CannotExit:
    ranks: set[int]
    waiters: set[int]
    seconds: float
    still_running: bool
    """These ranks have not finished their program, and the others wait for them in destroy_process_group."""
    links: list[Link]

    def describe(self, say: Wording) -> Text:
        graph, waited = say.graph, words.seconds(self.seconds)
        if self.still_running:
            doing = say.clauses({rank: absence.doing(say, rank) for rank in self.ranks})[: words.MAX_LISTED]
            return Text(
                "Stall",
                f"{say.who_verb(self.ranks, 'has', 'have')} not reached destroy_process_group, and may only be slow",
                words.sentences(f"{say.verb(self.waiters, 'has', 'have')} been exiting for {waited}", *doing),
                f"{advice.LOOK_AT_THE_LINE} {advice.IF_NORMAL}",
            )
        told = {rank: _obstacle(graph.processes[rank]) for rank in self.ranks}
        clauses = say.clauses({rank: predicate for rank, (predicate, _) in told.items()})[: words.MAX_LISTED]
        return Text(
            "Stall",
            f"{say.who_verb(self.ranks, 'has', 'have')} been trying to exit for {waited}, and may only be slow",
            words.sentences(
                *clauses, *explain.links(say, self.links), "the job holds its nodes until every rank has exited"
            ),
            told[min(self.ranks)][1],
        )


def _obstacle(process: Process) -> tuple[Predicate, str]:
    """What keeps the process from exiting, and the fix."""
    frames, thread = ThreadView(process).frames, awaited_thread(process).thread
    where = words.at(place(ThreadView(process, thread).frames))
    stack = stack_of(process.samples[-1], thread) if process.samples else None
    if _is_destroying(process):
        fix = "Wait for every async operation first, and delete any CUDA graph that holds a collective."
        return words.is_(f"in destroy_process_group{where}"), fix
    if stack is not None and stack.label == "QueueFeederThread":
        fix = "Read everything from the queue before its writer exits, or call the queue's cancel_join_thread()."
        return words.is_("waiting to flush a multiprocessing queue that nobody reads"), fix
    if thread != MAIN_THREAD:
        fix = "Tell that thread to stop before the program ends, or start it with daemon=True."
        return words.is_(f"waiting for {explain.thread(process, thread)}{where and f', which is{where}'}"), fix
    if any(frame.function == "_exit_function" for frame in frames):
        fix = "End the child processes before the program ends, or start them with daemon=True."
        return words.is_("waiting for a child process"), fix
    if frames and frames[-1].function != "_shutdown":
        fix = "Find out what that handler waits for, and give the wait a time limit."
        return words.is_(f"in an atexit handler{words.at(place(frames) or frames[0])}"), fix
    if frames:
        return words.is_("waiting for a thread"), "Stop the program's threads before it ends, or make them daemons."
    return words.is_("in Python's final clean-up"), "Call destroy_process_group on every rank before the program ends."
