"""Drives slurm-lab: a login node and compute nodes that share one directory."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil

from tests.support.harness import LIMIT, ROOT, SCENARIOS, wait_for

SLURM_LAB = str(Path(__file__).with_name("slurm-lab"))
TWO_BY_TWO = ["srun", "--nodes=2", "--ntasks=4", "--ntasks-per-node=2"]
ONE_PER_NODE = ["srun", "--nodes=2", "--ntasks-per-node=1"]
KILL = ["--kill-after", "0"]
SOON = ["--stall-after", "5"]

TRAINS = """
    rank, _ = start()
    for step in range(10**9):
        dist.all_reduce(torch.ones(1))
        if step == 3:
            print("training", flush=True)
        time.sleep(0.05)
"""


def torchrun(script, *options, ranks=2, endpoint="node1:29400"):
    meet = ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", "--rdzv-id=lab"]
    return ["torchrun", "--nnodes=2", f"--nproc-per-node={ranks}", *meet, *options, str(script)]


def static_torchrun(script, node, ranks=2):
    meet = [f"--node-rank={node}", "--master-addr=node1", "--master-port=29400"]
    return ["torchrun", "--nnodes", "2", "--nproc-per-node", str(ranks), *meet, str(script)]


def read_verdict(run):
    with contextlib.suppress(FileNotFoundError):
        return json.loads((run / "verdict.json").read_text())


def gist(verdict):
    return verdict["kind"], verdict["culprits"], verdict["suspects"], verdict["hosts"]


def sources(verdict):
    return [site["source"] for site in verdict["sites"]]


class Started:
    """A command on one of the lab's hosts, with its stdout and stderr in one file."""

    def __init__(self, process, log):
        self.process = process
        self.log = log

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait(self):
        try:
            return self.process.wait(LIMIT)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"it did not end:\n{self.output}") from None

    def until(self, condition, what="the condition"):
        def check():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, f"it ended before {what}:\n{self.output}"
            return result

        return wait_for(check, what)

    def until_said(self, text, times=1):
        self.until(lambda: self.output.count(text) >= times, repr(text))


class Lab:
    def __init__(self, shared):
        self.shared = shared
        self.run = shared / "run"
        self._dir = shared / "lab"
        self._mark = uuid.uuid4().hex
        self._started = []
        self.environment = {
            **{name: value for name, value in os.environ.items() if name in ("HOME", "LANG")},
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "SLURM_LAB_SHARE": f"{ROOT}:{sys.prefix}:{sys.base_prefix}",
            "DOCTOR_TEST_RUN": self._mark,
            "GLOO_SOCKET_IFNAME": "eth0",
            "MASTER_ADDR": "node1",
            "MASTER_PORT": "29500",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONPATH": str(SCENARIOS),
            "SCENARIO_RESUME": str(shared / "resume"),
        }

    def do(self, action, *arguments):
        command = [SLURM_LAB, action, str(self._dir), *arguments]
        done = subprocess.run(command, cwd=self.shared, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, *command, on="login", env=None):
        log = self.shared / f"console-{len(self._started)}-{on}.log"
        with open(log, "wb") as file:
            process = subprocess.Popen(
                [SLURM_LAB, "on", str(self._dir), on, *map(str, command)],
                cwd=self.shared,
                env=self.environment | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self._started.append(Started(process, log))
        return self._started[-1]

    def doctor(self, flags, *command, **options):
        return self.start("nccl-doctor", "run", "--run-dir", self.run, *flags, "--", *command, **options)

    def sbatch(self, body, *options):
        script = self.shared / "job.sbatch"
        script.write_text(f"#!/bin/bash\n{body}\n")
        return self.do("exec", "sbatch", "--parsable", "--nodes=2", *options, str(script)).strip()

    def batch_output(self, job):
        path = self.shared / f"slurm-{job}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def jobs(self):
        return self.do("exec", "squeue", "--noheader", "--format=%i").split()

    def add_name(self, name, address):
        with open(self._dir / "etc" / "hosts", "a") as hosts:
            print(address, name, file=hosts)

    def private_tmp(self, node):
        return self._dir / node / "tmp"

    @property
    def verdict(self):
        return read_verdict(self.run)

    def processes(self):
        """Every live process that came of this test's commands, on any of the hosts."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_ours = process.environ().get("DOCTOR_TEST_RUN") == self._mark
                if is_ours and "_boot" not in process.cmdline() and process.cmdline() != ["sleep", "infinity"]:
                    found.append(process)
        return found

    def wait_until_idle(self):
        wait_for(lambda: not self.jobs(), "the allocation to be freed")
        wait_for(lambda: not self.processes(), "every process to end")
        assert list(self._dir.glob("node*/tmp/nccl-doctor-*")) == []

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.do("down")
        for started in self._started:
            started.process.wait()
