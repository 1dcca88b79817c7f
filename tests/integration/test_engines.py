"""Processes that a rank starts are watched if they make a world of their own, and are no ranks otherwise."""

import json

import pytest

from nccl_doctor.evidence.run.assign_ranks import worlds
from nccl_doctor.evidence.run.snapshots import Shared, read_processes
from nccl_doctor.evidence.run.worlds import SeenProcess
from nccl_doctor.rundir import schema
from tests.support.harness import ROOT, forked, write_script

ENGINES = ROOT / "tests" / "support" / "programs" / "engines.py"


def snapshot_of(run):
    (path,) = run.dir.glob("nodes/*/snapshot.json")
    return schema.read(path, schema.Snapshot)


@pytest.mark.parametrize("way", ["subprocess", "spawn", "fork"])
def test_each_ranks_engine_is_a_world_and_needs_no_run_directory_to_start(doctor, way):
    run = doctor(forked(2, ENGINES, way))
    assert run.wait() == 0, run.stderr
    assert run.verdict["kind"] == "healthy", json.dumps(run.verdict)
    trainer, *engines = worlds([SeenProcess(*pair) for pair in read_processes(snapshot_of(run), Shared())])
    assert len(engines) == 2
    for rank, owner in trainer.by_rank.items():
        (engine,) = (world for world in engines if {s.stored.spawner for s in world.members} == {owner.process.pid})
        assert sorted(engine.by_rank) == [0, 1]
        for seen in engine.members:
            assert [op.call.name for op in seen.process.ops].count("all_reduce") == 3 + rank


def test_children_and_grandchildren_that_make_no_world_leave_no_record_and_get_no_thread(doctor, tmp_path):
    body = """
        import subprocess
        start()
        worker = "import sys, threading, torch; print('_nccl_doctor_probe' in sys.modules, threading.active_count())"
        if dist.get_rank() == 0:
            subprocess.run(["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", worker], check=True)
        dist.barrier()
        finish()
    """
    run = doctor(forked(2, write_script(tmp_path, body)))
    assert run.wait() == 0, run.stderr
    assert "True 1\n" in run.stdout
    assert sorted(bool(process.join) for process in snapshot_of(run).processes) == [False, True, True]
