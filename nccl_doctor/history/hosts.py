"""Counts, for each host, the runs whose verdicts named it, and decides which hosts keep being implicated."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from ..model import Cause
from .record import Record

Part = Literal["machine", "link", "unknown", "code"]
"""How a verdict named a host, the gravest first."""
_GRAVEST_FIRST: tuple[Part, ...] = ("machine", "link", "unknown", "code")
MIN_RUNS = 2
MIN_UNKNOWN_RUNS = 3


class Host(Struct):
    host: str
    runs: int = 0
    """How many runs it took part in."""
    machine: int = 0
    link: int = 0
    unknown: int = 0
    code: int = 0
    last_run: str = ""
    """The path of the last run that named it other than for `code`."""
    runs_since: int = 0
    repeated: bool = False

    @property
    def implicated(self) -> int:
        return self.machine + self.link + self.unknown


def tally(records: Sequence[Record]) -> list[Host]:
    """The hosts that some verdict named, worst first. `records` are oldest first."""
    hosts: dict[str, Host] = {}
    partners: dict[str, Counter[str]] = {}
    for record in records:
        named = parts(record)
        for name in {*map(short, record.hosts), *named}:
            host = hosts.get(name) or hosts.setdefault(name, Host(name))
            host.runs += 1
            host.runs_since += 1
        for name, part in named.items():
            setattr(hosts[name], part, getattr(hosts[name], part) + 1)
            if part != "code":
                hosts[name].last_run, hosts[name].runs_since = str(record.paths[0]), 0
            if part == "link":
                partners.setdefault(name, Counter()).update(other for other in named if other != name)
    for host in hosts.values():
        host.repeated = _keeps_being_implicated(host, partners.get(host.host, Counter()), hosts)
    named_hosts = (host for host in hosts.values() if host.implicated or host.code)
    return sorted(named_hosts, key=lambda host: (not host.repeated, -host.machine, -host.implicated, host.host))


def _keeps_being_implicated(host: Host, partners: Counter[str], hosts: dict[str, Host]) -> bool:
    """A failed link does not count against one end if the other end has more against it."""
    links = host.link - sum(count for name, count in partners.items() if hosts[name].implicated > host.implicated)
    certain = host.machine + max(links, 0)
    # Some host has the culprit in every crash, so over many runs each host collects a few of unknown cause.
    others = [other for other in hosts.values() if other is not host] if host.unknown >= MIN_UNKNOWN_RUNS else []
    usual = sum(other.unknown for other in others) / max(sum(other.runs for other in others), 1)
    stands_out = bool(others) and host.unknown >= MIN_UNKNOWN_RUNS + 3 * usual * host.runs
    return certain >= MIN_RUNS or (certain > 0 and certain + host.unknown >= MIN_UNKNOWN_RUNS) or stands_out


def parts(record: Record) -> dict[str, Part]:
    """The hosts that the run's verdict names, and how."""
    verdict = record.verdict
    if verdict is None or verdict.kind == "healthy":
        return {}
    faults: list[tuple[Cause, str, list[str]]] = [(verdict.cause, verdict.kind, verdict.hosts)]
    if len(verdict.findings) > 1:
        # The verdict's `hosts` are those of all its findings, and its `cause` is only the first one's.
        # A rank's number tells its host only in a job of one world.
        faults = [
            (one.cause, one.kind, [*one.hosts, *filter(None, map(record.ranks.get, () if one.world else one.culprits))])
            for one in verdict.findings
        ]
        placed = {host for _, _, hosts in faults for host in hosts}
        mildest = max((one.cause for one in verdict.findings), key=_GRAVEST_FIRST.index)
        faults.append((mildest, "", [host for host in verdict.hosts if host not in placed]))
    found: dict[str, Part] = {}
    for cause, kind, hosts in faults:
        names = set(map(short, hosts))
        part: Part = "link" if kind == "network" and len(names) > 1 and cause != "code" else cause
        # With no cause, to name most of a job's hosts, or its only one, says nothing about any of them.
        if part != "unknown" or 2 * len(names) <= len(record.hosts):
            found |= {name: min(part, found.get(name, part), key=_GRAVEST_FIRST.index) for name in names}
    return found


def short(host: str) -> str:
    """Slurm names a node without its domain, and the node itself may not. An address is kept whole."""
    return host if re.fullmatch(r"[\d.]+|.*:.*", host) else host.partition(".")[0]
