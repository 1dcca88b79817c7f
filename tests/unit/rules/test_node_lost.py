from msgspec.structs import replace

from nccl_doctor.analysis.rules.node_lost import node_lost
from nccl_doctor.model import (
    Outcome,
    SilentNode,
)
from tests.support.jobs import (
    Gist,
    gist,
    is_silent,
    job,
    verdict,
    waiting,
)


def without_a_node(silent_for, **fields):
    ranks = waiting(0, 1, seen_at=160.0)
    for process in ranks:
        process.ops = [replace(op, called_at=95.0 + op.index) for op in process.ops]
    node = SilentNode("gpu-a02", (2, 3), silent_for, silent_for + 1, **fields)
    return job(*ranks, size=4, hidden=frozenset({2, 3}), silent_nodes=[node], outcome=Outcome(stalled=True))


def test_a_node_that_went_silent_when_the_job_stalled():
    stuck = without_a_node(60.0)
    assert gist(stuck) == Gist("node-lost", "rank-frozen", "likely", [2, 3])
    assert (verdict(stuck).hosts, verdict(stuck).cause) == (["gpu-a02"], "machine")


def test_a_node_that_went_silent_long_before():
    assert is_silent(node_lost, without_a_node(600.0))


def test_a_node_of_which_only_the_link_is_known_to_be_lost():
    stuck = without_a_node(60.0)
    stuck.silent_nodes = [replace(stuck.silent_nodes[0], at_least=-1.0)]
    assert gist(stuck) == Gist("ranks-not-visible", "inconclusive", "unknown", [])
    assert (verdict(stuck).hosts, "link from gpu-a02" in verdict(stuck).why) == ([], True)


def test_a_node_whose_ranks_are_known_to_run():
    assert is_silent(node_lost, without_a_node(60.0, is_running=True))
