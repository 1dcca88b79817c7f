"""One command can start several worlds, in turn or at once. This chooses the ones to report on."""

from collections.abc import Callable

from msgspec.structs import replace

from ..model import Assessment, Attempt, Job
from .engine import assess_graph
from .explain.worlds import summaries
from .stragglers import with_timing
from .waitgraph.graph import WaitGraph
from .wording import Wording
from .worlds.join import join
from .worlds.meetings import Meeting, meetings
from .worlds.numbering import in_own_worlds
from .worlds.together import Together, has_failed, is_living

_Examined = tuple[Assessment, WaitGraph]


def assess_all(jobs: list[Job], attempt: int | None = None) -> Assessment:
    return examine(jobs, attempt)[0]


def examine(jobs: list[Job], attempt: int | None = None) -> _Examined:
    """The assessment of the worlds that show the clearest fault, and their graph. `jobs` are oldest first.

    `attempt` limits the choice to one of torchrun's attempts, counted from 1.
    """
    attempts = [[job for job in jobs if job.attempt == n] for n in sorted({job.attempt for job in jobs} - {0})]
    for job in (job for earlier in attempts[:-1] for job in earlier):
        job.outcome = replace(job.outcome, state="exited", status=1)
    met = meetings(jobs)
    found, graph = _clearest(_of_attempt(attempts[attempt - 1], met) if attempt else _current(jobs, met), met)
    verdict = replace(in_own_worlds(found.verdict, graph.job), worlds=summaries(Wording(graph)))
    verdict = with_timing(verdict, jobs[-1].outcome.timing if attempt in (None, len(attempts)) else None)
    for number, worlds in enumerate(attempts if graph.job.attempt else (), 1):
        is_chosen = number == graph.job.attempt
        own = verdict if is_chosen else _clearest(_of_attempt(worlds, met), met)[0].verdict
        listed = Attempt(number, f"torchrun's start {number}", own.kind, own.summary, is_chosen)
        verdict = replace(verdict, attempts=[*verdict.attempts, listed])
    return replace(found, verdict=verdict, deserted=not graph.job.processes and has_failed(jobs[-1])), graph


def _clearest(candidates: list[list[Job]], met: list[Meeting]) -> _Examined:
    """Each candidate is a set of worlds that is judged as one. In a tie, the first wins."""
    graphs = (WaitGraph(join(worlds, met)) for worlds in candidates)
    examined = [(assess_graph(graph), graph) for graph in graphs]
    found, graph = min(examined, key=lambda pair: _clearest_first(pair[0]))
    due_in = min((one.due_in for one, _ in examined if one.due_in is not None), default=None)
    return replace(found, due_in=due_in), graph


def _clearest_first(found: Assessment) -> tuple[bool, ...]:
    return found.verdict.kind == "healthy", found.silent, found.verdict.kind == "inconclusive"


def _current(jobs: list[Job], met: list[Meeting]) -> list[list[Job]]:
    """A failed attempt no longer counts once a later one runs, finishes well, or is interrupted."""
    last = jobs[-1]
    outcome, latest = last.outcome, max(job.attempt for job in jobs)
    if outcome.state == "exited" and outcome.status == 0:  # A helper process may have had a small world of its own.
        return [Together(jobs, met).after_success(max(reversed(jobs), key=lambda job: job.world_size))]
    current = [job for job in jobs if job.attempt in (0, latest)]
    if outcome.state == "exited":
        return _first_then_each(Together(current, met).at_the_end(), jobs)
    return _of_attempt(current, met) or [[Job(0, [], outcome=outcome, gatherings=last.gatherings, hosts=last.hosts)]]


def _of_attempt(jobs: list[Job], met: list[Meeting]) -> list[list[Job]]:
    together = Together(jobs, met)
    if jobs[-1].outcome.state != "running":
        return _first_then_each(together.at_the_end(), jobs)
    return _first_then_each(together.while_running(), jobs, is_living)


def _first_then_each(
    together: list[Job], jobs: list[Job], counts: Callable[[Job], bool] = lambda _: True
) -> list[list[Job]]:
    """The worlds that run together, and then each other world by itself, the latest first."""
    chosen = set(together)
    return [together] * bool(together) + [[job] for job in reversed(jobs) if job not in chosen and counts(job)]
