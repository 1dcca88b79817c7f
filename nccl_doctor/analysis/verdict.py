"""Makes one verdict of the rules' detections. This is where their facts are put into words."""

from collections.abc import Sequence

from msgspec.structs import replace

from ..model import Certainty, Finding, Job, Kind, Pointer, Site, Verdict
from . import incomplete_record, words
from .detection import Detection, culprits_of
from .explain import citations, machines
from .explain.leads import leads
from .explain.positions import positions, sites_now
from .rules.ranks_not_visible import ranks_not_visible
from .waitgraph.graph import WaitGraph
from .wording import Wording, wording_for

# Of several findings, the main one has a culprit, and the earliest of these kinds.
PRECEDENCE: tuple[Kind, ...] = (
    "rank-died", "rank-frozen", "device-stall", "group-order", "uneven-steps", "p2p-mismatch",
    "collective-mismatch", "rendezvous", "missing-rank", "network", "inconclusive",
)  # fmt: skip


def verdict_of(graph: WaitGraph, found: Sequence[Detection], slow: Sequence[Detection] = ()) -> Verdict:
    """`slow` are the ranks that are missing too, but not yet for long enough to report them."""
    say = wording_for(graph)
    found = sorted(found, key=lambda one: (not (one.leads or one.culprits), PRECEDENCE.index(one.kind)))
    findings = [_finding(say, detection) for detection in found]
    culprits = culprits_of(found)
    also_missing = culprits_of(slow) - culprits
    suspects = ({rank for one in found for rank in one.suspects} | also_missing) - culprits
    main = findings[0]
    told = " ".join(f"{finding.summary} {finding.why}" for finding in findings)
    devices = [part for detection in found for part in detection.devices]
    sites = _sites(graph, found, [*sorted(culprits), *sorted(suspects)])
    verdict = Verdict(
        kind=main.kind,
        confidence=main.confidence,
        blame=_least_sure([finding.blame for finding in findings if finding.culprits]),
        summary=main.summary,
        culprits=sorted(culprits),
        suspects=sorted(suspects),
        hosts=_hosts(graph, found, culprits or suspects),
        cause=main.cause,
        sites=sites,
        why=main.why,
        fix=main.fix,
        positions=positions(say, culprits, suspects),
        findings=findings,
        notes=[*_notes(say, found, also_missing), *machines.notes(graph.job, devices, told)],
        warnings=machines.warnings(graph.job, devices),
        leads=_leads(say, found, has_line=bool(culprits and sites)),
    )
    return without_ranks(verdict, graph.job) if graph.job.provisional else verdict


def _leads(say: Wording, found: Sequence[Detection], *, has_line: bool) -> list[Pointer]:
    """Last lines help only with a stall whose place is not known, and harmless warnings only if no cause is."""
    cited = {line for detection in found for line in citations.of_detection(say.graph, detection)}
    is_stall = found[0].kind in ("missing-rank", "inconclusive")
    return leads(say, cited, with_last_lines=is_stall and not has_line, with_harmless=found[0].kind == "inconclusive")


def _least_sure(of_findings: list[Certainty]) -> Certainty:
    if not of_findings:
        return "undecided"
    return "likely" if "likely" in of_findings else "certain"


def without_ranks(verdict: Verdict, job: Job) -> Verdict:
    """For evidence that shows no ranks. The numbers that its processes were given must not get out."""
    note = "The evidence does not show which rank each process is."
    if not job.attached:
        note += " Put the rank in each file's name, as rank3.txt."
    findings = [replace(finding, culprits=[], suspects=[], blame="undecided") for finding in verdict.findings]
    notes = [*verdict.notes, note]
    return replace(
        verdict, culprits=[], suspects=[], blame="undecided", sites=[], positions=[], findings=findings, notes=notes
    )


def _finding(say: Wording, detection: Detection) -> Finding:
    text = detection.fact.describe(say)
    return Finding(
        detection.kind,
        detection.confidence,
        text.summary,
        culprits=sorted(detection.culprits),
        suspects=sorted(detection.suspects),
        cause=detection.cause,
        why=text.why,
        fix=text.fix,
        hosts=sorted(detection.hosts),
        evidence=citations.of_detection(say.graph, detection),
        rule=detection.rule,
        blame=detection.blame,
    )


def _hosts(graph: WaitGraph, found: Sequence[Detection], ranks: set[int]) -> list[str]:
    hosts = {graph.processes[rank].host for rank in ranks if rank in graph.processes}
    return sorted(hosts.union(*(detection.hosts for detection in found)) - {""})


def _sites(graph: WaitGraph, found: Sequence[Detection], ranks: list[int]) -> list[Site]:
    """Each line of a rank is listed once, in the role that comes first."""
    now = [site for rank in ranks if rank in graph.processes for site in sites_now(graph, rank)]
    first: dict[tuple[int, str, int], Site] = {}
    for site in (*now, *(site for detection in found for site in detection.sites)):
        first.setdefault((site.rank, site.file, site.line), site)
    return list(first.values())


def _notes(say: Wording, found: Sequence[Detection], also_missing: set[int]) -> list[str]:
    job, main = say.graph.job, found[0]
    notes = []
    if also_missing:
        notes.append(words.sentence(f"{say.verb(also_missing, 'is', 'are')} absent too, but may only be slow"))
    unseen = job.hidden.difference(*(node.ranks for node in job.silent_nodes))
    if unseen and job.outcome.peer and main.rule != ranks_not_visible.name:
        notes.append(
            f"This rests on part of the job: {say.ranks(unseen)} cannot be seen from here. For the whole verdict, run "
            "`nccl-doctor analyze` on the run directories of all nodes, or on their console logs."
        )
    in_reason = main.fact.reason if isinstance(main.fact, incomplete_record.Incomplete) else None
    notes += [caveat.note() for caveat in incomplete_record.caveats(job) if caveat != in_reason]
    return [*notes, *job.notes, *dict.fromkeys(caveat.note() for one in found for caveat in one.caveats)]
