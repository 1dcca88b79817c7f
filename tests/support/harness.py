"""Runs real jobs under the real command line, and makes sure that they leave no process behind."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
SCENARIOS = ROOT / "scenarios"
DOCTOR = [sys.executable, "-m", "nccl_doctor"]
NO_PTRACE = [sys.executable, str(Path(__file__).with_name("no_ptrace.py"))]
LIMIT = 150  # Seconds that any wait may take. Only a failing test reaches this.
ENDS_IF_PROVEN = ("--stall-after", "4", "--kill-after", "0", "--kill-on", "proven")


def torchrun(ranks, script, *options, python=sys.executable):
    launch = ["--nproc-per-node", str(ranks), "--standalone", "--local-addr", "127.0.0.1", *options]
    return [python, "-m", "torch.distributed.run", *launch, str(script)]


def forked(ranks, script, *arguments, python=sys.executable):
    """A command that forks the ranks from one parent, so that torch is imported once and not in every rank."""
    return [python, str(Path(__file__).with_name("fork_ranks.py")), str(ranks), str(script), *arguments]


def tampered(statement):
    """A `prefix` that runs this statement in the launcher first."""
    return [sys.executable, "-c", f"{statement}; import sys, nccl_doctor.cli as c; del sys.argv[1:4]; c.main()"]


def write_script(directory, body, imports="from common import finish, pause, start"):
    path = directory / "train.py"
    preamble = f"import os, signal, sys, time\nimport torch\nimport torch.distributed as dist\n{imports}\n"
    path.write_text(preamble + textwrap.dedent(body))
    return path


def wait_for(condition, what="the condition"):
    deadline = time.monotonic() + LIMIT
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def analyze(*arguments):
    return subprocess.run([*DOCTOR, "analyze", *map(str, arguments)], capture_output=True, text=True, timeout=LIMIT)


class Run:
    def __init__(self, directory, command, flags=(), env=None, prefix=(), **options):
        """Starts the command under `nccl-doctor run` with these flags or, if `flags` is None, by itself."""
        self.dir = directory / "run"
        self._mark = uuid.uuid4().hex
        self._resume = directory / "resume"
        self._out, self._err = directory / "stdout", directory / "stderr"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("NCCL_", "TORCH_"))}
        environment = {
            **inherited,
            "DOCTOR_TEST_RUN": self._mark,
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": str(SCENARIOS),
            "SCENARIO_RESUME": str(self._resume),
            **(env or {}),
        }
        if flags is not None:
            command = [*prefix, *DOCTOR, "run", "--run-dir", str(self.dir), *flags, "--", *command]
        with open(self._out, "wb") as out, open(self._err, "wb") as err:
            self.process = subprocess.Popen(
                command,
                env=environment,
                cwd=directory,
                start_new_session=True,
                # A test runner in the background of a shell has SIGINT ignored, and that is inherited.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
                **{"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **options},
            )

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    @property
    def verdict(self):
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.dir / "verdict.json").read_text())

    def wait(self):
        return self.process.wait(LIMIT)

    def until(self, condition, what="the condition"):
        """Wait for something that must happen while the job still runs."""

        def check():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, f"the run ended before {what}:\n{self.stderr}"
            return result

        return wait_for(check, what)

    def until_verdict(self, accept=lambda verdict: True):
        return self.until(lambda: (verdict := self.verdict) and accept(verdict) and verdict, "a verdict")

    def resume(self):
        self._resume.touch()

    def processes(self):
        """Every live process that this run started, wherever it has been reparented to."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("DOCTOR_TEST_RUN") == self._mark:
                    found.append(process)
        return found

    def clean_up(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()
