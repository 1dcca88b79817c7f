"""The core scenarios on other versions of torch, each under another Python than the tool's."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from nccl_doctor.evidence.run.directory import read_run
from nccl_doctor.node.rundir_paths import RunDir
from tests.support.expectations import NEED_TORCHRUN, assert_fault_is_named, expected, flags_for
from tests.support.harness import SCENARIOS, forked, torchrun, write_script
from tests.support.slow_jobs import SLOW_JOB, line_of, until_named
from tests.support.workloads import EVERY_CALL, TRAINS_WITH_DDP

ENVIRONMENTS = Path(os.environ.get("NCCL_DOCTOR_TORCHES", Path(sys.prefix, "torches")))
CORE = [
    "different_op", "uneven_batches", "rank0_only_collective", "send_against_send", "groups_used_in_different_order",
    "crash", "early_exit", "held_gil", "skipped_step",
]  # fmt: skip


@pytest.fixture(params=["2.1", "2.4", "newest"])
def python(request):
    path = ENVIRONMENTS / request.param / "bin" / "python"
    assert path.exists(), "`make test-versions` installs it"
    return str(path)


@functools.cache
def versions(python):
    """The (major, minor) versions of this Python and of its torch."""
    code = "import sys, torch; print(*sys.version_info[:2], *torch.__version__.split('.')[:2])"
    numbers = tuple(map(int, subprocess.run([python, "-c", code], capture_output=True, check=True).stdout.split()))
    return numbers[:2], numbers[2:]


@pytest.mark.parametrize("name", CORE)
def test_the_fault_is_named_and_the_verdict_says_what_it_lacked(doctor, python, name):
    script, launcher = SCENARIOS / f"{name}.py", torchrun if name in NEED_TORCHRUN else forked
    run = doctor(launcher(int(expected(script).get("ranks", 4)), script, python=python), *flags_for(script))
    assert_fault_is_named(script, run)

    its_python, torch = versions(python)
    assert its_python != sys.version_info[:2]
    lacked = [note for note in run.verdict["notes"] if "has no Flight Recorder status" in note]
    assert [note.startswith("On torch {}.{}".format(*torch)) for note in lacked] == ([True] if torch < (2, 8) else [])


def test_every_call_is_recorded(doctor, python, tmp_path):
    run = doctor(forked(2, write_script(tmp_path, EVERY_CALL), python=python))
    assert (run.wait(), run.verdict["kind"], run.verdict["warnings"]) == (0, "healthy", []), run.stderr
    (job,) = read_run(RunDir(run.dir))
    process = next(process for process in job.processes if process.rank == 1)
    assert [op.call.name for op in process.ops] == [
        "init_process_group", "all_reduce", "broadcast", "reduce", "all_gather", "gather", "scatter",
        *(["reduce_scatter"] if versions(python)[1] >= (2, 8) else []),
        "all_to_all", "monitored_barrier", "recv", "new_group", "broadcast", "barrier",
    ]  # fmt: skip
    assert process.ops[1].call.reduce_op == "max"
    assert set(process.gaps) <= {"no-status"}


def test_training_gives_the_same_bits_and_output(doctor, bare, python, tmp_path):
    command = forked(2, write_script(tmp_path, TRAINS_WITH_DDP), python=python)
    without = bare(command, ready=0)
    assert without.wait() == 0, without.stderr
    said = without.stdout
    run = doctor(command)
    assert (run.wait(), run.stdout, run.verdict["warnings"]) == (0, said, []), run.stderr
    assert "digest" in said
    assert "nccl-doctor" not in run.stderr


def test_reducers_on_several_groups_are_followed_or_get_nobody_blamed(doctor, python, tmp_path):
    body = """
        from torch.nn.parallel import DistributedDataParallel
        rank, _ = start()
        groups = None, dist.new_group()
        models = [DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group) for group in groups]
        for step in range(9):
            if (rank, step) == (1, 4):
                dist.barrier()
            for model in models:
                model(torch.ones(2)).sum().backward()
    """
    run = doctor(forked(3, write_script(tmp_path, body), python=python), "--stall-after", "4", "--kill-after", "0")
    assert run.wait() == 124
    if versions(python)[1] >= (2, 4):
        assert run.verdict["culprits"] == [1]
    else:
        assert (run.verdict["kind"], run.verdict["culprits"]) == ("inconclusive", [])
        assert "On torch 2.1" in run.verdict["why"]


def test_dumps_on_timeout_are_asked_for_only_where_that_is_safe(doctor, python, tmp_path):
    body = "start(); print(os.environ.get('TORCH_NCCL_DUMP_ON_TIMEOUT')); finish()"
    run = doctor(forked(1, write_script(tmp_path, body), python=python))
    assert (run.wait(), run.stdout.split()[-1]) == (0, "1" if (2, 6) <= versions(python)[1] < (2, 9) else "None")


def test_a_straggler_is_named(doctor, python):
    found = until_named(
        doctor(forked(2, SLOW_JOB, "--slow", "1", "--part", "backward", "--delay", "0.2", python=python))
    )
    assert (found["rank"], found["line"]) == (1, line_of("backward"))
