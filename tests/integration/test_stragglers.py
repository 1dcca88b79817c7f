"""Real jobs with a slow rank. Their delays are far above the noise; benchmarks/stragglers.py has the small ones."""

import json
import tarfile

import pytest

from tests.support.harness import analyze, forked, write_script
from tests.support.slow_jobs import PARTS, SLOW_JOB, line_of, until_named


def job(*arguments, ranks=3):
    return forked(ranks, SLOW_JOB, *map(str, arguments))


def timing(run):
    return (run.dir / "outcome.json").exists() and json.loads((run.dir / "outcome.json").read_text()).get("timing")


@pytest.mark.parametrize(("part", "workers"), [*((part, 0) for part in PARTS), ("loader", 1)])
def test_the_rank_the_part_and_the_line(doctor, part, workers):
    run = doctor(job("--slow", 1, "--part", part, "--delay", 0.2, "--workers", workers))
    found = until_named(run, lambda found: not workers or found["line"] == line_of(part))
    assert (found["rank"], found["file"], found["line"]) == (1, str(SLOW_JOB), line_of(part))
    assert PARTS[part] in found["why"]
    assert found["slowdown"] > 1.1


def test_it_is_only_said_and_stays_on_record(doctor, tmp_path):
    flags = "--kill-after", "0", "--on-verdict", "touch hooked"
    run = doctor(job("--slow", 2, "--delay", 0.2), *flags)
    until_named(run)
    run.until(lambda: 'rank="2"' in (run.dir / "metrics.prom").read_text(), "the metric")
    live = analyze(run.dir, "--json")
    assert (live.returncode, json.loads(live.stdout)["stragglers"][0]["rank"]) == (0, 2)
    run.resume()
    assert (run.wait(), run.verdict["kind"], run.verdict["culprits"]) == (0, "healthy", [])
    assert not (tmp_path / "hooked").exists()
    assert "nccl-doctor: rank 2 (" in run.stderr and "nccl-doctor: at the job's end: rank 2 (" in run.stderr
    [found] = run.verdict["stragglers"]
    assert set(found) == {"rank", "host", "slowdown", "why", "file", "line"}
    assert json.loads(analyze(run.dir, "--json").stdout)["stragglers"] == [found]


def test_a_bundle_keeps_the_straggler_and_can_hide_its_host(doctor, call, tmp_path):
    run = doctor(job("--slow", 2, "--delay", 0.2, "--steps", 30))
    assert run.wait() == 0
    call("bundle", str(run.dir), "--anonymize", "-o", str(tmp_path / "bundle.tar.gz"))
    [found] = json.loads(analyze(tmp_path / "bundle.tar.gz", "--json").stdout)["stragglers"]
    assert (found["rank"], f"({found['host']})" in found["why"]) == (2, True)
    with tarfile.open(tmp_path / "bundle.tar.gz") as bundle:
        texts = [bundle.extractfile(member).read().decode() for member in bundle if member.isfile()]
    assert not any(f"({run.verdict['stragglers'][0]['host']})" in text for text in texts)


def test_a_loop_of_collectives_alone_has_steps_too(doctor, tmp_path):
    body = """
        rank, device = start()
        for step in range(16):
            time.sleep(0.5 if rank == 1 else 0.05)
            dist.all_reduce(torch.ones(4))
        finish()
    """
    run = doctor(forked(3, write_script(tmp_path, body)))
    assert run.wait() == 0
    assert [(one["rank"], one["line"]) for one in run.verdict["stragglers"]] == [(1, 8)]


def test_a_straggler_that_recovers_is_withdrawn(doctor, tmp_path):
    body = """
        rank, device = start()
        while True:
            time.sleep(0.25 if rank == 1 and not os.path.exists("recovered") else 0.05)
            dist.all_reduce(torch.ones(4))
    """
    run = doctor(forked(3, write_script(tmp_path, body)))
    until_named(run)
    (tmp_path / "recovered").touch()
    run.until_verdict(lambda verdict: not verdict["stragglers"])
    assert "rank 1 no longer slows the job." in run.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(["--slow", 1, "--delay", 0.5, "--last", 12], id="warm-up"),
        pytest.param(["--slow", 1, "--part", "forward", "--delay", 5, "--first", 30, "--last", 31], id="one-pause"),
        pytest.param(["--slow", 0, "--part", "code", "--delay", 0.6, "--every", 10], id="logging"),
    ],
)
def test_nobody_is_named(doctor, arguments):
    run = doctor(job(*arguments, "--step", 0.1, "--steps", 100))
    assert (run.wait(), run.verdict["stragglers"], timing(run)["count"]) == (0, [], 3)
    assert " makes each step " not in run.stderr


def test_pauses_that_move_get_a_note(doctor):
    run = doctor(job("--moving", "--part", "loader", "--delay", 0.15))
    run.until(lambda: "in the DataLoader move from rank to rank" in run.stderr, "the note")
    run.resume()
    assert (run.wait(), run.verdict["stragglers"]) == (0, [])


def test_a_pipelines_uneven_stages_name_nobody(doctor, tmp_path):
    body = """
        rank, device = start()
        data = torch.ones(4)
        for step in range(40):
            if rank > 0:
                dist.recv(data, rank - 1)
            time.sleep(0.2 if rank == 2 else 0.02)
            if rank < 3:
                dist.send(data, rank + 1)
            dist.all_reduce(data)
        finish()
    """
    run = doctor(forked(4, write_script(tmp_path, body)))
    assert (run.wait(), run.verdict["stragglers"], timing(run)["count"]) == (0, [], 4)


def test_it_can_be_turned_off(doctor):
    run = doctor(job("--slow", 1, "--delay", 0.2, "--steps", 30), env={"NCCL_DOCTOR_STRAGGLERS": "0"})
    assert (run.wait(), run.verdict["stragglers"], timing(run)) == (0, [], None)


def test_an_exception_from_a_signal_handler_is_not_lost_in_a_garbage_collection(doctor, tmp_path):
    body = """
        import gc
        rank, device = start()
        while not gc.callbacks:
            dist.all_reduce(torch.ones(4))
        def ring(*_):
            raise TimeoutError
        signal.signal(signal.SIGALRM, ring)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            for _ in range(100):
                gc.collect()
        except TimeoutError:
            print("caught")
    """
    run = doctor(forked(1, write_script(tmp_path, body)))
    assert (run.wait(), run.stdout) == (0, "caught\n")
