"""From paths to a verdict."""

import os
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from .analysis import assess_all
from .errors import DoctorError
from .evidence.attached import read_attached
from .evidence.files.inventory import Progress
from .evidence.gather import Candidate, gather
from .evidence.limits import MAX_RANKS
from .model import Attempt, Kind, Verdict
from .runfiles import RunDir

StrPath = str | os.PathLike[str]


def analyze(
    paths: StrPath | Iterable[StrPath],
    *,
    world_size: int | None = None,
    attempt: int | None = None,
    progress: Progress | None = None,
) -> Verdict:
    """The verdict on logs, dumps or a run directory, as `nccl-doctor analyze` gives it.

    Of several attempts it takes number `attempt`, counted from 1, or else the last that failed.
    Raises DoctorError if the paths hold no usable evidence.
    """
    given = [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
    if world_size is not None and not 1 <= world_size <= MAX_RANKS:
        raise DoctorError(f"the world size must be from 1 to {MAX_RANKS:,}, not {world_size}")
    candidates, notes = gather(given, world_size, progress)
    if attempt is not None and len(candidates) == 1:
        jobs = candidates[0].jobs()
        if 1 <= attempt <= max(job.attempt for job in jobs):
            restart = assess_all(jobs, attempt).verdict
            return replace(restart, notes=[*restart.notes, *notes])
    if attempt is not None and not 1 <= attempt <= len(candidates):
        names = "; ".join(f"{number}: {candidate.name}" for number, candidate in enumerate(candidates[:10], 1))
        raise DoctorError(f"there is no attempt {attempt}. The evidence holds {len(candidates)} ({names})")
    results = [_verdict(candidate) for candidate in candidates]
    chosen = _last_failed(results) if attempt is None else attempt - 1
    verdict = results[chosen]
    if isinstance(verdict, DoctorError):
        raise verdict
    listed = [
        Attempt(at + 1, candidates[at].name, *_gist(result), at == chosen)
        for at, result in enumerate(results if len(results) > 1 else [])
    ]
    return replace(verdict, notes=[*verdict.notes, *notes], attempts=listed or verdict.attempts)


def analyze_run(run: RunDir) -> Verdict:
    """On what `attach` has just stored, leaving out any earlier runs in that directory."""
    return assess_all(read_attached(run)).verdict


def _verdict(candidate: Candidate) -> Verdict | DoctorError:
    try:
        verdict = assess_all(candidate.jobs()).verdict
        is_tie = bool(verdict.suspects) and not verdict.culprits and verdict.cause == "code"
        jobs = candidate.in_depth(verdict.suspects) if is_tie and candidate.in_depth else None
        return verdict if jobs is None else assess_all(jobs).verdict
    except DoctorError as error:
        return error


def _last_failed(results: list[Verdict | DoctorError]) -> int:
    def weight(at: int) -> tuple[bool, bool, int]:
        result = results[at]
        usable = isinstance(result, Verdict)
        return usable, isinstance(result, Verdict) and bool(result.findings), at

    return max(range(len(results)), key=weight)


def _gist(result: Verdict | DoctorError) -> tuple[Kind, str]:
    return ("inconclusive", f"Not read: {result}") if isinstance(result, DoctorError) else (result.kind, result.summary)
