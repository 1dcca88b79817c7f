"""Runs every script in scenarios/ that needs only torch, and compares the verdict with the one in its docstring."""

import ast
import functools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .harness import SCENARIOS, analyze, forked, torchrun

# These depend on how torchrun starts ranks or ends them. On gloo the others are forked, which is much faster.
NEED_TORCHRUN = {"crash", "killed_rank", "never_joins", "uneven_batches", "different_shape", "stopped_rank"}


def expected(script):
    return dict(re.findall(r"^(\w+): (.*)$", ast.get_docstring(ast.parse(script.read_text())), re.MULTILINE))


def ranks_in(text):
    return [int(rank) for rank in text.split()]


@functools.cache
def gpus():
    if shutil.which("nvidia-smi") is None:
        return 0
    code = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)


SCRIPTS = sorted(script for script in SCENARIOS.glob("*.py") if "kind" in expected(script))
FAULTY = [script for script in SCRIPTS if expected(script)["kind"] != "healthy"]
HEALTHY = [script for script in SCRIPTS if expected(script)["kind"] == "healthy"]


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
    want = expected(script)
    # An absent rank is reported only after --stall-after. Everything else runs on the default.
    patience = ["--stall-after", "5"] if want["kind"] in ("missing-rank", "rank-frozen", "rendezvous") else []
    run = launch(script, *([] if want.get("flags") == "none" else [*patience, "--kill-after", "0"]))
    status = run.wait()

    verdict = run.verdict
    assert (verdict["kind"], verdict["culprits"], verdict["suspects"]) == (
        want["kind"],
        ranks_in(want.get("culprits", "")),
        ranks_in(want.get("suspects", "")),
    ), run.stderr
    assert verdict["confidence"] == ("likely" if patience else "proven")
    lines = [Path(site["file"]).read_text().splitlines()[site["line"] - 1].strip() for site in verdict["sites"]]
    assert want["at"] in lines
    assert {site["rank"] for site in verdict["sites"]} == {*verdict["culprits"], *verdict["suspects"]}
    assert want.get("says", "") in verdict["summary"] + verdict["why"] + verdict["fix"]
    assert want.get("phase", "") in verdict["sites"][0]["phase"]
    assert want.get("phase", "") in run.stderr
    assert verdict["fix"]
    assert verdict["summary"] in run.stderr
    assert status != 0
    assert run.processes() == []

    later = analyze(run.dir, "--json")
    assert (later.returncode, json.loads(later.stdout)) == (1, verdict)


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


@pytest.mark.parametrize("script", [s for s in FAULTY if "twin" in expected(s)], ids=lambda script: script.stem)
def test_the_fixed_twin_runs_to_its_end_without_a_word(script, launch):
    run = launch(script, "--kill-after", "0", arguments=expected(script)["twin"].split())
    assert run.wait() == 0, run.stderr
    assert (run.verdict["kind"], run.verdict["warnings"]) == ("healthy", [])
    assert "nccl-doctor" not in run.stderr
