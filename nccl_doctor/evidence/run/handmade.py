"""Keeps apart the groups that a process made by hand. The analysis works out their members."""

from msgspec.structs import replace

from ...model import HANDMADE, Membership
from ...rundir.schema import StoredProcess
from .worlds import SeenProcess


def number_groups(process: StoredProcess) -> None:
    """A group's id comes from its generation and its name, and these groups have neither from torch."""
    process.groups = [
        group if group.own_rank is None else replace(group, desc=HANDMADE, generation=-group.number)
        for group in process.groups
    ]


def memberships(seen: SeenProcess) -> list[Membership]:
    groups = zip(seen.stored.groups, seen.process.groups, strict=True)
    return [Membership(key, group.address, group.own_rank) for group, key in groups if group.own_rank is not None]
