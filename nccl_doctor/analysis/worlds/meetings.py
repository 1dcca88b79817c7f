"""Works out the members of the groups that a job made by hand, from the stores at which its processes met."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from ...model import Job, Process


class Member(NamedTuple):
    job: Job
    process: Process
    group: str
    """The id that the group has in this process's record."""


class Meeting(NamedTuple):
    """One group that was made by hand."""

    size: int
    members: dict[int, Member]
    """By their numbers in the group. A member is missing if it has not made the group, or is not watched."""


_Claims = list[tuple[int, Member]]


def meetings(jobs: Sequence[Job]) -> list[Meeting]:
    """`jobs` are oldest first."""
    at_store: dict[tuple[str, int], _Claims] = {}
    for job in jobs:
        for process in job.processes:
            for own in process.memberships if process.rank is not None else ():
                key = own.store, len(job.groups[own.group].ranks)
                at_store.setdefault(key, []).append((own.number, Member(job, process, own.group)))
    return [meeting for (_, size), claims in at_store.items() for meeting in _at_one_store(claims, size)]


def _at_one_store(claims: _Claims, size: int) -> Iterator[Meeting]:
    """A store is known by its port or its file. Each restart, and each host, may have another store there."""
    spanning: _Claims = []
    for own in _split(claims, lambda member: member.job):
        if len({number for number, _ in own}) == size:
            yield from _matched(own, size)
        else:
            spanning += own
    yield from _matched(spanning, size)


def _matched(claims: _Claims, size: int) -> Iterator[Meeting]:
    for part in _split(claims, lambda member: member.process.host) if _has_rivals(claims) else [claims]:
        if _has_rivals(part):
            yield from (Meeting(size, {number: member}) for number, member in part)
        else:
            yield from _in_order(part, size)


def _split(claims: _Claims, key: Callable[[Member], Hashable]) -> list[_Claims]:
    parts: dict[Hashable, _Claims] = {}
    for number, member in claims:
        parts.setdefault(key(member), []).append((number, member))
    return list(parts.values())


def _has_rivals(claims: _Claims) -> bool:
    """Whether two processes held one number at the same time, so that they cannot have met the same peers."""
    holders: dict[tuple[int, Job | None], Process] = {}
    for number, (job, process, _) in claims:
        for scope in (job, None) if process.ending is None else (job,):
            if holders.setdefault((number, scope), process) is not process:
                return True
    return False


def _in_order(claims: _Claims, size: int) -> Iterator[Meeting]:
    """Members make their groups in the same order. Where one was replaced, it is their latest that belong together."""
    made: dict[int, list[Member]] = {}
    for number, member in claims:
        made.setdefault(number, []).append(member)
    was_replaced = any(own[0].process is not own[-1].process for own in made.values())
    for members in zip_longest(*(reversed(own) if was_replaced else own for own in made.values())):
        yield Meeting(size, {number: member for number, member in zip(made, members, strict=True) if member})
