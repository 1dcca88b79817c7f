"""Gloo aborts a rank on data of the wrong size. The agent may find a peer's exit before it finds that abort."""

import signal

import pytest
from msgspec.structs import replace

from nccl_doctor.model import Ending, Failure, Outcome, Splits, State, Wait
from tests.support.jobs import call, exited, inside, job, rank, verdict

RESET = Failure("RuntimeError", "[gloo/transport/tcp/pair.cc:537] Read error: Connection reset by peer.", inside("x"))
EVEN = (32, 32, 32)


def ranks(fault):
    """Rank 2 has the fault in its fourth call. Its peers get through that call, and lose it in the next."""
    name = "all_to_all" if fault == "splits" else "all_reduce"
    usual, barrier = replace(call(name, backend="gloo"), sync=True), call("barrier", backend="gloo", line=11)
    last = replace(usual, numel=2) if fault == "size" else usual
    for number in range(3):
        process = rank(number, [usual] * 3 + ([last] if number == 2 else [usual, barrier]), waited=0.05)
        ops = [replace(op, splits=Splits(8, EVEN, EVEN)) if op.call.name == "all_to_all" else op for op in process.ops]
        ops = [replace(op, state=State.UNKNOWN, stream=None, waited_on=None) for op in ops]
        if number < 2:
            ops[-1] = replace(ops[-1], state=State.FAILED, wait=Wait.NONE, error=RESET)
        else:
            ops[-1] = replace(ops[-1], wait=Wait.BLOCKED, splits=ops[-1].splits and Splits(8, EVEN, (24, 32, 32)))
        yield replace(process, ops=ops)


def ended(fault, status, found_at):
    *peers, last = ranks(fault)
    last = replace(last, ending=Ending(found_at, status), samples=[], unresponsive=True)
    return verdict(job(*(exited(peer, 1, RESET) for peer in peers), last, outcome=Outcome("exited", 1)))


@pytest.mark.parametrize("found_at", [0.9, 1.004, 1.5])
@pytest.mark.parametrize("status", [-signal.SIGABRT, None])
@pytest.mark.parametrize("fault", ["splits", "size"])
def test_the_order_in_which_deaths_are_found_does_not_hide_a_mismatch(fault, status, found_at):
    found = ended(fault, status, found_at)
    assert (found.kind, found.culprits) == ("collective-mismatch", [2])


@pytest.mark.parametrize("status", [-signal.SIGABRT, -signal.SIGTERM, None])
def test_without_a_mismatch_a_death_that_is_found_late_is_not_blamed(status):
    assert ended("none", status, 1.004).culprits == []
