"""The TUI under Textual's pilot, on stored and simulated jobs."""

import json
import subprocess

import pytest

from benchmarks.hangs import case_of, simulated
from nccl_doctor.diagnosis import open_case
from tests.support.harness import DOCTOR, FIXTURES, analyze
from tests.support.hostile import hostile_job
from tests.support.screens import all_tabs, assert_snapshot, drive
from tests.support.simulator.faults import FAULTS
from tests.support.simulator.program import Layout

DEMO = FIXTURES / "format-1"


@pytest.fixture(scope="module")
def large():
    return case_of(simulated(Layout(8, 4, 32), 517))


@pytest.mark.smoke
def test_each_tab_of_a_four_rank_hang_at_80_by_24():
    assert_snapshot("four-ranks", "\n".join(drive(open_case([DEMO]), all_tabs)))


def test_each_tab_of_a_1024_rank_hang_at_80_by_24(large):
    assert_snapshot("1024-ranks", "\n".join(drive(large, all_tabs)))


def test_without_colour_the_screen_says_the_same(monkeypatch):
    coloured = drive(open_case([DEMO]), all_tabs)
    monkeypatch.setenv("NO_COLOR", "1")
    assert drive(open_case([DEMO]), all_tabs) == coloured


def test_a_chain_leads_from_any_rank_to_the_culprit(large):
    async def script(screen):
        await screen.answer("g", "3")
        assert "around rank 3 on node0" in screen.text
        assert screen.text.count("▼ wait") >= 3
        assert "X rank 517 (culprit)" in screen.text
        await screen.press("right", "down")
        assert screen.app.rank > 8
        await screen.press("n")
        assert screen.app.rank == 517
        await screen.answer("g", "1024")
        assert (screen.app.rank, "There is no rank 1024" in screen.text) == (517, True)
        return screen.app.session.survey

    survey = drive(large, script, size=(160, 48))
    assert all(any(one.ranks == [517] for one in survey.waiting.chain(rank).sets) for rank in survey.marks)


def test_search_goes_through_the_ranks_that_it_finds(large):
    async def script(screen):
        await screen.answer("slash", "NODE100")
        assert (screen.app.rank, "8 ranks with" in screen.text) == (800, True)
        await screen.press("n")
        assert screen.app.rank == 801
        await screen.answer("slash", "[/nothing")
        assert (screen.app.rank, "0 ranks with “[/nothing”" in screen.text) == (801, True)

    drive(large, script)


def test_groups_are_cycled_and_library_frames_unfold(large):
    async def groups(screen):
        await screen.press("2")
        assert "▶ #28" in screen.text
        await screen.press("full_stop")
        assert "2 of 8 that rank 517 uses" in screen.text

    async def frames(screen):
        await screen.press("3")
        assert "_engine_run_backward" not in screen.text
        await screen.press("f")
        assert "_engine_run_backward" in screen.text

    drive(large, groups)
    drive(open_case([DEMO]), frames)


@pytest.mark.parametrize("fault", FAULTS)
def test_every_kind_of_fault_has_its_culprit_on_the_map(fault):
    case = case_of(simulated(Layout(2, 3, 2), 3, fault))
    overview, *others = drive(case, all_tabs, size=(100, 34))
    assert "X 3" in overview if case.verdict.culprits else case.verdict.kind in overview
    assert all(case.verdict.kind in shown for shown in others)


def test_a_stopped_device_is_a_root_and_a_call_that_is_not_on_record_is_not_called_missing():
    job = simulated(Layout(2, 1, 2), 3, "hung device")
    job.processes[2].ops = [op for op in job.processes[2].ops if op.seq != 22]
    overview, operations, *_ = drive(case_of(job), all_tabs, size=(100, 34))
    assert ("the root" in overview, "cycle" in overview) == (True, False)
    assert " ·" in operations.partition("✓ finished")[0]


@pytest.mark.parametrize("name", ["frozen", "attached", "unshared", "consoles"])
def test_every_kind_of_stored_run_opens(name):
    case = open_case([FIXTURES / "format-2" / name])
    assert f"X {case.verdict.culprits[0]}" in drive(case, all_tabs)[0]


def test_a_slow_job_opens_on_the_steps_tab():
    async def first(screen):
        return screen.text

    text = drive(open_case([FIXTURES / "format-7-straggler"]), first)
    assert "Slow   Rank 1 (gpu-a01) makes each step" in text
    rows = [line.split() for line in text.splitlines() if line.strip().startswith(("! 1 gpu", "0 gpu"))]
    assert [(row[0], row[-1].count("L") > 5, row[-1].count("·") > 5) for row in rows] == [
        ("!", True, False),
        ("0", False, True),
    ]


def test_the_nodes_tab_shows_each_gpu():
    assert_snapshot("nodes", drive(open_case([FIXTURES / "format-6"]), all_tabs)[-1])


def test_a_ranks_last_log_lines_come_from_its_log(tmp_path):
    lines = [
        "[rank0]: loading shard 7",
        "[rank1]: \x1b[31m[bold]reading labels",
        "[rank1]: Traceback (most recent call last):",
    ]
    lines += [
        '[rank1]:   File "/job/train.py", line 9, in <module>',
        "[rank1]:     step()",
        "[rank1]: KeyError: 'labels'",
    ]
    lines += ["[rank0]: Traceback (most recent call last):", '[rank0]:   File "/job/train.py", line 10, in <module>']
    lines += ["[rank0]: RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:1"]
    (tmp_path / "job.log").write_text("\n".join(lines) + "\n")
    shown = drive(open_case([tmp_path]), all_tabs, size=(100, 40))[3]
    assert "[bold]reading labels" in shown
    assert "loading shard" not in shown
    assert "\x1b" not in shown


def test_text_from_the_job_stays_text():
    shown = drive(case_of(hostile_job()), all_tabs, size=(200, 60))
    assert all("[/x][red]<img" in text and "\x1b" not in text and "\x07" not in text for text in shown)
    assert "[b]<i>" in shown[0]


def test_export_writes_each_form_and_replaces_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.txt").write_text("mine")

    async def script(screen):
        await screen.press("e", "enter")
        for name in ("v.json", "b.tar.gz", "v.pdf", "mine.txt"):
            await screen.answer("e", name)
        return screen.text

    assert "exists already" in drive(open_case([DEMO]), script, size=(100, 40))
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "b.tar.gz",
        "mine.txt",
        "nccl-doctor-report.html",
        "v.json",
    ]
    assert (tmp_path / "mine.txt").read_text() == "mine"
    assert json.loads(analyze("b.tar.gz", "--json").stdout) == json.loads((tmp_path / "v.json").read_text())


def test_without_a_terminal_it_prints_the_report():
    done = subprocess.run([*DOCTOR, "tui", str(DEMO)], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert (done.returncode, done.stdout) == (1, analyze(DEMO).stdout)
