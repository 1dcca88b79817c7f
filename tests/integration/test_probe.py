"""What the probe records of real torch programs, and that they do not notice it."""

import shutil
import subprocess
from pathlib import Path

import pytest

from nccl_doctor.evidence.run.directory import read_run
from nccl_doctor.node.rundir_paths import RunDir
from tests.support.harness import forked, write_script
from tests.support.workloads import EVERY_CALL


@pytest.fixture
def record(doctor, tmp_path):
    def run(body, ranks=2):
        job = doctor(forked(ranks, write_script(tmp_path, body)))
        assert (job.wait(), job.verdict["kind"]) == (0, "healthy"), job.stderr
        assert "nccl-doctor" not in job.stderr
        assert "deprecated" not in job.stderr
        (recorded,) = read_run(RunDir(job.dir))
        return {process.rank: process for process in recorded.processes}

    return run


def test_every_kind_of_call_is_recorded_with_its_arguments(record):
    ranks = record(EVERY_CALL)
    calls = [(op.call.name, op.seq, op.call.peer, op.call.numel) for op in ranks[1].ops]
    assert calls[:9] == [
        ("init_process_group", None, None, 0),
        ("all_reduce", 1, None, 2),
        ("broadcast", 2, 1, 2),
        ("reduce", 3, 0, 2),
        ("all_gather", 4, None, 4),
        ("gather", 5, 0, 2),
        ("scatter", 6, 0, 2),
        ("reduce_scatter", 7, None, 4),
        ("all_to_all", 8, None, 2),
    ]
    assert [call[:3] for call in calls[9:]] == [
        ("monitored_barrier", 9, None),
        ("recv", 1, 0),
        ("new_group", None, None),
        ("broadcast", 1, 1),
        ("barrier", 10, None),
    ]
    ops = ranks[1].ops
    assert (ops[1].call.reduce_op, ops[10].call.lane, ops[12].call.dtype) == ("max", "tag 5", "int64")
    assert ops[1].call.path[0].source == "dist.all_reduce(t, dist.ReduceOp.MAX)"
    assert ranks[0].groups == ranks[1].groups


def test_ddp_fsdp_and_compiled_collectives_are_recorded_at_the_users_line(record):
    ranks = record("""
        from torch.distributed import _functional_collectives as functional
        from torch.distributed.fsdp import fully_shard
        start()
        ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        ddp(torch.ones(2)).sum().backward()
        sharded = fully_shard(torch.nn.Linear(2, 2))
        loss = sharded(torch.ones(2)).sum()
        loss.backward()
        def plus_one(x):
            return functional.all_reduce(x, "sum", dist.group.WORLD) + 1
        total = torch.compile(plus_one, backend="aot_eager", fullgraph=True)
        assert total(torch.ones(1)).item() == 3
        finish()
    """)
    # The outermost frame is fork_ranks.py's.
    calls = {(op.call.name, op.call.path[-2].source) for op in ranks[0].ops}
    assert calls >= {
        ("all_reduce", "ddp(torch.ones(2)).sum().backward()"),
        ("all_gather", "loss = sharded(torch.ones(2)).sum()"),
        ("reduce_scatter", "loss.backward()"),
        ("all_reduce", "assert total(torch.ones(1)).item() == 3"),
    }
    assert ranks[0].steps == 2
    assert [op.call.name for op in ranks[0].ops] == [op.call.name for op in ranks[1].ops]


def test_loader_workers_and_helpers_are_not_ranks(record):
    ranks = record("""
        import subprocess
        rank, _ = start()
        for batch in torch.utils.data.DataLoader(range(4), num_workers=2):
            dist.all_reduce(batch)
        rank == 0 and subprocess.run([sys.executable, "-c", "import torch.distributed; 1 / 0"])
        finish()
    """)
    assert sorted(ranks) == [0, 1]
    assert [loader.batches for loader in ranks[0].loaders] == [4]


def test_refused_calls_remade_worlds_and_freed_tensors_are_as_without_the_probe(record):
    ranks = record("""
        import pickle, weakref
        rank, _ = start()
        if rank == 0:
            try:
                dist.all_gather([torch.ones(1), torch.ones(2)], torch.ones(1))
            except RuntimeError:
                pass
        tensor = torch.ones(1)
        work = dist.all_reduce(tensor, async_op=True)
        assert work.wait() is True
        references = weakref.ref(work), weakref.ref(dist.group.WORLD)
        del work
        finish()
        assert [reference() for reference in references] == [None, None]
        assert pickle.loads(pickle.dumps(os._exit)) is os._exit
        start(init_method="file://" + os.path.abspath("store"), rank=rank, world_size=2)
        finish()
    """)
    finished = [[(op.call.name, op.call.group, op.seq) for op in ranks[r].ops if not op.error] for r in (0, 1)]
    assert finished[0] == finished[1]
    assert len(set(ranks[0].groups)) == 2


def python39():
    candidates = [shutil.which("python3.9"), *Path.home().glob(".pyenv/versions/3.9*/bin/python")]
    return next((c for c in candidates if c and subprocess.run([c, "-V"], capture_output=True).returncode == 0), None)


def test_the_probe_and_the_agent_run_on_python_3_9_beside_a_torch_that_lacks_every_private_api(doctor, tmp_path):
    if (python := python39()) is None:
        pytest.skip("no Python 3.9 here")
    package = tmp_path / "torch" / "distributed"
    package.mkdir(parents=True)
    (package.parent / "__init__.py").touch()
    (package / "__init__.py").write_text("from .distributed_c10d import *\n")
    (package / "distributed_c10d.py").write_text(
        "is_initialized = bool\n"
        "def init_process_group(backend, init_method=None, timeout=None, world_size=1, rank=0, store=None): pass\n"
    )
    # Real torch takes far longer to import than the rank's agent takes to start.
    code = (
        "import glob, time, torch.distributed as dist; dist.init_process_group('gloo')\n"
        "while len(glob.glob('run/nodes/*/heartbeat.json')) < 2: time.sleep(0.05)\n"
        "raise KeyError('mine')"
    )
    run = doctor(["env", f"NCCL_DOCTOR_LOCAL={tmp_path}/another-node", str(python), "-c", code])
    assert (run.wait(), run.verdict["kind"], run.verdict["culprits"]) == (1, "rank-died", [0])
    assert "KeyError ('mine')" in run.verdict["summary"]
