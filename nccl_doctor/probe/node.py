"""The node-local directory, and the one agent that reads it."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import stat
import subprocess

# The only variables that are ever stored: those that say which rank of which attempt a process is.
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
IDENTITY = (*RANK_VARIABLES, "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT")

AGENT_COMMAND = "agent.json"  # Beside the probe's sitecustomize.
AGENT_LOCK = "agent.lock"

_PR_SET_PTRACER = 0x59616D61


def make_private_directory(path: str) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)
    found = os.lstat(path)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise PermissionError(f"{path} is not a private directory of this user")


def ensure_agent(local: str, command: list[str]) -> int | None:
    """Start this node's agent unless it is running, and return its pid where that is known."""
    lock = os.open(os.path.join(local, AGENT_LOCK), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(os.read(lock, 32) or 0) or None
        # The agent inherits the lock and nothing else. Orphaned in a session of its own, it neither
        # holds srun open nor dies with torchrun.
        started = subprocess.run(
            ["/bin/sh", "-c", '"$@" >/dev/null 2>&1 & echo $!', "sh", *command],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            pass_fds=[lock],
            start_new_session=True,
            cwd="/",
            check=True,
        )
        os.ftruncate(lock, 0)
        os.write(lock, started.stdout)
        return int(started.stdout)
    finally:
        os.close(lock)


def admit_agent(local: str) -> None:
    """Make sure of an agent, and let its py-spy read this process under Yama's usual policy."""
    with open(os.path.join(os.path.dirname(os.path.dirname(__file__)), AGENT_COMMAND)) as file:
        pid = ensure_agent(local, [*json.load(file), local])
    if pid is not None:
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (pid, 0, 0, 0)))
