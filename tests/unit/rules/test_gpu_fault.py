import signal

import pytest

from nccl_doctor.model import Failure, Outcome, Symptom
from tests.support.jobs import (
    ECC,
    SLEEP,
    Gist,
    asleep,
    at,
    call,
    exited,
    gist,
    gpu,
    job,
    node,
    on_two_nodes,
    port,
    rank,
    verdict,
    waiting,
)

BROKEN = node(gpus=(gpu(0), gpu(1, ECC, Symptom("recovery", True, text="Reset"))))
LAUNCH_FAILURE = Failure("RuntimeError", "CUDA error: unspecified launch failure", at(30))


def test_the_rank_on_a_failed_gpu_is_named_where_the_calls_single_nobody_out():
    stalled = on_two_nodes(BROKEN, node("other", gpus=(gpu(2), gpu(3))))
    assert gist(stalled) == Gist("gpu-fault", "device-stall", "likely", [1])
    found = verdict(stalled)
    assert (found.cause, found.hosts, found.warnings) == ("machine", ["node"], [])
    assert found.summary.endswith(
        "GPU 1 of node (rank 1) has had 3 uncorrectable ECC errors since the job began and asks for a reset."
    )
    assert found.notes == ["No hardware fault shows in the GPUs of other."]


def test_a_fault_starts_no_report_before_the_stall_threshold():
    found = verdict(job(*waiting(0, 1, waited=3.0), machines=[BROKEN]))
    assert (found.kind, len(found.warnings)) == ("healthy", 1)


@pytest.mark.parametrize("device", [gpu(5, ECC, is_used=False), gpu(1, Symptom("throttled", False, text="heat"))])
def test_an_unused_or_merely_hot_gpu_is_a_note(device):
    found = verdict(on_two_nodes(node(gpus=(device,))))
    assert (found.kind, found.hosts, found.warnings) == ("inconclusive", [], [])
    assert found.notes[0].startswith(f"{device.name} of node")


def test_a_gpu_whose_rank_is_unknown_names_only_its_host():
    found = verdict(on_two_nodes(node(gpus=(gpu(5, ECC, is_used=None),))))
    assert (found.kind, found.cause, found.culprits, found.hosts) == ("device-stall", "machine", [], ["node"])


@pytest.mark.parametrize("broken", [1, 2])
def test_a_mismatch_stays_a_bug_in_the_code(broken):
    odd = rank(2, [*[call()] * 4, call("broadcast", peer=0)], completed=4)
    found = verdict(job(*waiting(0, 1, 3), odd, machines=[node(gpus=(gpu(broken, ECC),))]))
    assert (found.kind, found.cause, found.culprits) == ("collective-mismatch", "code", [2])
    assert found.warnings[0].startswith(f"GPU {broken} of node")


def test_an_absent_rank_is_not_excused_by_another_ranks_gpu():
    found = verdict(job(*waiting(0, 1, 3), asleep(2), machines=[BROKEN]))
    assert (found.kind, found.culprits, len(found.warnings)) == ("missing-rank", [2], 1)


def test_the_neighbour_that_seems_stalled_is_not_blamed():
    ranks = (rank(n, [call()] * 5, completed=count) for n, count in enumerate((4, 4, 3, 4)))
    found = verdict(job(*ranks, machines=[BROKEN]))
    assert (found.culprits, found.suspects, "stopped" in found.why) == ([1], [], False)


@pytest.mark.parametrize(
    ("dead", "status", "error", "expected"),
    [
        (1, 1, LAUNCH_FAILURE, ("rank-died", "machine", [1])),
        (1, -signal.SIGABRT, None, ("rank-died", "machine", [1])),
        (2, 1, LAUNCH_FAILURE, ("device-stall", "machine", [1])),
        (1, 1, Failure("KeyError", "'label'", at(30)), ("rank-died", "code", [1])),
        (2, -signal.SIGKILL, None, ("rank-died", "unknown", [2])),
    ],
)
def test_a_crash_is_the_machines_only_if_a_gpu_can_cause_it(dead, status, error, expected):
    others = waiting(*({0, 1, 2} - {dead}))
    found = verdict(job(*others, exited(asleep(dead), status, error), machines=[BROKEN]))
    assert (found.kind, found.cause, found.culprits) == expected


def test_a_job_that_finished_gets_a_warning():
    ranks = (exited(rank(n, [call()], SLEEP, completed=1)) for n in range(2))
    found = verdict(job(*ranks, outcome=Outcome("exited", 0), machines=[BROKEN]))
    assert (found.kind, found.hosts, len(found.warnings)) == ("healthy", [], 1)


def test_a_failed_gpu_does_not_hide_a_failed_port_that_no_finding_rests_on():
    broken = node(gpus=(gpu(1, ECC),), ports=(port(Symptom("down", True)),))
    found = verdict(job(*waiting(0, 1), machines=[broken]))
    assert found.summary.startswith("Hardware: GPU 1 of node")
    assert found.warnings == ["Port mlx5_0:1 of node has gone down."]


def test_a_device_in_the_finding_does_not_hide_one_whose_name_begins_alike():
    hot = gpu(5, Symptom("throttled", False, text="heat"), is_used=None)
    nodes = node("gpu-10", gpus=(gpu(5, ECC, is_used=None),)), node("gpu-1", gpus=(hot,))
    found = verdict(on_two_nodes(*nodes))
    assert found.hosts == ["gpu-10"]
    assert found.notes[0] == "GPU 5 of gpu-1 is throttled by heat."
