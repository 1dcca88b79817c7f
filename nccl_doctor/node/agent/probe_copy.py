"""Copies the probe to the node's local disk, from where the ranks' child processes load it."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from ..probe import local_dir
from ..rundir_paths import RunDir

_NOT_NEEDED = shutil.ignore_patterns("agent", "machine", "py-spy", "reached")


def make(run: RunDir, local: Path) -> None:
    """The copy appears whole or not at all. A child that starts without it runs unwatched."""
    copy, unfinished = local_dir.copy_of_probe(str(local)), local / f"copying-{os.getpid()}"
    if not os.path.exists(copy):
        shutil.copytree(run.probe, unfinished, ignore=_NOT_NEEDED)
        (unfinished / local_dir.ORIGINAL).symlink_to(run.probe)
        unfinished.rename(copy)
