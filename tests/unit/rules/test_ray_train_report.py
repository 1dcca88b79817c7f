from nccl_doctor.analysis.rules.ray_train_report import ray_train_report
from nccl_doctor.model import Frame, Sample, Stack
from tests.support.jobs import Gist, asleep, gist, is_silent, job, verdict, waiting

RAY = "/site-packages/ray"


def reporting(number, *branches):
    frames = (
        Frame(f"{RAY}/_private/worker.py", 1005, "get_objects", "runtime"),
        Frame(
            f"{RAY}/train/v2/_internal/execution/context.py", 304, "_sync_checkpoint_dir_name_across_ranks", "runtime"
        ),
        Frame("/job/train.py", 20, "train", source="ray.train.report(metrics)", branches=branches),
    )
    return asleep(number, samples=[Sample(time, calls=4, stacks=(Stack(frames),)) for time in (1.0, 2.0)])


def test_one_rank_reports_while_the_others_go_on():
    assert gist(job(reporting(0), *waiting(1, 2))) == Gist("ray-train-report", "collective-mismatch", "likely", [0])


def test_ranks_that_report_are_not_blamed_for_one_that_makes_a_call_too_many():
    assert verdict(job(reporting(0), reporting(1), *waiting(2))).culprits == [2]


def test_a_tie_is_broken_only_by_a_branch_on_the_rank():
    assert verdict(job(reporting(0, "rank == 0"), *waiting(1))).culprits == [0]
    tied = verdict(job(reporting(0), *waiting(1)))
    assert (tied.culprits, tied.suspects) == ([], [0, 1])


def test_ranks_that_report_wait_for_one_that_is_stuck():
    assert gist(job(reporting(0), reporting(1), asleep(2))) == Gist("ray-train-report", "missing-rank", "likely", [2])


def test_all_ranks_report():
    assert is_silent(ray_train_report, job(reporting(0), reporting(1)))
