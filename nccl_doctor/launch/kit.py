"""Puts into a run directory all that a node needs: the probe, the agent and py-spy."""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from .. import rundir
from ..capture import spy
from ..probe.node import SETTINGS
from ..rundir import Request
from ..runfiles import PACKAGE, RunDir

PORTABLE = ("probe/*.py", "capture/*.py", "packets.py", "runfiles.py", "sources.py")
_SOURCE = Path(__file__).parents[1]


def furnish(run: RunDir, id: str) -> None:
    run.dumps.mkdir(0o700)
    run.probe.mkdir(0o700)
    shutil.copyfile(_SOURCE / "probe" / "sitecustomize.py", run.probe / "sitecustomize.py")
    package = run.probe / PACKAGE
    for folder in ("probe", "capture"):
        (package / folder).mkdir(parents=True)
    (package / "__init__.py").touch()
    for file in (file for pattern in PORTABLE for file in _SOURCE.glob(pattern)):
        shutil.copyfile(file, package / file.relative_to(_SOURCE))
    program = spy.find()
    if program is not None:
        _lend(program, run.spy)
    settings = {"run": id, "local": os.path.join(tempfile.gettempdir(), f"nccl-doctor-{id}"), "py_spy": program}
    (run.probe / SETTINGS).write_text(json.dumps(settings))
    rundir.write(run.request, Request(0, "glance", id))  # Last: other launchers take it to mean that all is there.


def _lend(program: str, path: Path) -> None:
    """For nodes and images that lack it. The launcher that closes the run removes it."""
    try:
        os.link(os.path.realpath(program), path)
    except OSError:
        with suppress(OSError):
            shutil.copyfile(program, path)
            path.chmod(0o700)
