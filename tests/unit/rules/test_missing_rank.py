from nccl_doctor.analysis.rules.missing_rank import missing_rank
from tests.support.jobs import SLEEP, Gist, asleep, call, gist, is_silent, job, rank, verdict, waiting


def test_a_rank_that_sleeps_while_the_others_wait():
    stuck = job(*waiting(0, 1), asleep(2))
    assert gist(stuck) == Gist("missing-rank", "missing-rank", "likely", [2])
    assert "may only be slow" in verdict(stuck).summary


def test_a_recv_waits_for_a_send():
    receiver = rank(0, [call("recv", peer=1)], completed=0)
    summary = verdict(job(receiver, rank(1, [], SLEEP))).summary
    assert "rank 1 (node node, pid 101) has not called the send to rank 0 on world" in summary


def test_a_short_wait():
    assert is_silent(missing_rank, job(*waiting(0, 1, waited=5.0), asleep(2)))


def test_a_wait_too_young_to_have_been_timed():
    assert verdict(job(*waiting(0, 1, quiet={}), asleep(2))).kind == "healthy"


def test_one_rank_that_makes_a_call_of_its_own_is_a_suspect_too():
    caller = rank(0, [call()] * 4 + [call("all_gather", line=15)], completed=4)
    assert gist(job(caller, asleep(1), asleep(2))) == Gist("missing-rank", "missing-rank", "unknown", [], [0, 1, 2])
