"""Decides which of a run's worlds make up the job as it now stands, and which belong to its past."""

import signal
from collections.abc import Sequence

from ...model import Job, Process, State
from .meetings import Meeting, Member

WENT_ON_STEPS, WENT_ON_SECONDS = 2, 60.0
"""A rank that has trained for this many steps, or made calls for this long, since a world ended can do without it."""

_ENDED_ON_PURPOSE = (None, 0, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


def is_living(job: Job) -> bool:
    return bool(job.silent_nodes) or any(process.ending is None for process in job.processes)


def has_failed(job: Job) -> bool:
    return any(_status(process) or _has_crashed(process) for process in job.processes)


class Together:
    def __init__(self, jobs: Sequence[Job], meetings: Sequence[Meeting]) -> None:
        self._jobs = [job for job in jobs if job.processes and not job.superseded]
        self._on_host: dict[str, list[tuple[Job, Process]]] = {}
        for job in self._jobs:
            for process in job.processes:
                self._on_host.setdefault(process.host, []).append((job, process))
        self._linked: dict[Job, set[Job]] = {job: set() for job in self._jobs}
        self._needed: set[Job] = set()
        for meeting in meetings:
            members = [member for member in meeting.members.values() if member.job in self._linked]
            worlds = {member.job for member in members}
            for job in worlds:
                self._linked[job] |= worlds - {job}
            self._needed |= _awaited(members) if len(worlds) > 1 else set()

    def while_running(self) -> list[Job]:
        """The worlds that have a living process, and those whose recent end may be what holds these up."""
        living = {job for job in self._jobs if is_living(job)}

        def matters(job: Job) -> bool:
            has_died = any(_has_crashed(p) or _status(p) not in _ENDED_ON_PURPOSE for p in job.processes)
            is_linked = not living.isdisjoint(self._linked[job])
            is_near = not living.isdisjoint(self._neighbours(job)) if has_died else is_linked and not has_failed(job)
            return (is_linked and job in self._needed) or (is_near and not self._is_past(job))

        return [job for job in self._jobs if job in living or matters(job)]

    def at_the_end(self) -> list[Job]:
        """The last world that failed, with those that were running beside it."""
        present = [job for job in self._jobs if job in self._needed or not self._is_past(job)]
        involved = [job for job in present if has_failed(job) or is_living(job) or self._linked[job]]
        return self._around(involved[-1], involved, by_host=True) if involved else []

    def after_success(self, main: Job) -> list[Job]:
        """The main world, with those that share a group with it. A job may kill its other worlds when it is done."""
        finished = [job for job in self._jobs if job is main or not (has_failed(job) or is_living(job))]
        return self._around(main, finished, by_host=False) if main in self._linked else [main]

    def _around(self, start: Job, among: list[Job], *, by_host: bool) -> list[Job]:
        reached, left = [start], set(among) - {start}
        for job in reached:
            found = left & (self._neighbours(job) if by_host else self._linked[job])
            reached += found
            left -= found
        return [job for job in among if job not in left]

    def _neighbours(self, job: Job) -> set[Job]:
        hosts = {process.host for process in job.processes}
        return self._linked[job].union(other for host in hosts for other, _ in self._on_host[host]) - {job}

    def _is_past(self, job: Job) -> bool:
        """Whether the world has ended, and another on its hosts has begun since or has gone on without it."""
        if is_living(job):
            return False
        ends: dict[str, float] = {}
        for process in job.processes:
            ends[process.host] = max(ends.get(process.host, 0.0), (process.ending and process.ending.time) or 0.0)
        return any(
            other is not job and _went_on(process, ended)
            for host, ended in ends.items()
            for other, process in self._on_host[host]
        )


def _status(process: Process) -> int | None:
    return process.ending.status if process.ending is not None else None


def _has_crashed(process: Process) -> bool:
    return any(event.kind == "crash" for event in process.events)


def _went_on(process: Process, since: float) -> bool:
    if process.started is None or process.started > since:  # Without its start, a world is taken to have come later.
        return True
    later = [op for op in process.ops if (op.called_at or 0.0) > since]
    if not later:
        return False
    steps = process.steps - (later[0].step or 0)
    return steps >= WENT_ON_STEPS or (later[-1].called_at or 0.0) - since > WENT_ON_SECONDS


def _awaited(members: list[Member]) -> set[Job]:
    """The worlds of the members that another member has got ahead of, or all if a call on the group has failed."""
    latest = [next((op for op in reversed(m.process.ops) if op.call.group == m.group), None) for m in members]
    numbers = [(op and op.seq) or 0 for op in latest]
    is_open = any(op and (op.call.is_p2p or op.state is State.FAILED) for op in latest)
    return {member.job for member, number in zip(members, numbers, strict=True) if is_open or number < max(numbers)}
