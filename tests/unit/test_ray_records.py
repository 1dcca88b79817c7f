"""How the records of Ray's workers are sorted into worlds, and how the probe gets into a runtime_env."""

import json
import os

import pytest

from nccl_doctor.analysis.attempts import assess_all
from nccl_doctor.evidence.run.build_job import jobs_of
from nccl_doctor.model import Outcome
from nccl_doctor.node.agent.ray_facts import killed_for_memory
from nccl_doctor.node.probe import layout, local_dir, ray_env
from nccl_doctor.rundir import schema
from nccl_doctor.rundir.schema import (
    Part,
    Snapshot,
    StoredCall,
    StoredEvent,
    StoredGroup,
    StoredJoin,
    StoredProcess,
    StoredRay,
    StoredSignature,
)


def actor(name, *worlds, rank=0, port=1, has_left=False, kind="Worker"):
    """An actor that has made so many all_reduces in each of its worlds. With None, it is still joining that world."""
    stored = StoredProcess(ord(name), 1, 0.0, quiet={0: 60.0})
    for number, steps in enumerate(worlds, 1):
        stored.join = StoredJoin(rank, 2, f"head:{port}")
        stored.groups.append(StoredGroup(number, "0", number, None, 2, "world", False, None, 0))
        stored.signatures[2 * number] = StoredSignature("init_process_group", number, sync=True)
        stored.signatures[2 * number + 1] = StoredSignature("all_reduce", number, "gloo")
        for seq in range((steps or 0) + 1):
            index, state = len(stored.calls) + 1, "called" if steps is None else "completed"
            signature = 2 * number + bool(seq)
            stored.calls.append(StoredCall(index, seq, 0, 1, 0, 0, 0, 0, number, 0, signature, 0, 0, 0, state, "none"))
    stored.events = [StoredEvent("leave", 9.0)] if has_left else []
    is_idle = worlds[-1:] != (None,)
    method = "step" if is_idle else "join"
    stored.ray = StoredRay("actor", kind, name, is_idle=is_idle, method=method, counts={method: 1}, joined=len(worlds))
    return stored


def jobs(*processes):
    return jobs_of([Part(schema.FORMAT, Outcome(), snapshots=[Snapshot("head", [], list(processes))])])


def names(job):
    return {process.rank: process.actor.name for process in job.processes}


@pytest.mark.parametrize(("has_left", "port"), [(True, 1), (True, 2), (False, 2)])
def test_an_actor_that_joins_a_second_world_is_matched_with_its_new_peer(has_left, port):
    found = jobs(actor("a", 3, has_left=has_left), actor("b", 3, 2, port=port), actor("c", 2, rank=1, port=port))
    assert [names(job) for job in found] == [{0: "b", 1: "c"}]
    assert assess_all(found).verdict.kind == "healthy"


@pytest.mark.parametrize("has_left", [True, False])
def test_an_actor_that_was_not_called_to_join_again_is_the_missing_rank(has_left):
    verdict = assess_all(jobs(actor("a", 3, None), actor("b", 3, rank=1, has_left=has_left))).verdict
    assert (verdict.findings[0].rule, verdict.culprits) == ("actor-not-called", [1])
    assert "actor b" in verdict.summary


def test_an_actor_of_another_class_is_not_taken_for_the_missing_rank():
    assert [names(job) for job in jobs(actor("a", None), actor("b", kind="Logger"))] == [{0: "a"}]


def test_two_worlds_that_start_together_stay_apart():
    assert [names(job) for job in jobs(actor("a", None), actor("b", None, rank=1, port=2))] == [{0: "a"}, {1: "b"}]


def test_only_the_worker_that_the_raylet_selected_was_killed_for_memory(tmp_path):
    (tmp_path / "raylet.out").write_text(
        "(raylet) node_manager.cc:3218: Killing 1 worker(s), kill details: Memory on the node (IP: 10.0.0.2, ID: 59) "
        "was 63.36GB used / 64.00GB limit (0.990000)\nConsidered workers: [\n"
        "Selected to kill: (Actor(ec): task name=w1:Worker.__init__, pid=1340, actual memory used=0.18GB)\n"
        "(Actor(ed): task name=w0:Worker.__init__, pid=1341, actual memory used=9.00GB)\n]\n"
    )
    assert [killed_for_memory(str(tmp_path), pid) for pid in (1340, 1341, 134)] == ["63.36 of 64.00 GB", "", ""]


class RuntimeEnv(dict):
    serialize = dict.copy
    deserialize = classmethod(lambda cls, fields: cls(fields))


def sent(runtime_env, **options):
    return ray_env._get_runtime_env_info(lambda given, **_: given)(runtime_env, **options)


def test_a_runtime_env_is_changed_only_where_workers_would_not_inherit_the_probe(monkeypatch):
    probe, own = local_dir.original_probe(), RuntimeEnv(env_vars={"PYTHONPATH": "/mine", "A": "1"}, pip=["x"])
    assert sent(RuntimeEnv(), is_job_runtime_env=True) == {}
    assert sent(own) == sent(sent(own)) == {"env_vars": {"PYTHONPATH": f"{probe}:/mine", "A": "1"}, "pip": ["x"]}
    assert own["env_vars"]["PYTHONPATH"] == "/mine"
    monkeypatch.setattr(ray_env, "joins_running_cluster", True)
    assert sent(RuntimeEnv(), is_job_runtime_env=True)["env_vars"]["PYTHONPATH"] == f"{probe}:$PYTHONPATH"


def test_a_worker_keeps_the_clusters_own_debug_settings(monkeypatch):
    ours = {"NCCL_DEBUG": "Info", "NCCL_DEBUG_FILE": "/tmp/log", "TORCH_FR_BUFFER_SIZE": "2000"}
    monkeypatch.setattr(os, "environ", {"NCCL_DEBUG": "WARN", layout.RAY_VARIABLE: json.dumps(ours)})
    monkeypatch.setattr(local_dir, "local_directory", str)
    ray_env._adopt_settings()
    wanted = {"NCCL_DEBUG": "WARN", "TORCH_FR_BUFFER_SIZE": "2000", layout.DEFAULTS_VARIABLE: "TORCH_FR_BUFFER_SIZE"}
    assert os.environ == wanted
