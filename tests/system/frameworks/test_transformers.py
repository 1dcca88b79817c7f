"""Transformers' Trainer, TRL and torchmetrics."""

import pytest

from nccl_doctor import analysis
from nccl_doctor.evidence.run.build_job import jobs_of
from nccl_doctor.evidence.run.directory import load
from nccl_doctor.model import Outcome
from nccl_doctor.node.rundir_paths import RunDir
from tests.support.frameworks import (
    GENERATE,
    KILL,
    OFFLINE,
    ON_CPU,
    assert_generates_alone,
    assert_healthy,
    named,
    position,
    sources,
)
from tests.support.harness import SCENARIOS, forked

EVALUATION, STOP = SCENARIOS / "transformers_uneven_evaluation.py", SCENARIOS / "transformers_callback_stops.py"
REWARD, METRIC = SCENARIOS / "trl_reward_function.py", SCENARIOS / "torchmetrics_rank0_compute.py"


@pytest.fixture
def launch(doctor):
    def start(script, *arguments, ranks=2, flags=()):
        return doctor(forked(ranks, script, *arguments), *KILL, *flags, env=ON_CPU | OFFLINE)

    return start


def test_a_rank_with_more_evaluation_batches(launch):
    run = launch(EVALUATION, ranks=3)
    assert (run.wait(), named(run.verdict)) == (124, ("uneven-steps", [2], [])), run.stderr
    assert "ran more evaluation batches" in run.verdict["summary"]
    assert "Rank 2's evaluation DataLoader has 4 batches; the others' have 3." in run.verdict["why"]
    assert position(run.verdict, 2)["phase"] == "Transformers: evaluation"
    assert "eval_dataset" in run.verdict["fix"]


def test_a_callback_that_stops_one_rank_is_named_after_it_has_returned(launch):
    run = launch(STOP)
    assert (run.wait(), named(run.verdict)) == (124, ("uneven-steps", [1], [])), run.stderr
    assert "control.should_training_stop = True" in sources(run.verdict)
    assert "On rank 1, on_step_end at transformers_callback_stops.py" in run.verdict["why"]
    assert position(run.verdict, 1)["phase"] == "Transformers: end of training"
    assert run.processes() == []


def test_generate_on_one_rank_under_fsdp(launch):
    assert_generates_alone(launch(GENERATE))


def test_a_reward_function_that_blocks_on_one_rank(launch):
    run = launch(REWARD, flags=["--stall-after", "15"])
    assert (run.wait(), named(run.verdict)) == (124, ("missing-rank", [1], [])), run.stderr
    culprit = position(run.verdict, 1)
    assert culprit["source"] == "rewards = answers.get()"
    assert culprit["phase"].startswith("TRL: computing rewards")
    assert "reward function" in run.verdict["fix"]


def test_a_reward_function_that_calls_a_collective_on_one_rank(launch):
    run = launch(REWARD, "mean")
    assert (run.wait(), named(run.verdict)) == (124, ("collective-mismatch", [0], [])), run.stderr
    assert position(run.verdict, 0)["source"] == "dist.all_reduce(mean)"
    assert position(run.verdict, 1)["phase"].startswith("TRL: gathering rewards")
    assert "each reward function on every rank" in run.verdict["fix"]


def test_a_metric_that_one_rank_computes(launch):
    run = launch(METRIC)
    assert (run.wait(), named(run.verdict)) == (124, ("collective-mismatch", [0], [])), run.stderr
    culprit = position(run.verdict, 0)
    assert (culprit["source"], culprit["phase"]) == ("print(mean_loss.compute())", "torchmetrics: syncing a metric")
    assert "sync_on_compute=False" in run.verdict["fix"]


@pytest.mark.parametrize("script", [EVALUATION, STOP, GENERATE, REWARD, METRIC], ids=lambda script: script.stem)
def test_the_fixed_version_is_healthy(launch, script):
    run = launch(script, "--fixed", "mean")
    assert_healthy(run.wait(), run.verdict, run.stderr)


def test_a_slow_checkpoint_on_rank_0_is_healthy(launch):
    run = launch(STOP, "save", "slow", "--fixed", flags=["--stall-after", "5", "--kill-on", "proven"])
    during = run.until_verdict(lambda verdict: "Transformers: saving" in verdict["why"] and verdict["culprits"] == [0])
    assert (during["confidence"], "by design" in during["fix"]) == ("likely", True)

    by_default = analysis.assess_all(jobs_of([load(RunDir(run.dir), Outcome(patience=1.0))]))
    assert (by_default.verdict.kind, by_default.due_in > 500) == ("healthy", True)

    run.resume()
    assert (run.wait(), run.verdict["kind"], run.verdict["warnings"]) == (0, "healthy", [])
