"""Real ranks on a C++ backend that behaves as ProcessGroupNCCL does towards its caller."""

import os
import shutil
import subprocess
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import pytest

from .harness import SCENARIOS, forked, write_script

STUB = Path(__file__).with_name("nccl_stub")

pytestmark = [
    pytest.mark.skipif(shutil.which("g++") is None, reason="the stub backend needs g++"),
    pytest.mark.xdist_group("nccl_stub"),
]


@pytest.fixture(scope="module")
def stub_path(tmp_path_factory):
    built = tmp_path_factory.mktemp("stub")
    torch = Path(find_spec("torch").origin).parent
    includes = [torch / "include", torch / "include/torch/csrc/api/include", sysconfig.get_path("include")]
    command = [
        "g++",
        "-std=c++20",
        "-shared",
        "-fPIC",
        "-w",
        "-fvisibility=hidden",
        *(f"-I{i}" for i in includes),
    ]
    libraries = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    subprocess.run([*command, STUB / "backend.cpp", "-o", built / "stub_backend.so", *libraries], check=True)
    return os.pathsep.join(map(str, (built, STUB, SCENARIOS)))


@pytest.fixture
def diagnose(doctor, tmp_path, stub_path):
    def run(ranks, body, *flags):
        script = write_script(tmp_path, body, imports="from stub import block_on_device, cuda, join, report")
        job = doctor(forked(ranks, script), "--kill-after", "0", *flags, env={"PYTHONPATH": stub_path})
        assert job.wait() == 124, job.stderr
        verdict = job.verdict
        return (
            verdict["kind"],
            verdict["confidence"],
            verdict["culprits"],
            [s["source"] for s in verdict["sites"]],
        )

    return run


def test_a_mismatch_is_found_behind_a_host_that_ran_ahead(diagnose):
    body = """
        rank = join()
        for step in range(30):
            if (rank, step) == (2, 4):
                dist.broadcast(torch.ones(4), 0)
            assert dist.all_reduce(torch.ones(4)) is None
        block_on_device(finished=4)
    """
    kind, confidence, culprits, sources = diagnose(3, body)
    assert (kind, confidence, culprits) == ("collective-mismatch", "proven", [2])
    assert "dist.broadcast(torch.ones(4), 0)" in sources


def test_a_device_that_falls_behind_its_peers_is_a_device_stall(diagnose):
    body = """
        rank = join()
        for step in range(10):
            dist.all_reduce(torch.ones(4), async_op=True).wait()
        block_on_device(finished=5 if rank == 1 else 6)
    """
    assert diagnose(3, body, "--stall-after", "3")[:3] == ("device-stall", "likely", [1])


def test_batches_pair_off_in_order_whatever_their_tags(diagnose):
    body = """
        rank = join()
        for step in range(3 if rank == 0 else 6):
            batch = [
                dist.P2POp(dist.irecv, torch.ones(4), 1 - rank, tag=rank),
                dist.P2POp(dist.isend, torch.ones(4), 1 - rank, tag=7),
            ]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
        block_on_device(finished=3)
    """
    assert diagnose(2, body, "--stall-after", "3")[:3] == ("missing-rank", "likely", [0])


def test_a_device_stall_shows_while_the_ranks_are_inside_a_barrier(diagnose):
    body = """
        rank = join()
        for step in range(5):
            dist.all_reduce(torch.ones(4))
        report(enqueued=6, completed=4 if rank == 1 else 5)
        dist.barrier()
    """
    assert diagnose(3, body, "--stall-after", "3")[:3] == ("device-stall", "likely", [1])


def test_a_status_that_has_stuck_behind_a_slow_rank_is_no_device_stall(diagnose):
    body = """
        rank = join()
        for step in range(4 if rank == 3 else 5):
            dist.all_reduce(torch.ones(4))
        block_on_device(finished=3 if rank == 0 else 4)
    """
    assert diagnose(4, body, "--stall-after", "3")[:3] == ("missing-rank", "likely", [3])


def test_calls_that_a_graph_replays_on_some_ranks_prove_no_mismatch(diagnose):
    body = """
        rank = join()
        dist.all_reduce(torch.ones(4))
        if rank == 0:  # It warms up on a new shape and captures that, while its peers replay theirs.
            dist.all_reduce(torch.ones(8))
            cuda["is_capturing"] = True
            dist.all_reduce(torch.ones(8))
            cuda["is_capturing"] = False
        dist.broadcast(torch.ones(1), 1)
        block_on_device(finished=1)
    """
    assert diagnose(3, body, "--stall-after", "3")[:3] == ("inconclusive", "unknown", [])


@pytest.mark.parametrize(("stream", "expected"), [("0", ("proven", [2])), ("id(group)", ("unknown", []))])
def test_groups_in_another_order_are_a_deadlock_only_on_one_stream(diagnose, stream, expected):
    body = f"""
        rank = join()
        groups = [dist.new_group(), dist.new_group()]
        for step in range(4):
            for group in groups[::-1] if (rank, step) == (2, 3) else groups:
                cuda["stream"] = {stream}
                dist.all_reduce(torch.ones(4), group=group)
        time.sleep(1000)
    """
    assert diagnose(3, body, "--stall-after", "3")[:3] == ("group-order", *expected)


def test_the_status_is_not_read_while_a_communicator_may_be_in_the_making(doctor, tmp_path, stub_path):
    body = """
        import threading
        join()
        recorder = sys.modules["_nccl_doctor_probe.probe.recorder"].active
        threading.Thread(target=dist.barrier, daemon=True).start()
        while recorder.ring.calls < 2:
            time.sleep(0.05)
        reads = []
        torch._C._distributed_c10d._dump_nccl_trace_json = lambda *_: reads.append(1)
        sys.modules["_nccl_doctor_probe.probe.poller"].Poller(recorder)._publish(2)
        os._exit(len(reads))
    """
    script = write_script(tmp_path, body, imports="from stub import join")
    assert doctor(forked(1, script), env={"PYTHONPATH": stub_path}).wait() == 0
