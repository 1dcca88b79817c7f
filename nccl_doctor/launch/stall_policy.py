"""Decides when to sample the job, report a stall, withdraw a report and end the job.

These are pure functions of the state and the time. A thread of a rank is "quiet" while it makes no progress through its
collective and p2p calls. A sample is a set of snapshots from all node agents, together with its analysis.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ..model import NOTICEABLE, Assessment, Verdict
from ..node.rundir_paths import SAMPLE_GAP
from ..rundir.schema import Heartbeat

DEFAULT_STALL_THRESHOLD = 30.0  # A stall that is not proven is reported after this many seconds.
SAMPLE_AFTER = 1.5  # A thread that has been quiet for this many seconds causes a sample.
MAX_SAMPLE_AFTER = 5.0  # Leaves time for two samples within ten seconds of a deadlock.
# If a second fault is nearly ready to report, a proven verdict may wait for it until this many seconds into the stall.
MAX_REPORT_DELAY = 8.0
MIN_RECHECK = 4.0
MAX_RECHECK = 30.0  # The usual limit on the seconds between two samples of a job that stays quiet.
REST_FACTOR = 10.0  # A job that seems healthy is not sampled again for this many times the CPU cost of a sample.


@dataclass(frozen=True)
class Policy:
    """The values of --stall-after, --kill-after and --kill-on."""

    stall_after: float | None = None
    kill_after: float | None = None
    only_proven: bool = False


class Activity(NamedTuple):
    """What the latest heartbeats show of the job."""

    quiet: dict[tuple[str, int, int], float]
    """Seconds for which each (process, thread, mark) has been quiet. The mark changes when the thread moves."""
    dead: int = 0
    """The number of ranks that have ended."""
    timeout: float | None = None
    """The shortest of torch's timeouts in the job."""
    silent: int = 0
    """The number of agents that have stopped answering."""

    @classmethod
    def of(cls, heartbeats: Iterable[tuple[str, Heartbeat]], silent: int = 0) -> "Activity":
        beats = list(heartbeats)
        return cls(
            {(f"{node}/{p.process}", p.thread, p.mark): p.quiet for node, beat in beats for p in beat.quiet},
            sum(beat.ranks - beat.alive for _, beat in beats),
            min((beat.timeout for _, beat in beats if beat.timeout), default=None),
            silent,
        )


@dataclass(frozen=True)
class State:
    """What the policy remembers from one sample to the next."""

    seen: frozenset[tuple[str, int, int]] = frozenset()
    """The threads that were quiet at the last sample."""
    dead: int = 0
    silent: int = 0
    sample_at: float | None = None
    """When to sample again if those threads stay quiet."""
    stalled_for: float = 0.0
    measured_at: float = 0.0
    """When `stalled_for` was measured."""
    longest_pause: float = 0.0
    """The longest stall from which the job has recovered, in seconds."""
    reported: Assessment | None = None
    """The report that stands now."""
    kill_at: float | None = None
    cost: float = 0.0
    """CPU seconds that the last analysis took."""


class Step(NamedTuple):
    state: State
    action: Literal["none", "report", "update", "withdraw"] = "none"
    """`update` saves the verdict without printing it, since it names the same ranks for the same reason."""
    kill: bool = False


def stall_threshold(policy: Policy, state: State) -> float:
    return (
        policy.stall_after if policy.stall_after is not None else max(DEFAULT_STALL_THRESHOLD, 2 * state.longest_pause)
    )


def sample_after(policy: Policy, state: State, activity: Activity) -> float:
    """How long a thread must be quiet before the job is sampled.

    The time grows for a job that often pauses for a few seconds, and for one that is costly to analyse. It stays well
    below torch's timeout, which would destroy the evidence.
    """
    adapted = min(max(SAMPLE_AFTER, 1.25 * state.longest_pause), MAX_SAMPLE_AFTER)
    adapted = max(adapted, min(REST_FACTOR * state.cost, stall_threshold(policy, state) / 2))
    return max(0.5, min(adapted, stall_threshold(policy, state), (activity.timeout or adapted * 4) / 4))


def _quiet_threads(policy: Policy, state: State, activity: Activity) -> frozenset[tuple[str, int, int]]:
    limit = sample_after(policy, state, activity)
    return frozenset(key for key, seconds in activity.quiet.items() if seconds >= limit)


def reason_to_sample(policy: Policy, state: State, activity: Activity, now: float) -> str | None:
    """Why the job should be sampled now, or None if it should not."""
    quiet = _quiet_threads(policy, state, activity)
    if quiet - state.seen:
        return "a thread has gone quiet"
    if state.seen - activity.quiet.keys() and (state.reported or state.stalled_for > 0.5):
        return "a quiet thread has moved"
    if quiet and activity.dead != state.dead:
        return "a rank has died"
    if activity.silent != state.silent:
        return "a node has fallen silent, or answers again"
    if _is_past(state.kill_at, now):
        return "the deadline has come"
    if quiet and _is_past(state.sample_at, now):
        return "it is still quiet"
    return None


def after_sample(policy: Policy, state: State, activity: Activity, found: Assessment, began: float, now: float) -> Step:
    """Decides what to do about a sample's result. `activity` prompted the sample, which started at `began`."""
    previous, longest_pause = state.reported, state.longest_pause
    state = _record_sample(policy, state, activity, found, began, now)
    verdict = found.verdict
    if previous is not None and found.deserted:  # Ranks that have failed have not recovered, so the report stands.
        return Step(replace(state, longest_pause=longest_pause), kill=_is_past(state.kill_at, now))
    if verdict.kind == "healthy":
        return Step(replace(state, reported=None, kill_at=None), "withdraw" if previous else "none")
    changes_soon = found.due_in is not None and found.paused + found.due_in <= MAX_REPORT_DELAY
    if previous is None and changes_soon and found.paused >= NOTICEABLE:
        return Step(state)
    kill_at = _kill_deadline(policy, state, found, now)
    is_news = previous is None or conclusion(previous.verdict) != conclusion(verdict) or kill_at != state.kill_at
    state = replace(state, reported=found, kill_at=kill_at)
    return Step(state, "report" if is_news else "update", kill=_is_past(kill_at, now))


def _record_sample(
    policy: Policy, state: State, activity: Activity, found: Assessment, began: float, now: float
) -> State:
    """Remembers what the sample showed, and schedules the next one."""
    quiet = _quiet_threads(policy, state, activity)
    age = max((activity.quiet[key] for key in quiet), default=0.0)
    recheck = min(max(MIN_RECHECK, age / 2), MAX_RECHECK, (activity.timeout or MAX_RECHECK * 4) / 4)
    recheck = max(recheck, state.cost * (REST_FACTOR if found.due_in is None else 1))
    if found.due_in is not None:  # A sample measures at its end, so it starts early.
        recheck = max(0.0, min(recheck, found.due_in - SAMPLE_GAP))
    longest_pause = state.longest_pause
    if state.stalled_for > found.paused + 0.5 and activity.dead == state.dead:  # The job has recovered from a stall.
        longest_pause = max(longest_pause, state.stalled_for + began - state.measured_at)
    return replace(
        state,
        seen=quiet,
        dead=activity.dead,
        silent=activity.silent,
        sample_at=now + recheck,
        stalled_for=found.paused,
        measured_at=now,
        longest_pause=longest_pause,
    )


def _kill_deadline(policy: Policy, state: State, found: Assessment, now: float) -> float | None:
    """When to end the stalled job, or None to leave it running. Any progress starts the countdown again."""
    if policy.kill_after is None or (policy.only_proven and found.verdict.confidence != "proven"):
        return None
    if found.silent and policy.stall_after is None:  # With no call pending, the job may be doing other work.
        return None
    previous = state.reported
    moved = previous is None or not previous.waits <= found.waits or previous.silent != found.silent
    return now + policy.kill_after if moved or state.kill_at is None else state.kill_at


def _is_past(deadline: float | None, now: float) -> bool:
    return deadline is not None and now >= deadline


def conclusion(verdict: Verdict) -> object:
    """The parts of a verdict that make it worth printing again when they change."""
    return verdict.kind, verdict.confidence, verdict.culprits, verdict.suspects, verdict.hosts
