"""Formats sets of ranks and of hosts for people to read."""

from collections.abc import Iterable, Mapping, Sequence

from .worlds import World, by_world

MAX_RUNS = 12
MAX_LISTED = 4


def format_ranks(ranks: Iterable[int]) -> str:
    """Such as `0-1,3`. A long list is cut short, and then ends with the number of ranks."""
    if isinstance(ranks, range) and ranks.step > 0 and len(ranks) > MAX_RUNS:
        first = f"{ranks[0]}-{ranks[-1]}" if ranks.step == 1 else ",".join(map(str, ranks[:MAX_RUNS]))
        return first if ranks.step == 1 else f"{first},... ({len(ranks)} in all)"
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:MAX_RUNS])
    return text if len(runs) <= MAX_RUNS else f"{text},... ({len(ordered)} in all)"


def name_ranks(ranks: Iterable[int], worlds: Sequence[World] = ()) -> str:
    """Such as `rank 2`, or `ranks 0-1,3`. `worlds` are those of the Job that the ranks are from."""
    distinct = set(ranks)
    if worlds and distinct:
        return name_in_worlds(by_world(worlds, distinct))
    return f"rank{'s' if len(distinct) != 1 else ''} {format_ranks(distinct)}"


def name_in_worlds(ranks: Mapping[int | None, Iterable[int]]) -> str:
    """Such as `rank 1 of world 1 and rank 0 of worlds 2-9`, given each world's own numbers."""
    alike: dict[str, list[int]] = {}
    for world, own in ranks.items():
        alike.setdefault(name_ranks(own), []).extend([world] if world else [])
    return joined(f"{name} of {name_worlds(worlds)}" if worlds else name for name, worlds in alike.items())


def name_worlds(numbers: Iterable[int]) -> str:
    distinct = set(numbers)
    return f"world{'s' if len(distinct) != 1 else ''} {format_ranks(distinct)}"


def name_hosts(hosts: Iterable[str]) -> str:
    """Such as `gpu-a01`, or `gpu-a01 and gpu-a02`."""
    return joined(sorted(set(hosts)))


def joined(items: Iterable[str]) -> str:
    """`a, b and c`, or nothing. A long list gives the first few and counts the rest."""
    names = list(items) or [""]
    if len(names) > MAX_LISTED:
        shown = names[: MAX_LISTED - 1]
        names = [*shown, f"{len(names) - len(shown)} more"]
    *first, last = names
    return f"{', '.join(first)} and {last}" if first else last
