"""Matches the communicators that NCCL's logs show in different processes."""

from collections import Counter
from collections.abc import Hashable

from ..text.facts import Communicator, Fact, NcclLog, Speaker

Members = list[tuple[Speaker, Communicator]]


def matched(facts: list[Fact]) -> list[Members]:
    """Oldest first. Without an id, only the size and the order of creation remain, which may be ambiguous."""
    found: dict[Hashable, Members] = {}
    seen: set[tuple[str, int]] = set()
    logs = [(fact.who, fact.what) for fact in facts if isinstance(fact.what, NcclLog)]
    # The console and NCCL_DEBUG_FILE may both have lines of one process.
    for who, log in sorted(logs, key=lambda pair: -len(pair[1].communicators)):
        if (who.host, who.pid) in seen:
            continue
        seen.add((who.host, who.pid))
        turns: Counter[Hashable] = Counter()
        for communicator in log.communicators:
            kind = (communicator.id, communicator.size)
            turns[kind] += 1
            found.setdefault((*kind, turns[kind]), []).append((who, communicator))
    return [members for members in found.values() if _is_one(members)]


def _is_one(members: Members) -> bool:
    ranks = [communicator.rank for _, communicator in members if communicator.rank is not None]
    return len(members) <= members[0][1].size and len(set(ranks)) == len(ranks)
