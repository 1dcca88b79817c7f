"""The stall policy's decisions, with the time passed in."""

from nccl_doctor.launch import stall_policy
from nccl_doctor.launch.stall_policy import Activity, Policy, State
from nccl_doctor.model import Assessment, Verdict

DEFAULT = Policy()
WAITS = frozenset({(0, 7)})


def quiet_for(seconds, mark=1, **more):
    return Activity({("rank", 0, mark): seconds}, **more)


def found(kind="missing-rank", confidence="likely", **more):
    verdict = Verdict(kind=kind, confidence=confidence, summary="", culprits=[1])
    return Assessment(verdict, **{"waits": WAITS, "paused": 30.0, **more})


def healthy(**more):
    return Assessment(Verdict(kind="healthy", confidence="likely", summary=""), **more)


def sample(policy, state, assessment, now, activity=None):
    return stall_policy.after_sample(policy, state, activity or quiet_for(30), assessment, now - 1, now)


def test_a_moving_job_is_never_sampled():
    assert stall_policy.reason_to_sample(DEFAULT, State(), quiet_for(1.4), 1000) is None


def test_a_quiet_thread_is_sampled_early_enough_for_a_verdict_within_ten_seconds():
    assert stall_policy.reason_to_sample(DEFAULT, State(), quiet_for(2), 2)
    assert stall_policy.reason_to_sample(DEFAULT, State(longest_pause=3600), quiet_for(5), 5)
    assert stall_policy.reason_to_sample(Policy(stall_after=600), State(), quiet_for(2), 2)


def test_a_short_torch_timeout_brings_sampling_forward():
    assert stall_policy.reason_to_sample(DEFAULT, State(), quiet_for(0.8, timeout=3), 1)


def test_the_next_sample_ends_when_the_absence_comes_due():
    state = sample(DEFAULT, State(), healthy(paused=24, due_in=6), 24, quiet_for(23)).state
    assert stall_policy.reason_to_sample(DEFAULT, state, quiet_for(28), 28) is None
    assert stall_policy.reason_to_sample(DEFAULT, state, quiet_for(29.2), 29.2)


def test_a_new_wait_late_in_a_pause_is_sampled_at_once():
    state = sample(DEFAULT, State(), healthy(paused=20, due_in=10), 20, quiet_for(19)).state
    assert stall_policy.reason_to_sample(DEFAULT, state, Activity({("rank", 0, 1): 21, ("late", 0, 5): 2}), 21)


def test_the_stall_threshold_starts_at_thirty_seconds_and_grows_with_pauses_survived():
    assert stall_policy.stall_threshold(DEFAULT, State()) == 30
    state = sample(DEFAULT, State(), found(), 30).state
    step = sample(DEFAULT, state, healthy(), 51, Activity({}))
    assert step.action == "withdraw"
    assert stall_policy.stall_threshold(DEFAULT, step.state) == 100
    assert stall_policy.stall_threshold(Policy(stall_after=5), step.state) == 5


def test_a_verdict_is_printed_once_and_again_only_when_it_changes():
    first = sample(DEFAULT, State(), found(), 30)
    second = sample(DEFAULT, first.state, found(paused=45), 45)
    third = sample(DEFAULT, second.state, found("rank-died", "proven", paused=50), 50)
    assert [step.action for step in (first, second, third)] == ["report", "update", "report"]
    assert not any(step.kill for step in (first, second, third))


def test_the_job_is_ended_at_the_deadline_only_if_it_is_still_stalled():
    policy = Policy(kill_after=60)
    state = sample(policy, State(), found(), 30).state
    assert state.kill_at == 90
    assert not sample(policy, state, found(paused=89), 89).kill
    assert stall_policy.reason_to_sample(policy, state, quiet_for(90), 90)
    assert sample(policy, state, found(paused=91), 91).kill
    assert sample(policy, state, healthy(), 91).state.kill_at is None


def test_progress_between_two_stalls_restarts_the_deadline():
    policy = Policy(kill_after=60)
    state = sample(policy, State(), found(), 30).state
    step = sample(policy, state, found(waits=frozenset({(0, 8)})), 91)
    assert (step.kill, step.state.kill_at) == (False, 151)


def test_kill_on_proven_spares_a_job_that_may_only_be_slow():
    policy = Policy(kill_after=0, only_proven=True)
    assert not sample(policy, State(), found(), 30).kill
    assert sample(policy, State(), found("uneven-steps", "proven"), 30).kill


def test_silence_ends_a_job_only_under_an_explicit_stall_after():
    silence = found("inconclusive", "unknown", silent=True, waits=frozenset())
    assert not sample(Policy(kill_after=0), State(), silence, 30).kill
    assert sample(Policy(stall_after=30, kill_after=0), State(), silence, 30).kill


def test_a_proven_verdict_waits_for_a_second_fault_only_if_that_is_nearly_due():
    def step(due_in, paused=3.5):
        return sample(DEFAULT, State(), found("rank-died", "proven", paused=paused, due_in=due_in), 4)

    assert (step(1.5).action, step(26.5).action) == ("none", "report")
    assert step(3.7, paused=0.3).action == "report"  # The other ranks are moving.
