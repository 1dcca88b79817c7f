"""Jobs that run several worlds at once, such as a trainer's and an inference engine's."""

import json
import subprocess
import sys

import pytest

from nccl_doctor.diagnosis import open_case
from tests.support.harness import DOCTOR, SCENARIOS, analyze, forked, write_script
from tests.support.screens import all_tabs, drive
from tests.support.several_worlds import CASES, FLAGS, named


@pytest.mark.parametrize("name", CASES)
def test_the_verdict(name, doctor, tmp_path):
    case = CASES[name]
    run = doctor(forked(case.processes, case.script(tmp_path)), *FLAGS)
    case.check(run)
    assert json.loads(analyze(run.dir, "--json").stdout) == run.verdict


def test_the_report_the_tui_the_page_and_a_bundle_say_which_world_a_rank_is_in(doctor, tmp_path):
    run = doctor(forked(4, SCENARIOS / "two_worlds.py"), *FLAGS)
    assert run.wait() == 124
    verdict = run.verdict
    assert [(site["world"], site["rank"], site["source"]) for site in verdict["sites"]] == [(2, 1, "time.sleep(3600)")]
    assert [(world["number"], world["size"]) for world in verdict["worlds"]] == [(1, 2), (2, 2)]
    assert "  rank 1 of world 2  in no collective" in run.stderr
    assert "World 1  2 ranks of " in run.stderr

    async def jump(screen):
        assert "around rank 1 of world 2" in screen.text
        await screen.answer("g", "1:1")
        assert "around rank 1 of world 1" in screen.text
        assert "X rank 1 of world 2" in screen.text
        await screen.answer("g", "1:2")
        assert "There is no rank 1:2" in screen.text

    drive(open_case([run.dir]), jump)
    tabs = "\n".join(drive(open_case([run.dir]), all_tabs))
    assert ", world 2 o 0 " in tabs
    assert not any(f"rank {number}" in tabs for number in (2, 3))

    assert analyze(run.dir, "--html", tmp_path / "page.html").returncode == 1
    assert "X rank 1 of world 2" in (tmp_path / "page.html").read_text()
    bundle = [*DOCTOR, "bundle", str(run.dir), "-o", str(tmp_path / "bundle.tar.gz")]
    assert subprocess.run(bundle, capture_output=True).returncode == 0
    assert named(json.loads(analyze(tmp_path / "bundle.tar.gz", "--json").stdout), "culprits") == [(2, 1)]


def test_a_rank_that_waits_for_a_server_outside_the_job_is_not_blamed(doctor, tmp_path):
    body = """
        import subprocess
        rank, _ = start()
        SERVER = '''
        import time, torch, torch.distributed as dist
        sync = dist.ProcessGroupGloo(dist.FileStore("meeting", 2), 1, 2)
        sync.allreduce([torch.ones(4)]).wait()
        time.sleep(999)
        '''
        if rank == 0:
            server = subprocess.Popen([sys.executable, "-c", SERVER], env=os.environ | {"PYTHONPATH": ""})
            sync = dist.ProcessGroupGloo(dist.FileStore("meeting", 2), 0, 2)
            sync.allreduce([torch.ones(4)]).wait()
        dist.barrier()
        if rank == 0:
            sync.allreduce([torch.ones(4)]).wait()
        finish()
    """
    run = doctor(forked(2, write_script(tmp_path, body)), "--stall-after", "3")
    verdict = run.until_verdict(lambda verdict: "all_reduce #2" in verdict["summary"])
    assert (verdict["findings"][0]["rule"], verdict["culprits"], verdict["suspects"]) == ("unknown-member", [], [])
    assert "No watched process is known to be rank 1 of that group" in verdict["why"]


SEPARATE_PROCESSES = """
    import multiprocessing
    def serve():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        for request in iter(requests.get, None):
            assert request != {fails_at}, "out of cache"
            replies.put(request)
    def train(rank):
        dist.init_process_group("gloo", f"file://{{os.getcwd()}}/store", rank=rank, world_size=2)
        for step in range(5):
            if rank == 0:
                requests.put(step)
                replies.get()
            torch.ones(1, requires_grad=True).sum().backward()
            dist.all_reduce(torch.ones(4))
    requests, replies = multiprocessing.Queue(), multiprocessing.Queue()
    trainers = [multiprocessing.Process(target=train, args=(rank,)) for rank in range(2)]
    engine = multiprocessing.Process(target=serve)
    [process.start() for process in (*trainers, engine)]
    [process.join() for process in trainers]
    engine.kill()
"""


def test_an_engine_that_died_is_named_and_not_the_rank_that_waits_for_its_answer(doctor, tmp_path):
    run = doctor([sys.executable, write_script(tmp_path, SEPARATE_PROCESSES.format(fails_at=3))], *FLAGS)
    assert (run.wait(), run.verdict["findings"][0]["rule"]) == (124, "other-world-died"), run.stderr
    [engine] = [world["number"] for world in run.verdict["worlds"] if world["size"] == 1]
    assert (named(run.verdict, "culprits"), run.verdict["suspects"]) == ([(engine, 0)], [])
    assert "AssertionError (out of cache)" in run.verdict["summary"]


def test_a_job_that_kills_its_engine_at_the_end_is_healthy_and_silent(doctor, tmp_path):
    run = doctor([sys.executable, write_script(tmp_path, SEPARATE_PROCESSES.format(fails_at=None))], *FLAGS)
    assert (run.wait(), run.verdict["kind"], run.stderr) == (0, "healthy", "")


def sampled_for(run, seconds):
    """Whether a snapshot shows that every rank has made no call for this long."""
    snapshots = [json.loads(path.read_text()) for path in run.dir.glob("nodes/*/snapshot.json")]
    quiet = [min(p["quiet"].values()) for snapshot in snapshots for p in snapshot["processes"] if p.get("quiet")]
    return bool(quiet) and min(quiet) > seconds


def test_an_idle_server_is_no_stall(doctor, tmp_path):
    body = """
        import asyncio
        start()
        dist.all_reduce(torch.ones(4))
        asyncio.run(asyncio.to_thread(pause))
        finish()
    """
    run = doctor(forked(2, write_script(tmp_path, body)), "--stall-after", "2", "--kill-after", "0")
    run.until(lambda: sampled_for(run, 5), "samples well after the stall threshold")
    run.resume()
    assert (run.wait(), run.verdict["kind"], run.stderr) == (0, "healthy", "")


def test_a_process_that_joins_no_world_is_followed_through_the_group_that_it_made(doctor, tmp_path):
    body = """
        process = int(os.environ.pop("RANK"))
        if process < 2:
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=process, world_size=2)
        sync = dist.ProcessGroupGloo(dist.FileStore("meeting", 2), process // 2, 2) if process != 1 else None
        for step in range(5):
            if (process, step) == (2, 3):
                time.sleep(999)
            if sync:
                sync.allreduce([torch.ones(4)]).wait()
            if process < 2:
                dist.barrier()
    """
    run = doctor(forked(3, write_script(tmp_path, body)), *FLAGS)
    assert (run.wait(), named(run.verdict, "culprits"), run.verdict["suspects"]) == (124, [(2, 0)], []), run.stderr
