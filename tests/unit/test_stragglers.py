"""Who is named for a slow job, on hand-built timing."""

import pytest

from nccl_doctor.model import Verdict
from nccl_doctor.node.agent.timing.windows import Fields
from nccl_doctor.report import metrics, step_picture
from nccl_doctor.rundir.timing import Pauses, Window
from nccl_doctor.stragglers.history import MAX_COLUMNS
from tests.support.timing import judged, named, nodes, timed, tracker

LATE = {"loader": 30}
ON_GPU = {"has_gpu": True, "usual": {"forward": 3, "backward": 3}}


def with_one(slow, size=4, own=None, **fields):
    return [timed(rank, **fields | (own or {"more": LATE} if rank == slow else {})) for rank in range(size)]


@pytest.mark.parametrize("size", [2, 3, 4, 64])
def test_the_rank_its_cost_and_its_line_are_named(size):
    [found] = judged(*with_one(1, size)).stragglers
    assert (found.rank, found.host, found.slowdown, found.file, found.line) == (1, "gpu-a01", 1.6, "/job/data.py", 40)
    assert found.why == (
        "rank 1 (gpu-a01) makes each step 1.6 times as long: 30 ms a step in its DataLoader, at data.py:40. "
        "It has done so since about step 100 (14:02:11)."
    )


def test_the_worst_comes_first():
    assert named(timed(0), timed(1, more={"code": 10}), timed(2), timed(3, more=LATE)) == [(3, 1.6), (1, 1.2)]


def test_a_host_whose_ranks_are_all_slow_gets_one_sentence():
    found = judged(*(timed(rank, more=LATE if rank >= 4 else {}) for rank in range(8)), per_host=4)
    assert [one.rank for one in found.stragglers] == [4, 5, 6, 7]
    assert [text.partition(" makes")[0] for text in found.summaries] == ["host gpu-a02 (all of ranks 4-7)"]


def test_a_delay_in_every_part_points_at_the_cpu():
    ranks = with_one(2, own={"more": {"loader": 8, "forward": 10, "backward": 12}})
    assert "as on a slow or busy CPU" in judged(*ranks).stragglers[0].why


@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param(with_one(2, own={"more": {"loader": 4}}, step=54), id="under-10%"),
        pytest.param(with_one(2, own={"more": LATE, "busy": (1.0, 1.0, 0.63)}), id="over-by-the-last-third"),
        pytest.param(with_one(2, pauses=Pauses("loader", 0.045, 0.3)), id="the-others-have-such-pauses-too"),
        pytest.param(with_one(2, error=0.08), id="within-the-noise"),
        pytest.param(with_one(2, own={"more": {"compile": 30}}), id="compilation"),
        pytest.param(with_one(0, own={"more": {"code": 30}}, median_step=0.05), id="rank-0-logs-now-and-then"),
        pytest.param(with_one(2, own={"more": LATE, "role": 1}), id="another-role"),
        pytest.param(with_one(2, own={"more": LATE, "world": "1/2"}), id="another-world"),
        pytest.param([timed(rank, more=LATE if rank else {}) for rank in range(4)], id="most-are-slow"),
        pytest.param([*with_one(1, 2), timed(2, role=1, more=LATE)], id="a-heavier-role-hides-it"),
        pytest.param(with_one(2, **ON_GPU), id="the-gpu-may-be-busy-meanwhile"),
    ],
)
def test_nobody_is_named(ranks):
    assert named(*ranks) == []


def test_checkpoints_count_though_they_come_now_and_then():
    assert named(*with_one(0, own={"more": {"checkpoint": 30}}, median_step=0.05)) == [(0, 1.6)]


def test_only_the_same_stage_of_each_pipeline_is_compared():
    def pipelines(*slow):
        peers = [[peer for peer in (rank - 2, rank + 2) if 0 <= peer < 8] for rank in range(8)]
        return [timed(rank, more=LATE if rank in slow else {}, peers=peers[rank]) for rank in range(8)]

    assert named(*pipelines(2, 3)) == []
    assert named(*pipelines(3)) == [(3, 1.6)]


@pytest.mark.parametrize(
    ("own", "shared"),
    [
        pytest.param({"follows_sync": True}, {}, id="it-follows-a-wait-for-the-gpu"),
        pytest.param({}, {"fastest": 50}, id="the-step-grew-with-it"),
        pytest.param({"status": (240, 0)}, {"status": (240, 90)}, id="the-other-gpus-wait-in-collectives"),
    ],
)
def test_host_time_counts_on_a_gpu_if(own, shared):
    assert named(*with_one(2, own={"more": LATE, **own}, **ON_GPU, **shared)) == [(2, 1.6)]


def test_a_host_that_never_waits_for_its_gpu_gets_an_upper_bound():
    [found] = judged(*with_one(2, own={"more": {"code": 73}}, **ON_GPU)).stragglers
    assert "makes each step up to 11 times as long" in found.why


def test_a_slower_gpu_is_not_put_down_to_host_time_that_was_always_there():
    ranks = with_one(None, fastest=50, **ON_GPU)
    ranks[2] = timed(2, has_gpu=True, usual={"forward": 3, "backward": 3, "loader": 30}, fastest=50)
    assert named(*ranks) == []


def test_a_slow_gpu_is_named_by_nccls_status_or_by_throttling_and_otherwise_not():
    [found] = judged(*with_one(2, own={"status": (240, 0)}, status=(240, 90), **ON_GPU)).stragglers
    assert (found.rank, found.line, "on its GPU" in found.why) == (2, None, True)
    [found] = judged(*with_one(2, own={"throttled": "heat"}, fastest=50, **ON_GPU)).stragglers
    assert (found.rank, found.slowdown, "Its GPU is throttled by heat" in found.why) == (2, 1.6, True)
    from_the_start = judged(*with_one(2, own={"throttled": "heat"}, **ON_GPU))
    assert (from_the_start.stragglers, "rank 2 (gpu-a01) is throttled by heat" in from_the_start.notes[0]) == ([], True)
    unknown = judged(*with_one(None, fastest=50, **ON_GPU))
    assert (unknown.stragglers, "a step takes 80 ms and not 50 ms" in unknown.notes[0]) == ([], True)
    assert "cannot name a slow GPU" in unknown.notes[0]
    steady = judged(*with_one(None, **ON_GPU))
    assert (steady.notes, "cannot name a slow GPU" in steady.limit) == ([], True)


def test_pauses_that_move_get_a_note():
    found = judged(*with_one(None, pauses=Pauses("gc", 0.03, 0.25)))
    assert found.stragglers == []
    assert "Pauses of about 30 ms in garbage collection move from rank to rank" in found.notes[0]


def test_it_is_said_once_and_again_when_it_changes():
    watch = tracker()

    def said(milliseconds, first, part="loader"):
        ranks = with_one(2, own={"more": {part: milliseconds}}, step=50 + milliseconds, first=first)
        return " ".join(watch.update(nodes(ranks), first))

    assert "1.6 times" in said(30, 100)
    assert said(33, 120) == ""
    assert "2.2 times" in said(60, 140)
    assert "in its own code" in (moved := said(60, 160, "code")) and "since about step 100" in moved
    assert said(4, 170, "code") == ""
    assert said(0, 400) == "rank 2 no longer slows the job."
    assert (
        watch.timing().stragglers,
        "from about step 100 (14:02:11) to about step 400" in watch.timing().notes[0],
    ) == ([], True)
    assert [one.rank for one in watch.timing(is_over=True).stragglers] == [2]
    assert (said(0, 5000), watch.timing(is_over=True).stragglers) == ("", [])


def test_a_delay_dates_from_when_it_first_showed_and_not_from_when_it_was_sure():
    watch = tracker()
    watch.update(nodes(with_one(2, own={"more": {"loader": 10}}, error=0.1)), 10)  # The last third of steps 100 to 160.
    watch.update(nodes(with_one(2, first=400)), 20)
    assert "since about step 140" in watch.timing().stragglers[0].why


def test_a_straggler_of_an_earlier_start_does_not_stay():
    watch = tracker()
    watch.update(nodes(with_one(2)), 10)
    watch.update(nodes(with_one(None, world="4/2", first=5)), 20)
    assert (watch.timing().stragglers, "Rank 2 (gpu-a01) made each step" in watch.timing().notes[0]) == ([], True)


def test_the_history_has_a_fixed_size_and_a_large_job_keeps_its_stragglers_row():
    watch = tracker()
    for second in range(200):
        watch.update(nodes(with_one(299, 300)), second)
    found = watch.timing()
    assert len(found.times) <= MAX_COLUMNS and (found.times[0] <= 4, found.times[-1]) == (True, 199)
    assert (found.count, len(found.ranks), len(found.hosts)) == (300, 64, 32)
    assert [(row.rank, set(row.history)) for row in found.ranks if row.is_straggler] == [(299, {0})]


def test_the_metrics_and_the_page_have_the_straggler():
    found = judged(*with_one(2))
    verdict = Verdict(kind="healthy", confidence="likely", summary="")
    lines = metrics.render(metrics.JobState(True, verdict, 0.0, 0.0, found), {"run": "r"}).splitlines()
    assert 'nccl_doctor_straggler_slowdown{run="r",rank="2",host="gpu-a01"} 1.6' in lines
    assert {'nccl_doctor_stragglers{run="r"} 1', 'nccl_doctor_stalled{run="r"} 0'} <= set(lines)
    page = "".join(step_picture.section(found))
    assert "2 gpu-a01 (slow)" in page and 'title="DataLoader: 40%"' in page


def test_the_agent_writes_a_windows_fields_in_the_order_in_which_the_launcher_reads_them():
    assert Fields._fields == Window.__struct_fields__
