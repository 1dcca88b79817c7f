"""From paths to a verdict."""

import os
from collections.abc import Iterable
from pathlib import Path

from .analysis import assess_all
from .errors import DoctorError
from .evidence.run_directory import read_run
from .model import Verdict
from .rundir import RunDir

StrPath = str | os.PathLike[str]


def analyze(paths: StrPath | Iterable[StrPath]) -> Verdict:
    """The verdict on a run directory, as `nccl-doctor analyze` gives it.

    Raises DoctorError if the paths hold no usable evidence.
    """
    given = [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
    runs = {run.resolve() for run in map(_find_run, given)}
    if len(runs) != 1:
        raise DoctorError(f"give exactly one run directory, not {len(runs)}")
    return assess_all(read_run(RunDir(_find_run(given[0])))).verdict


def _find_run(path: Path) -> Path:
    try:
        path.stat()
        if RunDir(path).manifest.exists():
            return path
        if path.is_file() and RunDir(path.parent).manifest.exists():
            return path.parent
        inside = sorted(child for child in path.glob("*") if RunDir(child).manifest.exists())
    except OSError as error:
        raise DoctorError(f"cannot read {path}: {error.strerror}") from error
    if len(inside) == 1:
        return inside[0]
    if inside:
        raise DoctorError(f"{path} holds {len(inside)} runs. Name one, such as {inside[-1]}")
    raise DoctorError(f"{path} is not a run directory: it has no run.json. `nccl-doctor run` makes one.")
