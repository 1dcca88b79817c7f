from msgspec.structs import replace

from nccl_doctor.analysis.worlds.join import join
from nccl_doctor.model import Failure
from tests.support.jobs import SLEEP, Gist, at, call, exited, gist, job, rank, waiting


def beside_a_dead_engine(source="reply = pipe.recv()", died=60.0):
    """Rank 1 has been at `source` for 60 s. The engine, which is rank 2 of the joined Job, ended `died` s ago."""
    engine = replace(exited(rank(0, [call()], completed=1), 1, Failure("KeyError", "'a'", at(3))), seen_at=1.0 + died)
    return join([job(*waiting(0), rank(1, [call()] * 4, source, completed=4)), job(engine)], [])


def test_an_engine_that_died_during_the_wait():
    assert gist(beside_a_dead_engine()) == Gist("other-world-died", "rank-died", "likely", [2])


def test_an_earlier_death_may_have_nothing_to_do_with_it():
    assert gist(beside_a_dead_engine(died=100.0)) == Gist("other-world-died", "rank-died", "unknown", [], [1, 2])


def test_a_rank_that_sleeps_waits_for_nobody():
    assert gist(beside_a_dead_engine(SLEEP)) == Gist("missing-rank", "missing-rank", "likely", [1])
