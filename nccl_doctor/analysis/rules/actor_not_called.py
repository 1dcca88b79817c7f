from dataclasses import dataclass, replace

from ...model import Frame, Site
from ...model.actors import Actor, Caller
from .. import words
from ..detection import Detection, Text, sites
from ..explain import actors
from ..explain.absence import Absence
from ..waitgraph.graph import WaitGraph
from ..wording import Wording
from .base import Context, rule
from .missing_rank import missing_rank


@rule("actor-not-called")
def actor_not_called(ctx: Context) -> list[Detection]:
    """Ranks wait for a Ray actor that is running no method, because nothing has called it.

    The actor has no line to show, so the report gives the line at which the driver, or whichever process calls the
    actors, is waiting. The call may yet come, so this is never `proven`.

    Needs: the probe.

    Silent when: `missing-rank` would be, or an absent rank is running a method. Also when the actor has been called as
    often as the waiting ones, and has returned or raised: that is a `missing-rank`.

    Example:

        ray.get([worker.step.remote() for worker in workers[:-1]])  # step() calls all_reduce.

    Fix: call the method on every actor of the group, and only then wait for the results.
    """
    if not any(process.actor for process in ctx.graph.processes.values()):
        return []
    found = missing_rank(ctx)
    facts = [one.fact for one in found if isinstance(one.fact, Absence) and _is_uncalled(ctx.graph, one.fact)]
    if len(facts) < len(found):
        return []
    return [_detection(ctx.graph, one, fact) for one, fact in zip(found, facts, strict=True)]


def _waiter(graph: WaitGraph, absence: Absence) -> Actor | None:
    return actors.of(graph, min(absence.pending.waiting))


def _is_uncalled(graph: WaitGraph, absence: Absence) -> bool:
    waiter = _waiter(graph, absence)
    if waiter is None or waiter.is_trainer or absence.links:
        return False
    if absence.ranks.isdisjoint(graph.processes):
        return absence.before_init and len(waiter.unjoined) >= len(absence.ranks)
    return all(
        (actor := actors.of(graph, rank)) and actor.is_idle and not actors.has_returned(actor, waiter)
        for rank in absence.ranks
    )


def _detection(graph: WaitGraph, found: Detection, absence: Absence) -> Detection:
    waiter = _waiter(graph, absence)
    assert waiter is not None
    places = [site for rank in sorted(absence.ranks) for site in _callers_site(rank, waiter.caller)]
    return replace(found, fact=NotCalled(absence, waiter), cause="code", sites=places)


def _callers_site(rank: int, caller: Caller | None) -> list[Site]:
    if caller is None or not caller.line:
        return []
    return sites(rank, Frame(caller.file, caller.line, caller.function, source=caller.source), "now")


@dataclass(frozen=True)
class NotCalled:
    absence: Absence
    waiter: Actor

    def describe(self, say: Wording) -> Text:
        absence, method = self.absence, f"{self.waiter.method}()"
        operation = say.operation(absence.pending.op)
        waited = f"{say.ranks(absence.waiters)} waited {words.seconds(absence.seconds)} in {operation}, inside {method}"
        return Text(
            "Start-up is stuck" if absence.before_init else "Stall",
            f"{say.who_verb(absence.ranks, 'is', 'are')} running no method, while others wait in {operation}",
            words.sentences(waited, self._calls(say), actors.caller_is(self.waiter.caller)),
            f"Call {self.waiter.method}.remote() on every actor of the group first, and then wait for all of them in "
            "one ray.get(). If the call was made, look at what its arguments wait for.",
        )

    def _calls(self, say: Wording) -> str:
        method = self.waiter.method
        known = [actor for rank in sorted(self.absence.ranks) if (actor := actors.of(say.graph, rank))]
        if not known:
            return f"these actors are idle and have joined no world: {words.listed(self.waiter.unjoined, ', ')}"
        counts = (f"{actor.calls_of(method)} on actor {actor.name}" for actor in (self.waiter, *known))
        return f"calls of {method}() so far: {words.listed(counts, ', ')}"
