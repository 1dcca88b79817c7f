"""Copies into a run directory everything that a compute node needs: the probe, the node agent and py-spy."""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from ..node.agent import spy
from ..node.probe.local_dir import SETTINGS
from ..node.rundir_paths import PACKAGE, RunDir, private
from ..rundir import schema
from ..rundir.schema import Request

_SOURCE = Path(__file__).parents[1] / "node"


def install(run: RunDir, id: str) -> None:
    run.dumps.mkdir(0o700)
    package = run.probe / PACKAGE
    packages = sorted(package / file.parent.relative_to(_SOURCE) for file in _SOURCE.rglob("__init__.py"))
    for folder in (run.probe, *packages):
        folder.mkdir(0o700)
        (folder / "__pycache__").mkdir(0o700)  # Python would create it readable by every user.
    _write_private(run.probe / "sitecustomize.py", (_SOURCE / "probe" / "sitecustomize.py").read_bytes())
    for file in _SOURCE.rglob("*.py"):
        _write_private(package / file.relative_to(_SOURCE), file.read_bytes())
    program = spy.find()
    if program is not None:
        _link_or_copy(program, run.spy)
    settings = {"run": id, "local": os.path.join(tempfile.gettempdir(), f"nccl-doctor-{id}"), "py_spy": program}
    _write_private(run.probe / SETTINGS, json.dumps(settings).encode())
    # This file comes last: other launchers take it as the sign that the directory is complete.
    schema.write(run.request, Request(0, "glance", id))


def _write_private(path: Path, data: bytes) -> None:
    with open(path, "xb", opener=private) as file:
        file.write(data)


def _link_or_copy(program: str, path: Path) -> None:
    """Provides py-spy to nodes and images that lack it. The launcher removes the copy when the run ends."""
    try:
        os.link(os.path.realpath(program), path)
    except OSError:
        with suppress(OSError):
            shutil.copyfile(program, path)
            path.chmod(0o700)
