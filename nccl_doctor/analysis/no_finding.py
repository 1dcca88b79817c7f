"""The verdict when no rule has anything to report: `healthy`, or `inconclusive` if nothing shows that either."""

from msgspec.structs import replace

from ..model import Verdict
from . import incomplete_record, silent_mismatch, words
from .explain import machines
from .explain.advice import more_evidence
from .explain.leads import leads
from .explain.positions import positions
from .queries import ras
from .queries.crashes import workers_were_dismissed
from .verdict import without_ranks
from .waitgraph.graph import WaitGraph
from .waitgraph.rank_status import RankState, exit_status
from .wording import Wording, wording_for


def verdict(graph: WaitGraph) -> Verdict:
    say = wording_for(graph)
    found = _of_run(say) if graph.job.tracks_processes else _of_other_evidence(say)
    found = replace(found, leads=leads(say, (), with_last_lines=found.kind != "healthy", with_harmless=True))
    found = replace(found, warnings=[*found.warnings, *machines.warnings(graph.job)])
    if found.kind != "healthy" or not graph.job.tracks_processes:
        found = replace(found, notes=[*found.notes, *machines.notes(graph.job)])
    return without_ranks(found, graph.job) if graph.job.provisional else found


def _healthy(summary: str, notes: list[str]) -> Verdict:
    return Verdict(kind="healthy", confidence="likely", summary=summary, notes=notes)


RUNNING = _healthy("No stall: the job is running.", [])


def _of_run(say: Wording) -> Verdict:
    graph, job, outcome = say.graph, say.graph.job, say.graph.job.outcome
    notes = [*(caveat.note() for caveat in incomplete_record.unknowns(job)), *job.notes]
    if not job.processes and outcome.state != "running" and not job.lost_evidence:
        notes.append(
            "No process of the job called torch.distributed.init_process_group or jax.distributed.initialize, "
            "so no rank was watched."
        )
    if job.lost_evidence:
        summary = "Part of the evidence is lost, and what is left shows no fault."
        fix = "Copy the whole run directory, with every node's folder. Its verdict.json has the verdict of the time."
        return Verdict(kind="inconclusive", confidence="unknown", summary=summary, fix=fix, notes=notes)
    if outcome.abandoned:
        summary = "The record ends while the job was still running, before any stall showed."
        return Verdict(kind="inconclusive", confidence="unknown", summary=summary, notes=notes)
    if outcome.state == "running" and outcome.final and outcome.reported:
        summary = "The job was stalled when the record ended, and no rank stands out as the cause."
        table = positions(say, set(), set())
        return Verdict(kind="inconclusive", confidence="unknown", summary=summary, positions=table, notes=notes)
    if outcome.state == "running":
        return replace(RUNNING, notes=notes)
    failed = [rank for rank in graph.statuses if graph.state(rank) not in (RankState.FINISHED, RankState.ALIVE)]
    if outcome.state == "exited" and not outcome.status and (not failed or workers_were_dismissed(graph)):
        return _finished(say, notes)
    return _ended_early(say, failed, notes)


def _finished(say: Wording, notes: list[str]) -> Verdict:
    job = say.graph.job
    if job.hidden:
        notes.append(words.sentence(f"{say.ranks(job.hidden)} could not be seen from here"))
    if alive := say.graph.ranks_in(RankState.ALIVE):
        notes.append(words.sentence(f"{say.ranks(alive)} outlived the command"))
    warnings = [] if incomplete_record.misses_calls(job) else silent_mismatch.warnings(say)
    summary = "The job finished, but its ranks' calls disagreed." if warnings else "Healthy: the job finished."
    return Verdict(kind="healthy", confidence="likely", summary=summary, notes=notes, warnings=warnings)


def _ended_early(say: Wording, failed: list[int], notes: list[str]) -> Verdict:
    graph, outcome = say.graph, say.graph.job.outcome
    summary = "The job was interrupted before any stall showed."
    if outcome.state == "exited" and not graph.was_cancelled:
        ended = words.ending(outcome.status).one if outcome.status else "ended"
        summary = f"The job {ended}, and no rank stands out as the cause."
    return Verdict(
        kind="inconclusive",
        confidence="unknown",
        summary=summary,
        why=words.sentences(words.listed(say.clauses({rank: _ending(graph, rank) for rank in failed}))),
        positions=positions(say, set(), set()),
        notes=list(dict.fromkeys([*(caveat.note() for caveat in incomplete_record.caveats(graph.job)), *notes])),
    )


def _ending(graph: WaitGraph, rank: int) -> words.Predicate:
    error = graph.statuses[rank].error
    return words.did(f"raised {words.error(error)}") if error else words.ending(exit_status(graph.processes[rank]))


def _of_other_evidence(say: Wording) -> Verdict:
    graph, job, notes = say.graph, say.graph.job, list(say.graph.job.notes)
    if job.compares_samples:
        return _healthy("Healthy: the job moved between the samples, and no rank stayed waiting.", notes)
    if job.outcome.state == "exited" and any(process.records_completion for process in job.processes):
        limit = "A dump does not show a rank that waits in its first call on a group, or outside torch.distributed."
        return _healthy("Healthy: no rank's dump holds unfinished work.", [*notes, limit])
    if job.outcome.state == "exited":
        return _healthy("Healthy: the job finished.", notes)
    if ras.is_advancing(graph):
        return _healthy("Healthy: every rank launched more collectives between the RAS reports.", notes)
    has_error = bool(job.reports) or any(lead.kind in ("error", "thread", "survived") for lead in job.leads)
    missing = "timeout or crash" if has_error else "fault"
    return Verdict(
        kind="inconclusive",
        confidence="unknown",
        summary=f"The evidence shows no {missing}, and does not show that the job finished.",
        fix=more_evidence(graph),
        positions=positions(say, set(), set()) if any(p.ops or p.samples for p in job.processes) else [],
        notes=notes,
    )
