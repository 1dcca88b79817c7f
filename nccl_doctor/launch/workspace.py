"""Makes the run directory, and puts the probe in it."""

import fcntl
import itertools
import json
import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

from .. import probe, rundir
from ..errors import DoctorError
from ..probe.node import AGENT_COMMAND
from ..rundir import FORMAT, Manifest, RunDir

DEFAULT_PARENT = Path("nccl-doctor-runs")


def create(path: Path | None) -> RunDir:
    try:
        run = RunDir((path or _fresh_default()).absolute())
        if os.pathsep in str(run.path):
            raise DoctorError(f"cannot use {run.path} as the run directory: PYTHONPATH cannot hold a '{os.pathsep}'")
        run.path.mkdir(0o700, parents=True, exist_ok=True)
        _claim(run)
        _set_aside_earlier_run(run)
        rundir.write(run.manifest, Manifest(FORMAT, "nccl-doctor"))
        for directory in (run.nodes, run.dumps, run.probe):
            directory.mkdir(0o700)
        source = Path(probe.__file__).parent
        shutil.copyfile(source / "sitecustomize.py", run.probe / "sitecustomize.py")
        (package := run.probe / "_nccl_doctor_probe").mkdir()
        for file in source.glob("*.py"):
            shutil.copyfile(file, package / file.name)
    except OSError as error:
        reason = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise DoctorError(f"cannot use {path or DEFAULT_PARENT} as the run directory: {reason}") from error
    return run


def agent_command(run: RunDir) -> list[str]:
    """How to start an agent, which is also left beside the probe for the first rank of any other node."""
    # Isolated from the job's PYTHONPATH and PYTHONHOME, with this process's own import path instead.
    path = [*map(os.path.abspath, filter(None, sys.path)), str(Path(probe.__file__).parents[2])]
    code = f"import sys; sys.path[:] = {path!a}; from nccl_doctor.capture.agent import main; main()"
    command = [sys.executable, "-I", "-c", code, str(run.path)]
    (run.probe / AGENT_COMMAND).write_text(json.dumps(command))
    return command


def _fresh_default() -> Path:
    DEFAULT_PARENT.mkdir(exist_ok=True)
    stamp = time.strftime("%Y-%m-%dT%H%M%S")
    for number in itertools.count(1):
        path = DEFAULT_PARENT / (stamp if number == 1 else f"{stamp}-{number}")
        with suppress(FileExistsError):
            path.mkdir(0o700)
            break
    return path


def _claim(run: RunDir) -> None:
    """Refuse a directory that a live run is using. The lock is a courtesy: a file system may have none."""
    descriptor = os.open(run.path, os.O_RDONLY)  # Held until this process ends.
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise DoctorError(f"another nccl-doctor is running in {run.path}") from error
    except OSError:
        pass


def _set_aside_earlier_run(run: RunDir) -> None:
    present = [part for part in run.parts() if os.path.lexists(part)]
    if not present:
        return
    if rundir.peek(run.manifest, Manifest) is None:
        raise DoctorError(f"cannot use {run.path} as the run directory: it has a {present[0].name} of its own")
    earlier = next(path for n in itertools.count(1) if not (path := run.path / "earlier" / str(n)).exists())
    earlier.mkdir(0o700, parents=True)
    for part in present:
        part.rename(earlier / part.name)
