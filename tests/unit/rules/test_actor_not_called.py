from nccl_doctor.analysis.rules.actor_not_called import actor_not_called
from nccl_doctor.model import Ending, Outcome
from nccl_doctor.model.actors import Actor, Caller
from tests.support.jobs import Gist, asleep, gist, is_silent, job, joining, verdict, waiting

DRIVER = Caller("the driver", "head", 7, "/job/driver.py", 30, "<module>", "ray.get(refs)", "ray.get")
STEPPING = Actor("w0", method="step", counts=(("step", 5),), caller=DRIVER)


def idle(steps, method="step"):
    return Actor("w2", is_idle=True, method=method, counts=(("step", steps),), caller=DRIVER)


def test_an_idle_actor_with_a_call_less_is_shown_at_the_drivers_line():
    stalled = job(*waiting(0, 1, actor=STEPPING), asleep(2, actor=idle(4)))
    assert gist(stalled) == Gist("actor-not-called", "missing-rank", "likely", [2])
    found = verdict(stalled)
    assert [(site.rank, site.file, site.line) for site in found.sites] == [(2, "/job/driver.py", 30)]
    assert "actor w2" in found.summary
    assert "waits in ray.get at driver.py:30" in found.why
    assert "step.remote()" in found.fix


def test_an_actor_that_got_the_call_and_returned_early_is_not_the_drivers_fault():
    stalled = job(*waiting(0, 1, actor=STEPPING), asleep(2, actor=idle(5)))
    assert gist(stalled) == Gist("missing-rank", "missing-rank", "likely", [2])
    assert "has returned from step()" in verdict(stalled).why


def test_an_actor_that_is_busy_in_a_method():
    assert is_silent(actor_not_called, job(*waiting(0, 1, actor=STEPPING), asleep(2, actor=Actor("w2", method="load"))))


def test_several_actors_that_never_joined_are_named_without_guessing_their_ranks():
    waiter = Actor("w0", method="join", counts=(("join", 1),), caller=DRIVER, unjoined=("w1", "w2"))
    found = verdict(job(joining(0, actor=waiter), size=3))
    assert (found.findings[0].rule, found.culprits, found.suspects) == ("actor-not-called", [], [1, 2])
    assert "w1, w2" in found.why


def test_actors_that_are_all_idle_are_healthy():
    resting = job(asleep(0, actor=idle(4)), asleep(1, actor=idle(4)), outcome=Outcome(patience=5, explicit=True))
    assert verdict(resting).kind == "healthy"


def test_a_driver_that_gave_up_waiting_leaves_the_same_verdict():
    ended = {"ending": Ending(70.0, 1, imposed=True)}
    ranks = *waiting(0, 1, actor=STEPPING, **ended), asleep(2, actor=idle(4), **ended)
    assert gist(job(*ranks, outcome=Outcome("exited", 1))) == Gist("actor-not-called", "missing-rank", "likely", [2])
