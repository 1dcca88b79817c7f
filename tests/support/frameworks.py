"""Commands that start the frameworks' scenarios, and checks of their verdicts."""

import sys
from pathlib import Path

from tests.support.harness import ROOT, SCENARIOS

KILL = ["--kill-after", "0"]
SOON = ["--stall-after", "8"]
ON_CPU = {"DS_ACCELERATOR": "cpu", "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}


def named(verdict):
    """The verdict's kind, culprits and suspects. Also checks that every line shown is the scenario's own."""
    files = {entry["file"] for entry in (*verdict["sites"], *verdict["positions"])} - {None}
    assert {Path(file).parent for file in files if "fork_ranks" not in file} == {SCENARIOS}
    assert verdict["fix"]
    return verdict["kind"], verdict["culprits"], verdict["suspects"]


def position(verdict, rank):
    return next(position for position in verdict["positions"] if rank in position["ranks"])


def assert_healthy(status, verdict, output):
    assert (status, verdict["kind"], verdict["warnings"], verdict["notes"]) == (0, "healthy", [], []), output
    assert "nccl-doctor" not in output


JAX_PYTHON = str(Path(sys.prefix) / "jax" / "bin" / "python")


def jax_ranks(script, *arguments, ranks=3):
    return [JAX_PYTHON, str(ROOT / "tests" / "support" / "start_ranks.py"), str(ranks), str(script), *arguments]


LIGHTNING = [sys.executable, str(SCENARIOS / "lightning_rank0_log.py")]

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}
GENERATE = SCENARIOS / "transformers_rank0_generate.py"


def sources(verdict):
    """The lines that the verdict points to."""
    return [site["source"] for site in verdict["sites"]]


def assert_generates_alone(run):
    """The verdict that `GENERATE` must get."""
    assert (run.wait(), named(run.verdict)) == (124, ("collective-mismatch", [0], [])), run.stderr
    culprit = position(run.verdict, 0)
    assert culprit["source"] == "print(model.generate(prompt, **options))"
    assert culprit["phase"].startswith("Transformers: generation")
    assert "synced_gpus=True" in run.verdict["fix"]
