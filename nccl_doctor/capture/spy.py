"""Python stacks of other processes, from py-spy."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from typing import NamedTuple

from .frames import RawFrame

TIMEOUT = 3.0
TRIES = 3  # A running thread can change its stack in mid-read.


class RawStack(NamedTuple):
    ident: int
    is_main: bool
    holds_gil: bool
    frames: list[RawFrame]


class SpyError(Exception):
    pass


def find() -> str | None:
    """py-spy is installed beside this Python, which need not be on PATH."""
    beside = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable)]
    return os.environ.get("NCCL_DOCTOR_PY_SPY") or shutil.which(
        "py-spy", path=os.pathsep.join([*beside, os.environ.get("PATH", "")])
    )


def dump(program: str | None, pid: int) -> list[RawStack]:
    """Never pauses the target: that could hang on a process in D state, and fails on a stopped one."""
    if program is None:
        raise SpyError("it is not installed")
    reason = ""
    for _ in range(TRIES):
        try:
            spy = subprocess.Popen(
                [program, "dump", "--nonblocking", "--json", "--pid", str(pid)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        except OSError as error:
            raise SpyError(error.strerror) from error
        try:
            output, errors = spy.communicate(timeout=TIMEOUT)
        except subprocess.TimeoutExpired as error:
            spy.kill()  # Not waited for: it may be in D state itself.
            raise SpyError("it timed out") from error
        try:
            return _parse(output, pid)
        except (ValueError, KeyError, TypeError):
            reason = errors.decode(errors="replace").strip().partition("\n")[0]
    raise SpyError(reason or "it gave no stacks")


def _parse(output: bytes, pid: int) -> list[RawStack]:
    return [
        RawStack(
            thread["thread_id"],
            thread["os_thread_id"] == pid or thread["thread_name"] == "MainThread",
            thread["owns_gil"],
            [(frame["filename"], frame["line"], frame["name"]) for frame in thread["frames"]],
        )
        for thread in json.loads(output)
        if thread["thread_name"] != "nccl-doctor"
    ]
