"""Converts a verdict between a joined Job's numbers and the public form, where a rank has its own world's number."""

from collections.abc import Iterator

from msgspec.structs import replace

from ...model import Finding, Job, Verdict, by_world


def in_own_worlds(verdict: Verdict, job: Job) -> Verdict:
    """A finding or a position whose ranks are in several worlds becomes one for each world."""
    if not job.worlds:
        return verdict

    def own(ranks: list[int]) -> list[int]:
        return sorted({rank for found in by_world(job.worlds, ranks).values() for rank in found})

    return replace(
        verdict,
        culprits=own(verdict.culprits),
        suspects=own(verdict.suspects),
        sites=[
            replace(site, rank=rank, world=world)
            for site in verdict.sites
            for world, (rank,) in by_world(job.worlds, [site.rank]).items()
        ],
        positions=[
            replace(position, ranks=ranks, world=world)
            for position in verdict.positions
            for world, ranks in by_world(job.worlds, position.ranks).items()
        ],
        findings=[part for finding in verdict.findings for part in _per_world(finding, job)],
    )


def _per_world(finding: Finding, job: Job) -> Iterator[Finding]:
    culprits, suspects = by_world(job.worlds, finding.culprits), by_world(job.worlds, finding.suspects)
    for world in culprits | suspects or [None]:
        blame = finding.blame if world in culprits else "undecided"
        yield replace(
            finding, culprits=culprits.get(world, []), suspects=suspects.get(world, []), blame=blame, world=world
        )


def in_job(verdict: Verdict, job: Job) -> Verdict:
    """The reverse of `in_own_worlds`, for looking up a verdict's ranks in the wait-for graph."""
    if not job.worlds:
        return verdict

    def through(world: int | None, ranks: list[int]) -> list[int]:
        return [job.worlds[(world or 1) - 1].first + rank for rank in ranks]

    positions = [replace(row, ranks=through(row.world, row.ranks), world=None) for row in verdict.positions]
    return replace(
        verdict,
        culprits=sorted(rank for row in positions if row.role == "culprit" for rank in row.ranks),
        suspects=sorted(rank for row in positions if row.role == "suspect" for rank in row.ranks),
        sites=[replace(site, rank=through(site.world, [site.rank])[0], world=None) for site in verdict.sites],
        positions=positions,
        findings=[
            replace(one, culprits=through(one.world, one.culprits), suspects=through(one.world, one.suspects))
            for one in verdict.findings
        ],
    )
