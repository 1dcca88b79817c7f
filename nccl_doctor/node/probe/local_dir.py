"""Creates the private node-local directory that holds the probes' files, and starts the node agent that reads it."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import json
import mmap
import os
import subprocess
import sys
from collections.abc import Callable

from . import layout

# The only environment variables that are ever stored. They say which rank of which attempt a process is.
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
IDENTITY = (
    *RANK_VARIABLES, "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT", "OMPI_COMM_WORLD_SIZE",
    "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS",
)  # fmt: skip

SETTINGS = "settings.json"  # This file is in the same directory as the probe's sitecustomize.
ORIGINAL = "original"  # In a node's copy of the probe: a link to the directory that it was copied from.
AGENT_LOCK = "agent.lock"

_ONE_HEAP = {"MALLOC_ARENA_MAX": "1"}  # Otherwise each of the agent's sampling threads would grow its own malloc arena.
_PR_SET_PTRACER = 0x59616D61
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_HOME = os.path.dirname(_PACKAGE)  # The entry of PYTHONPATH that this process loaded the probe from.
_COPY = "probe"


def make_private_directory(path: str) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)
    os.close(_open_directory(path))


def open_local(path: str, flags: int) -> int:
    """An opener for files in the local directory.

    It checks the directory's owner every time, because once the agent has removed it, another user could recreate it.
    """
    folder, name = os.path.split(path)
    directory = _open_directory(folder)
    try:
        return os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=directory)
    finally:
        os.close(directory)


def map_file(path: str, size: int, flags: int = 0) -> memoryview:
    """Creates a file in the local directory, and maps it into memory."""
    descriptor = open_local(path, os.O_RDWR | os.O_CREAT | flags)
    try:
        # Reserve the space now. A write to a sparse mapping on a full disk would kill the rank with SIGBUS.
        os.posix_fallocate(descriptor, 0, size)
        return memoryview(mmap.mmap(descriptor, size))
    finally:
        os.close(descriptor)


def _open_directory(path: str) -> int:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    found = os.fstat(descriptor)
    if found.st_uid != os.geteuid() or found.st_mode & 0o077:
        os.close(descriptor)
        raise PermissionError(f"{path} is not a private directory of this user")
    return descriptor


def node_key() -> str:
    """An id shared by processes with the same host name, pid namespace and clock.

    It goes into the local directory's name, because several nodes may share one $TMPDIR.
    """
    parts = [os.uname().nodename]
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        parts.append(file.read())
    for space in ("pid", "time"):
        with contextlib.suppress(OSError):
            parts.append(os.readlink(f"/proc/self/ns/{space}"))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:10]


@functools.cache
def local_directory() -> str:
    """Creates this node's local directory. It is named after the launcher's, whose parent may not exist here."""
    given = os.environ.get(layout.LOCAL_VARIABLE, os.path.dirname(_HOME) if _is_copy() else None)
    if given is None:
        with open(os.path.join(_HOME, SETTINGS)) as file:
            given = str(json.load(file)["local"])
    parent, name = os.path.split(os.path.splitext(given)[0])
    for place in (parent, "/tmp", "/dev/shm"):
        path = os.path.join(place, f"{name}.{node_key()}")
        with contextlib.suppress(OSError):
            make_private_directory(path)
            _move_nccl_log(given, path)
            return path
    _move_nccl_log(given, None)
    raise OSError(f"no directory can be made in {parent}, /tmp or /dev/shm")


def _move_nccl_log(given: str, path: str | None) -> None:
    """Points the launcher's NCCL_DEBUG_FILE at this node's local directory, or turns NCCL's log off if there is none.

    If NCCL cannot create its log file, it writes the log to the job's console.
    """
    file = os.environ.get("NCCL_DEBUG_FILE", "")
    folder, name = os.path.split(file)
    if os.path.dirname(folder) != given.replace("%", "%%") or path == given:
        return
    if path is None:
        os.environ.pop("NCCL_DEBUG_FILE")
        os.environ.pop("NCCL_DEBUG", None)
    else:
        folder = os.path.join(path, os.path.basename(folder))
        make_private_directory(folder)
        os.environ["NCCL_DEBUG_FILE"] = os.path.join(folder.replace("%", "%%"), name)


def copy_of_probe(local: str) -> str:
    """Where the agent puts this node's copy of the probe.

    The name is random, so that another user who recreates a removed local directory cannot put code there.
    """
    link = os.path.join(local, _COPY)
    with contextlib.suppress(FileExistsError):
        os.symlink(f"{_COPY}-{os.urandom(8).hex()}", link)
    return os.path.join(local, os.readlink(link))


def _is_copy() -> bool:
    return os.path.basename(_HOME).startswith(f"{_COPY}-")


def original_probe() -> str:
    """The probe's directory in the run directory. This never touches that file system."""
    return os.readlink(os.path.join(_HOME, ORIGINAL)) if _is_copy() else _HOME


def hide_probe_from_children() -> Callable[[], None]:
    """Replaces the run directory's probe in PYTHONPATH with this node's copy, and returns a function that undoes that.

    Otherwise each child Python would load the probe from the run directory, and would hang if that file system hangs.
    """
    changes = {layout.SPAWNER_VARIABLE: str(os.getpid())}
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if _HOME in map(os.path.abspath, entries):
        copy = []
        with contextlib.suppress(OSError):
            os.close(_open_directory(local_directory()))
            copy = [copy_of_probe(local_directory())]
            _import_from(copy[0])
        kept = (new for old in entries for new in (copy if os.path.abspath(old) == _HOME else [old]))
        changes["PYTHONPATH"] = os.pathsep.join(kept)
    before = {name: os.environ.get(name, "") for name in changes}
    _change_variables(before, changes)
    return lambda: _change_variables(changes, before)


def _import_from(copy: str) -> None:
    """If the rank imports Ray or JAX from now on, the probe's modules for them come from the copy too."""
    path, folder = sys.modules[__package__].__path__, os.path.join(copy, os.path.basename(_PACKAGE), "probe")
    if folder not in path:
        path.insert(0, folder)


def _change_variables(old: dict[str, str], new: dict[str, str]) -> None:
    """A variable that the job has changed in the meantime is left alone."""
    for name, value in new.items():
        if os.environ.get(name, "") == old[name]:
            os.environ[name] = value
            if not value:
                del os.environ[name]


def spawner() -> int:
    """The pid of the rank that started this process, directly or not, after it had joined a world. Otherwise 0."""
    pid = os.environ.get(layout.SPAWNER_VARIABLE, "")
    return int(pid) if pid.isdecimal() and int(pid) != os.getpid() else 0


def may_become_rank() -> bool:
    is_spawned = "--multiprocessing-fork" in getattr(sys, "orig_argv", ())
    return any(name in os.environ for name in RANK_VARIABLES) or is_spawned


def spy_works(local: str) -> bool:
    return os.path.exists(os.path.join(local, layout.SPY_WORKS))


def portable_command(probe: str, module: str, *arguments: str) -> list[str]:
    """The command that runs an `agent` module from the run directory's copy, since this Python may lack nccl-doctor."""
    code = f"import sys; sys.path[0] = {probe!a}; from _nccl_doctor_probe.agent.{module} import main; main()"
    return [sys.executable, "-S", "-B", "-c", code, *arguments]


def ensure_agent(probe: str, local: str, *launcher: str) -> int | None:
    """Starts this node's agent unless it is already running. Returns its pid, if that is known."""
    lock = open_local(os.path.join(local, AGENT_LOCK), os.O_RDWR | os.O_CREAT)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(os.read(lock, 32) or 0) or None
        command = portable_command(probe, "main", os.path.dirname(probe), local, *launcher)
        unwanted = ("PYTHONPATH", "PYTHONSAFEPATH", *RANK_VARIABLES)
        # The agent inherits the lock and no other file descriptor. It is orphaned in its own session, so that it
        # neither keeps srun from exiting nor dies with torchrun.
        started = subprocess.run(
            ["/bin/sh", "-c", '"$@" >/dev/null 2>&1 & echo $!', "sh", *command],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            pass_fds=[lock],
            start_new_session=True,
            cwd="/",
            env={name: value for name, value in os.environ.items() if name not in unwanted} | _ONE_HEAP,
            check=True,
        )
        os.ftruncate(lock, 0)
        os.write(lock, started.stdout)
        return int(started.stdout)
    finally:
        os.close(lock)


def running_agent(local: str) -> int | None:
    with contextlib.suppress(OSError, ValueError), open(os.path.join(local, AGENT_LOCK), opener=open_local) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(lock.read())
    return None


def admit_agent(local: str) -> int | None:
    """Makes sure that an agent is running, and allows its py-spy to read this process despite Yama's ptrace policy."""
    pid = ensure_agent(original_probe(), local)
    if pid is not None:
        admit(pid)
    return pid


def admit(pid: int) -> None:
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (pid, 0, 0, 0)))
