"""Transformers' Trainer and torchtitan on NCCL. Their imports are slow, so they run on the newest torch only."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.frameworks import GENERATE, KILL, OFFLINE, assert_generates_alone, assert_healthy, named, position
from tests.support.harness import SCENARIOS
from tests.system.nccl.stacks import STACKS

TORCHTITAN = SCENARIOS / "torchtitan_debug_model.py"
PACKAGES = Path(sys.prefix, "trainers")
# The lab does not run Triton's kernels.
ENVIRONMENT = {**OFFLINE, "PYTHONPATH": f"{SCENARIOS}{os.pathsep}{PACKAGES}", "TORCH_COMPILE_DISABLE": "1"}


@pytest.fixture
def stack():
    if not STACKS[-1].is_lab:
        pytest.skip("Transformers and torchtitan are installed only for the GPU lab")
    assert (PACKAGES / "ready").exists(), "`make test-nccl` installs them"
    return STACKS[-1]


def test_generate_on_one_rank_under_fsdp(launch):
    assert_generates_alone(launch(GENERATE, *KILL, ranks=2, env=ENVIRONMENT))


def test_a_torchtitan_rank_whose_data_runs_out(launch):
    run = launch(TORCHTITAN, *KILL, ranks=3, env=ENVIRONMENT)
    assert (run.wait(), named(run.verdict)) == (124, ("uneven-steps", [2], [])), run.stderr
    assert position(run.verdict, 0)["phase"] == "torchtitan: training step"
    assert "training.steps" in run.verdict["fix"]


def test_torchtitan_with_enough_data_is_healthy(launch):
    run = launch(TORCHTITAN, *KILL, ranks=2, arguments=["--fixed"], env=ENVIRONMENT)
    assert_healthy(run.wait(), run.verdict, run.stderr)
