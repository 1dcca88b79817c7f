"""Puts the finding of the `missing-rank` rule into words: who is missing, what it does instead, and what to do."""

from dataclasses import dataclass

from ... import frameworks
from ...model import MAIN_THREAD, Process, Site, State
from .. import phases, words
from ..blame.first_divergence import Divergence
from ..detection import Text, sites
from ..queries import servers
from ..queries.absence import awaits_own_gpu, slow_phase_advice
from ..queries.other_waits import Link
from ..waitgraph.graph import PendingOp, WaitGraph
from ..waitgraph.stacks import ThreadView, gil_holder, is_idle, place, worker_place
from ..wording import Wording
from ..words import Predicate
from . import actors, advice, history, other_waits


@dataclass(frozen=True)
class Absence:
    ranks: set[int]
    waiters: set[int]
    pending: PendingOp
    """The operation that has waited longest for one of the ranks."""
    all_pending: list[PendingOp]
    seconds: float
    before_init: bool
    """The ranks have not called init_process_group."""
    divergence: Divergence | None
    """Where the lowest of the ranks first differed from the waiters."""
    links: list[Link]
    """The waits for locks and store keys that lead to the ranks."""
    unclear: set[int]
    """Absent ranks of which one may be waiting for another."""

    def describe(self, say: Wording) -> Text:
        graph, op = say.graph, self.pending.op
        still_waiting = graph.job.outcome.state == "running" and op.state is not State.FAILED
        in_setup = not self.before_init and phases.is_starting(graph.processes[next(iter(self.pending.waiting))], op)
        if still_waiting:
            what = f"{say.who_verb(self.ranks, 'has', 'have')} not {self._target(say)}, and may only be slow"
        else:
            what = f"{say.who(self.ranks)} had not {self._target(say)} when the waiting ended"
        shown = (self.ranks | self.unclear) - {link.rank for link in self.links}
        states = say.clauses({rank: doing(say, rank) for rank in shown})[: words.MAX_LISTED]
        if in_setup and states and all(_is_in_own_code(graph.processes.get(rank)) for rank in self.ranks):
            states[-1] += ": still in the program's own code"
        if len(self.unclear) > 1:
            states.append("one of them may be waiting for another, in a way that cannot be followed")
        if servers.idle_among(graph, self.ranks):
            states.append("it may be waiting for a request that was never sent")
        earlier = history.divergence_told(say, [min(self.ranks)], self.divergence) if self.divergence else []
        why = words.sentences(self._wait(say, still_waiting), *other_waits.links(say, self.links), *states, *earlier)
        return Text("Start-up is stuck" if in_setup else "Stall", what, why, self._fix(say))

    def _are_needed_in_several(self, graph: WaitGraph) -> bool:
        members = graph.matching.members(self.pending.op_id)
        return not self.before_init and any(rank not in members for rank in self.ranks)

    def _target(self, say: Wording) -> str:
        if self.before_init:
            return f"called {say.terms.init}"
        if self.links and not any(self.ranks & set(pending.missing) for pending in self.all_pending):
            return (
                "released a lock that others need"
                if self.links[-1].wait.kind == "lock"
                else "set a key that others need"
            )
        if self._are_needed_in_several(say.graph):
            return "reached the operations that others wait in"
        op = self.pending.op
        if op.call.is_p2p:
            group = say.group(self.pending.group)
            return f"called {say.counterpart(op.call.name, next(iter(self.pending.waiting)))} on {group}"
        return f"reached {say.operation(op)}"

    def _wait(self, say: Wording, still_waiting: bool) -> str:
        is_timed = self.seconds or say.graph.job.has_timestamps
        length = words.seconds(self.seconds) if is_timed else "in vain"
        if still_waiting and self._are_needed_in_several(say.graph):
            ops = {rank: blocker.op for pending in self.all_pending for rank, blocker in pending.waiting.items()}
            return f"for up to {length}, {say.waiting(ops)}"
        subject = say.verb(self.waiters, "has", "have") if still_waiting else say.ranks(self.waiters)
        phase = "" if self.before_init else phases.within(self.pending.call.frames)
        return f"{subject} waited {length}{phase}"

    def _fix(self, say: Wording) -> str:
        graph, rank, pending = say.graph, min(self.ranks), self.pending
        if rank not in graph.processes and any(actors.of(graph, waiter) for waiter in self.waiters):
            return (
                "Check that an actor is created and called for each rank. `ray status` shows any that lack resources."
            )
        if rank not in graph.processes:
            return "Check that the launcher starts as many processes as the world size, and read each one's output."
        if actors.is_idle(graph, rank):
            if graph.statuses[rank].handling is not None:
                return "Fix that exception. Ray keeps the actor alive, and raises it only in a ray.get() of that call."
            return "Make the method call the same collectives on every actor: look for an early return or a branch."
        if graph.statuses[rank].handling is not None:
            return "Fix that exception, and let a failing rank exit instead of blocking in its clean-up."
        if slow := slow_phase_advice(graph, rank, pending):
            return f"{slow} Raise --stall-after to wait longer."
        of_phase = [phase.advice for phase in phases.of_call(pending.call) if phase.advice]
        if of_phase and len(pending.waiting) < len(pending.not_blocked):
            return of_phase[0]
        return _fix_for_activity(graph, rank) or self._general_fix(say, graph.processes[rank])

    def _general_fix(self, say: Wording, process: Process) -> str:
        if not say.graph.job.watched:
            return advice.LOOK_AT_THE_LINE if ThreadView(process).frames else advice.FIND_ITS_PLACE
        if self.before_init:
            return f"{advice.LOOK_AT_THE_LINE} Every rank must reach {say.terms.init}."
        return f"{advice.LOOK_AT_THE_LINE} {advice.IF_NORMAL}"


def sites_of(graph: WaitGraph, absence: Absence) -> list[Site]:
    found = [site for rank in sorted(absence.ranks & graph.processes.keys()) for site in _other_sites(graph, rank)]
    if absence.divergence:
        found += sites(min(absence.ranks), place(absence.divergence.stops[0].path), "diverged")
    return found


def _other_sites(graph: WaitGraph, rank: int) -> list[Site]:
    """Lines that explain the rank's own: its exception, the thread that holds its GIL, and its DataLoader workers."""
    process = graph.processes[rank]
    holder, error = gil_holder(process), graph.statuses[rank].handling
    found = sites(rank, place(error.frames), "diverged") if error is not None else []
    found += sites(rank, place(holder.frames), "thread") if holder is not None else []
    if graph.late_thread(rank) != MAIN_THREAD:
        found += sites(rank, place(ThreadView(process).frames), "thread")
    if ThreadView(process).is_in_loader:
        found += [site for worker in process.workers for site in sites(rank, worker_place(worker), "worker")]
    return found


def doing(say: Wording, rank: int) -> Predicate:
    process = say.graph.processes.get(rank)
    if process is None:
        return words.did("left no trace: never started, ended before importing torch, or not reached by the probe")
    thread = say.graph.late_thread(rank)
    view, holder, error = ThreadView(process, thread), gil_holder(process), say.graph.statuses[rank].handling
    where = words.at(place(view.frames)) + phases.within(view.frames)
    if thread != MAIN_THREAD:
        where += f" in {other_waits.thread(process, thread)}"
    if error is not None:
        return words.raised(error, place(error.frames), view.frames, where)
    if process.actor is not None and process.actor.is_idle:
        return actors.idle_since(process.actor)
    if holder is not None:
        elsewhere = "" if holder.thread == MAIN_THREAD else " in another thread"
        return words.is_(f"holding the GIL{elsewhere}{words.at(place(holder.frames))}")
    if view.is_in_loader:
        stuck = next(filter(None, map(worker_place, process.workers)), None)
        worker = f", whose worker is{words.at(stuck)}" if stuck else ""
        return words.is_(f"waiting for its DataLoader{where}{worker}")
    if not view.frames:
        return _without_stack(say, process)
    return _sampled(say.graph, rank, where) if say.graph.job.watched else words.was(where.strip())


def _sampled(graph: WaitGraph, rank: int, where: str) -> Predicate:
    process, thread = graph.processes[rank], graph.late_thread(rank)
    view = ThreadView(process, thread)
    if wait := next((wait for wait in process.other_waits if wait.thread == thread), None):
        return words.is_(f"waiting for {other_waits.awaited(wait)}{where}")
    if is_idle(view.frames) and (blockers := graph.blockers[rank]):
        op = blockers[0].op
        own = f"{other_waits.thread(process, op.call.thread)} waits in {op.call.name}{words.at(place(op.call.path))}"
        return words.is_(f"waiting{where}, while {own}")
    if any(event.kind == "exiting" for event in process.events):
        where += ", after the end of its program"
    if awaits_own_gpu(graph, rank):
        return words.is_(f"waiting for its GPU{where}, with no collective unfinished")
    if view.is_moving:
        return words.is_(f"running, last seen{where}")
    unchanged = ", unchanged between samples" if view.is_still else ""
    return words.is_(f"{'computing' if view.is_busy else 'idle'}{where}{unchanged}")


def _without_stack(say: Wording, process: Process) -> Predicate:
    if process.records_waits:
        return words.was("elsewhere, and no stack was taken")
    if process.lists_every_call and not process.records_completion and process.ops:
        return words.did(f"logged no call after {say.operation(process.ops[-1])}")
    last = next((place(op.call.path) for op in reversed(process.ops) if op.call.path), None)
    return words.did("had nothing unfinished" + (f" after a call{words.at(last)}" if last else ""))


def _is_in_own_code(process: Process | None) -> bool:
    frames = ThreadView(process).frames if process else ()
    return bool(frames) and not any(frameworks.owner(frame.file) for frame in frames)


def _fix_for_activity(graph: WaitGraph, rank: int) -> str:
    process = graph.processes[rank]
    if gil_holder(process) is not None:
        return "Find out why that call does not return. While it holds the GIL, nothing else in the rank runs."
    if ThreadView(process).is_in_loader:
        return "Look at what the dataset is reading. DataLoader(timeout=...) turns such a wait into an error."
    if awaits_own_gpu(graph, rank):
        return advice.stuck_kernel(process)
    return phases.stuck_advice(ThreadView(process).frames)
