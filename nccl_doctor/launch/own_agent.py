"""The agent that a launcher starts beside itself, so that NCCL's logs are collected from the start."""

import os
import secrets
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from ..capture.procs import is_running
from ..errors import DoctorError
from ..probe import layout
from ..probe.node import ensure_agent, make_private_directory, node_key
from ..runfiles import RunDir


class OwnAgent:
    def __init__(self, run: RunDir) -> None:
        self.local = Path(tempfile.gettempdir(), f"nccl-doctor-{secrets.token_hex(6)}.{node_key()}")
        try:
            make_private_directory(str(self.local))
            self.node = run.claim_node(os.uname().nodename)
            (self.local / layout.NODE_NAME).write_text(self.node.path.name)
            self.pid = ensure_agent(str(run.probe), str(self.local), str(os.getpid())) or 0
        except (OSError, subprocess.SubprocessError) as error:
            shutil.rmtree(self.local, ignore_errors=True)
            raise DoctorError(f"cannot start the node agent: {error}") from error

    def dismiss(self) -> None:
        """It saves the last deaths, and goes. Nothing of ours outlives the run."""
        with suppress(OSError):
            (self.local / layout.LEAVE).touch()
        deadline = time.monotonic() + 8
        while self.pid and is_running(self.pid) and time.monotonic() < deadline:
            time.sleep(0.01)
        self.pid = 0
        shutil.rmtree(self.local, ignore_errors=True)
