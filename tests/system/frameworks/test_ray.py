"""Real Ray on two nodes. The tests share one cluster, which was started without nccl-doctor."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support.frameworks import KILL, assert_healthy, position
from tests.support.harness import LIMIT, SCENARIOS, analyze, wait_for
from tests.support.ray_lab import ADDRESSES, RayLab

SOON = ["--stall-after", "8", *KILL]

# Another user's job, which prints what its long-lived actor knows of itself.
BYSTANDER = """
import os, sys, ray

@ray.remote
class Bystander:
    def describe(self):
        return os.getpid(), "_nccl_doctor_probe" in sys.modules

ray.init(sys.argv[1], namespace="others", logging_level="ERROR")
actor = Bystander.options(name="it", lifetime="detached", get_if_exists=True, resources={"other": 1}).remote()
print("bystander", *ray.get(actor.describe.remote()))
"""


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    assert os.geteuid() == 0, "the lab makes namespaces, which needs root"
    lab = RayLab(tmp_path_factory.mktemp("ray"))
    try:
        lab.up()
        yield lab
    finally:
        lab.down()


@pytest.fixture(scope="module")
def cluster(nodes):
    nodes.start_ray()
    return nodes


@pytest.fixture
def drive(nodes, runs, tmp_path):
    def start(script, *arguments, flags=SOON, **options):
        runs.append(nodes.run(tmp_path, script, *arguments, flags=flags, **options))
        return runs[-1]

    return start


def status(run):
    """Ray Train starts eight processes in turn, and most of them import torch. On a busy machine that takes minutes."""
    return run.process.wait(3 * LIMIT)


def gist(run):
    verdict = run.verdict
    assert json.loads(analyze(run.dir, "--json").stdout)["summary"] == verdict["summary"]
    files = {entry["file"] for entry in (*verdict["sites"], *verdict["positions"])} - {None}
    assert {Path(file).parent for file in files} == {SCENARIOS}, run.stderr
    return verdict["findings"][0]["rule"], verdict["culprits"], verdict["suspects"]


def said(run):
    return "\n".join(line for line in run.stderr.splitlines() if line.startswith("nccl-doctor"))


def longest_pause(run):
    beats = (json.loads(path.read_text()) for path in run.dir.glob("nodes/*/heartbeat.json"))
    return min((pulse["quiet"] for beat in beats for pulse in beat["quiet"]), default=0)


def test_a_driver_that_starts_ray_forgets_an_async_actor_at_init_process_group(drive):
    run = drive("ray_actor_not_called.py", "--init", "--async", cluster=False, flags=["--stall-after", "15", *KILL])
    assert status(run) == 124, run.stderr
    assert gist(run) == ("actor-not-called", [1], [])
    assert "actor worker1" in run.verdict["summary"]
    assert "worker.join.remote(" in run.verdict["sites"][0]["source"]
    wait_for(lambda: not run.processes(), "the driver's Ray to end")


def test_an_actor_that_was_not_called_is_named_and_only_this_job_is_ended(cluster, drive):
    def bystander():
        return cluster.output("head", sys.executable, "-c", BYSTANDER, f"{ADDRESSES['head']}:6379").split()[-2:]

    before = bystander()
    run = drive("ray_actor_not_called.py", "--threaded")
    assert status(run) == 124, run.stderr
    assert gist(run) == ("actor-not-called", [1], [])
    assert "(actor worker1, node other" in run.verdict["summary"]
    assert run.verdict["sites"][0]["source"] == "ray.get([worker.step.remote() for worker in chosen])"
    assert "all_reduce" in position(run.verdict, 0)["source"]
    wait_for(lambda: not cluster.actors("Worker"), "the job's actors to end")
    assert bystander() == before == [before[0], "False"]


def test_healthy_actors_with_their_own_runtime_env_in_several_worlds_are_silent(cluster, drive):
    run = drive("ray_healthy_actors.py")
    run.until(lambda: "idle" in run.stdout)
    run.until(lambda: longest_pause(run) > 12, "the actors to have been idle for longer than --stall-after")
    run.resume()
    assert_healthy(status(run), run.verdict, said(run))
    assert "by the hook /of-actor\n" in run.stdout
    snapshot = json.loads((run.dir / "nodes" / "other" / "snapshot.json").read_text())
    assert [process["join"]["rank"] for process in snapshot["processes"] if process.get("join")] == [1]


def test_a_healthy_job_of_ray_train_is_silent(cluster, drive):
    run = drive("ray_train_diverged.py", "--fixed", flags=KILL)
    assert_healthy(status(run), run.verdict, said(run))
    assert "done" in run.stdout


def test_a_worker_of_ray_train_that_diverged(cluster, drive):
    run = drive("ray_train_diverged.py", flags=KILL)
    assert status(run) == 124, run.stderr
    assert gist(run) == ("rank-only-collective", [0], [])
    assert "actor RayTrainWorker" in run.verdict["summary"]
    assert position(run.verdict, 0)["source"] == "dist.all_reduce(loss)"


def test_a_worker_of_ray_train_that_alone_reports(cluster, drive):
    run = drive("ray_train_diverged.py", "--report", flags=["--stall-after", "15", *KILL])
    assert status(run) == 124, run.stderr
    assert gist(run) == ("ray-train-report", [0], [])
    assert position(run.verdict, 0)["source"].startswith("ray.train.report(")
    assert position(run.verdict, 0)["doing"] == "in ray.train.report"


def test_an_actor_that_ray_killed_for_memory(cluster, drive):
    run = drive("ray_actor_out_of_memory.py", flags=[])
    run.until(lambda: "loading" in run.stdout)
    cluster.use_memory("other", 0.99)
    try:
        assert status(run) == 1, run.stderr
    finally:
        cluster.use_memory("other", 0.1)
    assert gist(run) == ("rank-died", [1], [])
    assert "(actor worker1, node other" in run.verdict["summary"]
    assert "killed by Ray, because the node ran low on memory" in run.verdict["summary"]
    assert "63.36 of 64.00 GB" in run.verdict["why"]
    assert position(run.verdict, 1)["source"] == "time.sleep(3600)"
