"""Runs every script in scenarios/ that needs only torch, and compares the verdict with the one in its docstring."""

import functools
import json
import shutil
import subprocess
import sys

import pytest

from .expectations import FAULTY, HEALTHY, NEED_TORCHRUN, TWINNED, assert_fault_is_named, expected, flags_for, ranks_in
from .harness import analyze, forked, torchrun


@functools.cache
def gpus():
    if shutil.which("nvidia-smi") is None:
        return 0
    code = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)


@pytest.fixture(params=["gloo", "nccl"])
def launch(request, doctor):
    def start(script, *flags, arguments=()):
        ranks = int(expected(script).get("ranks", 4))
        if request.param == "nccl":
            if gpus() < ranks:
                pytest.skip(f"NCCL needs {ranks} GPUs")
            return doctor([*torchrun(ranks, script), *arguments], *flags)
        launcher = torchrun if script.stem in NEED_TORCHRUN else forked
        return doctor([*launcher(ranks, script), *arguments], *flags, env={"CUDA_VISIBLE_DEVICES": ""})

    return start


@pytest.mark.parametrize("script", FAULTY, ids=lambda script: script.stem)
def test_the_fault_is_named(script, launch):
    run = launch(script, *flags_for(script))
    assert_fault_is_named(script, run)

    later = analyze(run.dir, "--json")
    assert (later.returncode, json.loads(later.stdout)) == (1, run.verdict)


@pytest.mark.parametrize("script", HEALTHY, ids=lambda script: script.stem)
def test_a_slow_rank_is_never_a_proven_hang_and_the_report_is_withdrawn(script, launch):
    run = launch(script, "--stall-after", "3", "--kill-after", "0", "--kill-on", "proven")
    slow = ranks_in(expected(script)["slow"])
    during = run.until_verdict(lambda verdict: verdict["culprits"] == slow)
    assert (during["confidence"], during["suspects"]) == ("likely", [])
    assert "may only be slow" in during["summary"]

    run.resume()
    assert run.wait() == 0, run.stderr
    assert (run.verdict["kind"], run.verdict["culprits"]) == ("healthy", [])
    assert "withdrawn" in run.stderr
    assert run.processes() == []
    assert analyze(run.dir).returncode == 0


@pytest.mark.parametrize("script", TWINNED, ids=lambda script: script.stem)
def test_the_fixed_twin_runs_to_its_end_without_a_word(script, launch):
    run = launch(script, "--kill-after", "0", arguments=expected(script)["twin"].split())
    assert run.wait() == 0, run.stderr
    assert (run.verdict["kind"], run.verdict["warnings"]) == ("healthy", [])
    assert "nccl-doctor" not in run.stderr
