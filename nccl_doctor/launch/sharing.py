"""Tests whether the nodes of a job share a directory.

Each task of one Slurm job step writes a file into the directory, and then looks for the other tasks' files.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from ..model import name_hosts

WAIT_FOR_TASKS = 15.0
_NETWORKED = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs", "cifs", "smb", "fuse.", "gfs2", "ocfs2")
_TEST = "`srun --nodes 2 --ntasks-per-node 1 nccl-doctor check` tests it."


def shared_directory(directory: Path, environment: Mapping[str, str], linked: bool = False) -> tuple[bool | None, str]:
    """Whether the directory will work, and a sentence that says why. The answer is None if one node cannot tell."""
    directory = directory.absolute()
    place = next(path for path in (directory, *directory.parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=place).close()
    except OSError as error:
        return False, f"{directory} cannot be written to ({error.strerror}). Give --run-dir elsewhere."
    if linked:
        return True, f"{directory} is writable. With NCCL_DOCTOR_LINK, the nodes need not share it."
    nodes = environment.get("SLURM_STEP_NUM_NODES", "")
    if not nodes.isdecimal() or int(nodes) < 2:
        kind = _file_system(place)
        if kind.startswith(_NETWORKED):
            return True, f"{directory} is writable, and on a network file system ({kind})."
        return None, f"{directory} is writable. A job of several nodes needs it shared, and it is on {kind}. {_TEST}"
    step = f"{environment.get('SLURM_JOB_ID')}.{environment.get('SLURM_STEP_ID')}"
    tasks = int(environment.get("SLURM_STEP_NUM_TASKS", nodes))
    hosts = _exchange_files(place / f".nccl-doctor-check-{step}", environment.get("SLURM_PROCID", "0"), tasks)
    if len(hosts) >= int(nodes):
        return True, f"{directory} is shared by all {nodes} nodes."
    return False, (
        f"{directory} is not shared: of {nodes} nodes, only {name_hosts(hosts)} wrote to it. Give --run-dir on a "
        "shared file system. Or start `srun nccl-doctor run -- COMMAND`, and either set NCCL_DOCTOR_LINK or "
        "`analyze` the nodes' logs together."
    )


def _exchange_files(folder: Path, task: str, tasks: int) -> set[str]:
    """Returns the hosts whose files appeared. The last task to finish looking removes the folder."""
    host = os.uname().nodename
    hosts = {host}
    with suppress(OSError):
        folder.mkdir(0o700, exist_ok=True)
        (folder / f"{task}@{host}").touch()
        deadline = time.monotonic() + WAIT_FOR_TASKS
        while (
            len(arrived := [name for name in os.listdir(folder) if "@" in name]) < tasks and time.monotonic() < deadline
        ):
            time.sleep(0.2)
        hosts |= {name.partition("@")[2] for name in arrived}
        (folder / task).touch()
        if sum("@" not in name for name in os.listdir(folder)) >= len(arrived):
            shutil.rmtree(folder, ignore_errors=True)
    return hosts


def _file_system(path: Path) -> str:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(mount.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else "an unknown file system"
