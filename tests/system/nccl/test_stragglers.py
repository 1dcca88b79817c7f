"""Stragglers on NCCL, where a host runs ahead of its GPU."""

import json

import pytest

from tests.support.nodes import Gpu, StandIns
from tests.support.slow_jobs import SLOW_JOB, line_of, until_named


@pytest.fixture
def slow(launch):
    return lambda *arguments, **options: launch(SLOW_JOB, arguments=[*map(str, arguments)], ranks=3, **options)


@pytest.mark.parametrize("part", ["loader", "code"])
def test_host_time_after_a_wait_for_the_gpu_is_named(slow, part):
    found = until_named(slow("--slow", 1, "--part", part, "--delay", 0.15, "--step", 0.1))
    assert (found["rank"], found["line"]) == (1, line_of(part))


def test_host_time_at_the_top_of_a_loop_without_a_dataloader_is_named(launch, script):
    body = """
        rank, device = start()
        def prepare():
            time.sleep(0.15 * (rank == 1))
            return torch.ones(4, device=device)
        while True:
            data = prepare()
            torch.cuda._sleep(100_000_000)
            dist.all_reduce(data)
            data.sum().item()
    """
    found = until_named(launch(script(body), ranks=3))
    assert (found["rank"], found["line"]) == (1, 8)


def test_host_time_that_lengthens_the_step_is_named_wherever_it_is(slow):
    found = until_named(slow("--slow", 1, "--part", "backward", "--delay", 0.3, "--step", 0.15, "--first", 50))
    assert (found["rank"], found["line"]) == (1, line_of("backward"))


def test_host_time_behind_the_gpus_work_is_not_reported(slow):
    run = slow("--slow", 1, "--part", "hidden", "--delay", 0.15, "--step", 0.4, "--steps", 45)
    assert (run.wait(), run.verdict["stragglers"]) == (0, [])
    ranks = json.loads((run.dir / "outcome.json").read_text())["timing"]["ranks"]
    assert ranks[1]["waited"] < min(ranks[0]["waited"], ranks[2]["waited"])
    assert "Host timing cannot name a slow GPU" in " ".join(run.verdict["notes"])


SLOW_GPU = "--slow", 1, "--part", "gpu", "--delay", 0.2, "--step", 0.15, "--first", 50


def test_a_slow_gpu_names_nobody(slow):
    run = slow(*SLOW_GPU)
    run.until(lambda: "Host timing cannot name a slow GPU" in run.stderr, "the note")
    run.resume()
    assert (run.wait(), run.verdict["stragglers"]) == (0, [])


def test_a_slow_gpu_that_is_throttled_is_named(slow, lab, tmp_path):
    node = StandIns(tmp_path, [Gpu(number, is_hot=number == 1) for number in range(3)])
    found = until_named(slow(*SLOW_GPU, env=node.env))
    assert (found["rank"], found["line"], "Its GPU is throttled by heat" in found["why"]) == (1, None, True)


def test_a_slow_gpu_is_named_if_the_job_times_its_collectives(slow, stack):
    if stack.has_nccl2:
        pytest.skip("only the nccl backend says when a collective has started")
    found = until_named(slow(*SLOW_GPU[:-2], env={"TORCH_NCCL_ENABLE_TIMING": "1"}))
    assert (found["rank"], "on its GPU" in found["why"]) == (1, True)
