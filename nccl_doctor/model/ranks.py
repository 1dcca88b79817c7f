"""Sets of ranks and of hosts as people write them."""

from collections.abc import Iterable

MAX_RUNS = 12
MAX_HOSTS = 4


def format_ranks(ranks: Iterable[int]) -> str:
    """`0-1,3`. A long list is cut short, and says how many it holds."""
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


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 2`, or `ranks 0-1,3`."""
    distinct = set(ranks)
    return f"rank{'s' if len(distinct) != 1 else ''} {format_ranks(distinct)}"


def name_hosts(hosts: Iterable[str]) -> str:
    """`gpu-a01`, `gpu-a01 and gpu-a02`, or the first few and a count."""
    names = sorted(set(hosts))
    *first, last = names if len(names) <= MAX_HOSTS else [*names[: MAX_HOSTS - 1], f"{len(names) - MAX_HOSTS + 1} more"]
    return f"{', '.join(first)} and {last}" if first else last
