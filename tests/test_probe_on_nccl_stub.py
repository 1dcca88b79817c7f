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
        script = write_script(tmp_path, body, imports="from stub import block_on_device, join")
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
