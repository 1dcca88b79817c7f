"""`nccl-doctor history`, on stored runs of every format and on made-up ones."""

import itertools
import json
import os
import random
import shutil
import time

import pytest

from tests.support.harness import FIXTURES

HOSTS = ["a01", "a02", "a03", "a04"]
DAY = 86400


@pytest.fixture
def history(call, tmp_path):
    def run(*arguments):
        status, out, error = call("history", *map(str, arguments or [tmp_path]), "--json")
        assert (status, error) == (0, "")
        return json.loads(out)

    return run


@pytest.fixture
def make(tmp_path):
    """Writes the small files of a run. Each is a minute younger than the last."""
    numbers = itertools.count()

    def write(kind="healthy", cause="unknown", named=(), hosts=HOSTS, name=None, outcome=None, **fields):
        number = next(numbers)
        run = tmp_path / (name or f"run-{number}")
        for host in hosts:
            (run / "nodes" / host).mkdir(parents=True)
        (run / "run.json").write_text(json.dumps({"format": 5, "tool": "nccl-doctor", "run": f"id{number}"}))
        (run / "outcome.json").write_text(json.dumps(outcome or {"state": "exited", "final": True}))
        verdict = {"kind": kind, "confidence": "likely", "summary": f"Run {number}.", "cause": cause, "hosts": named}
        if kind:
            (run / "verdict.json").write_text(json.dumps(verdict | fields))
        started(run, time.time() - 30 * DAY + 60 * number)
        return run

    return write


def started(run, when):
    os.utime(run / "run.json", (when, when))


def counts(found):
    return {h["host"]: (h["machine"], h["link"], h["unknown"], h["code"]) for h in found["hosts"]}


def repeated(found):
    return [host["host"] for host in found["hosts"] if host["repeated"]]


def test_every_stored_format_is_listed_with_its_verdict(history):
    found = history(FIXTURES)
    runs = {os.path.relpath(run["path"], FIXTURES): run for run in found["runs"]}
    assert {name: (run["command"], run["kind"], run["culprits"]) for name, run in runs.items()}.items() >= {
        "format-1": ("run", "uneven-steps", [2]),
        "format-2/attached": ("attach", "missing-rank", [2]),
        "format-2/frozen": ("run", "rank-frozen", [2, 3]),
        "format-3": ("run", "inconclusive", []),
        "format-4": ("run", "group-order", [3]),
        "format-5": ("run", "missing-rank", [2]),
    }.items()
    assert found["notes"] == []


def copy_of_unshared(directory, when, suffix=""):
    shutil.copytree(FIXTURES / "format-2" / "unshared", directory)
    for run in directory.iterdir():
        manifest = json.loads((run / "run.json").read_text())
        (run / "run.json").write_text(json.dumps(manifest | {"run": manifest["run"] + suffix}))
        started(run, when + (run.name == "node2"))


def test_the_nodes_own_directories_are_one_run_with_the_verdict_of_the_whole_job(history, call, tmp_path):
    copy_of_unshared(tmp_path / "job", time.time())
    whole = json.loads(call("analyze", str(tmp_path / "job"), "--json")[1])
    (run,) = history()["runs"]
    assert whole["culprits"]  # Neither node's own verdict has one.
    assert (run["kind"], run["culprits"], run["hosts"]) == (whole["kind"], whole["culprits"], whole["hosts"])
    assert (run["nodes"], run["partial"], run["other_paths"]) == (2, False, [str(tmp_path / "job" / "node2")])


def test_a_links_other_nodes_are_listed_with_their_leader(history, tmp_path):
    copy_of_unshared(tmp_path / "job", time.time())
    shutil.copytree(tmp_path / "job/node2/nodes/node2", tmp_path / "job/node1/nodes/node2")
    (run,) = history()["runs"]
    assert (run["path"], run["other_paths"]) == (f"{tmp_path}/job/node1", [f"{tmp_path}/job/node2"])


def test_two_starts_of_a_job_with_one_name_stay_apart_and_a_lone_node_is_marked(history, tmp_path):
    for number, ago in enumerate([DAY, 120, 60]):
        copy_of_unshared(tmp_path / str(number), time.time() - ago, str(number))
    shutil.rmtree(tmp_path / "0" / "node2")
    runs = history()["runs"]
    assert [(run["path"], run["other_paths"], run["partial"]) for run in runs] == [
        (f"{tmp_path}/0/node1", [], True),
        (f"{tmp_path}/1/node1", [f"{tmp_path}/1/node2"], False),
        (f"{tmp_path}/2/node1", [f"{tmp_path}/2/node2"], False),
    ]


def test_runs_are_found_at_any_depth_once_each_and_oldest_first(history, make, tmp_path):
    first, second = make(name="z/job/earlier/1"), make(name="z/job")
    third = make(name="a")
    shutil.copytree(third, tmp_path / "backup")
    (tmp_path / "zlatest").symlink_to(second)
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "sacred").mkdir()
    (tmp_path / "sacred" / "run.json").write_text('{"experiment": 1}')
    found = history(tmp_path, tmp_path / "z")
    assert ([run["path"] for run in found["runs"]], found["notes"]) == (list(map(str, [first, second, third])), [])


def test_runs_without_a_verdict_say_whether_they_are_still_going(history, make):
    make(None, outcome={"state": "running"})
    going = make(None, outcome={"state": "running"})
    (going / "nodes" / "a02" / "heartbeat.json").write_text("{}")
    make(None)
    assert [(run["state"], run["kind"]) for run in history()["runs"]] == [
        ("abandoned", None),
        ("running", None),
        ("ended", None),
    ]


def test_a_damaged_run_is_a_note_and_the_others_are_listed(history, make):
    (make() / "verdict.json").write_text('{"kind": "rank-')
    (make() / "run.json").write_bytes(b"\xff\0")
    (make() / "run.json").write_text('{"format": 99, "tool": "nccl-doctor"}')
    (make() / "run.json").unlink()
    make()
    found = history()
    assert sorted(run["state"] for run in found["runs"]) == ["damaged"] * 4 + ["ended"]
    notes = " ".join(found["notes"])
    assert all(text in notes for text in ("verdict.json is damaged", "run.json is damaged", "Upgrade", "No such file"))


def test_a_host_that_fails_twice_is_named_and_one_that_hosts_bugs_is_not(history, make, call, tmp_path):
    for _ in range(5):
        make("uneven-steps", "code", ["a01"])
    make("rank-frozen", "machine", ["a03.cluster.example"])
    last = make("rank-died", "machine", ["a03"], hosts=["a03", "a03+2", "a04"])
    make("rank-died", "machine", ["a02"])
    make(hosts=["a01", "a02"])
    found = history()
    assert counts(found) == {"a03": (2, 0, 0, 0), "a02": (1, 0, 0, 0), "a01": (0, 0, 0, 5)}
    assert repeated(found) == ["a03"]
    assert [found["hosts"][0][name] for name in ("runs", "runs_since", "last_run")] == [8, 1, str(last)]
    text = " ".join(call("history", str(tmp_path))[1].split())
    assert "a03 keeps being implicated: in 2 of its 8 runs" in text
    assert "a01" not in text.partition("Took part in")[2]


def test_of_links_that_keep_failing_the_common_end_is_named(history, make):
    for other in ("a01", "a01", "a04"):
        make("network", "machine", [other, "a02"])
    found = history()
    assert (counts(found)["a02"], repeated(found)) == ((0, 3, 0, 0), ["a02"])


def test_each_finding_counts_against_its_own_host(history, make):
    def finding(cause, rank):
        return {"kind": "rank-died", "confidence": "proven", "summary": "", "cause": cause, "culprits": [rank]}

    run = make("rank-died", "machine", ["a01", "a02"], findings=[finding("machine", 1), finding("code", 0)])
    for rank, host in enumerate(HOSTS):
        snapshot = {"host": host, "processes": [{"join": {"rank": rank, "size": 4, "address": ""}}]}
        (run / "nodes" / host / "snapshot.json").write_text(json.dumps(snapshot))
    assert counts(history()) == {"a02": (1, 0, 0, 0), "a01": (0, 0, 0, 1)}


def test_crashes_of_unknown_cause_count_only_against_a_host_that_stands_out(history, make):
    for _ in range(5):
        make("rank-died", "unknown", ["laptop"], hosts=["laptop"])
        make("inconclusive", "unknown", HOSTS)
    assert history()["hosts"] == []
    chance = random.Random(1)
    for _ in range(60):
        make("rank-died", "unknown", [chance.choice(HOSTS)])
    assert repeated(history()) == []
    for _ in range(50):
        make("rank-died", "unknown", ["a02"])
    assert repeated(history()) == ["a02"]


def test_a_jobs_text_stays_text(call, make, tmp_path):
    for name in ("x\x1b[2J", os.fsdecode(b"\xff")):
        make("rank-died", "machine", ["a\x1b]0;x\x07"], name=name, summary="[bold]Crash\x1b[31m\nforged")
    status, out, _ = call("history", str(tmp_path))
    assert (status, "\x1b" in out, out.count("[bold]Crash [31m forged")) == (0, False, 2)
    assert len(json.loads(call("history", str(tmp_path), "--json")[1])["runs"]) == 2


def test_a_long_history_shows_the_latest_runs_and_counts_them_all(call, make, tmp_path):
    for number in range(300):
        make(*(["rank-died", "machine", ["a02"]] if number < 2 else []))
    out = call("history", str(tmp_path))[1]
    assert (out.count("run-"), "run-299 " in out) == (21, True)
    assert "300 runs: 298 healthy, 2 pointing at a machine." in out
    assert "a02 keeps being implicated" in out
    assert call("history", str(tmp_path), "--all")[1].count("run-") == 301


@pytest.mark.parametrize(
    ("name", "cause"), [("nowhere", "No such file"), ("file", "Not a directory"), ("", "there is no run under")]
)
def test_a_directory_without_runs_is_an_error(name, cause, call, tmp_path):
    (tmp_path / "file").touch()
    status, out, error = call("history", str(tmp_path / name))
    assert (status, out, cause in error) == (2, "", True)
