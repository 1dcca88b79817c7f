"""Notes on delays that no one rank is to be named for."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

from ..model import name_hosts, name_ranks
from ..model.timing import duration
from .delays import MIN_COST, growth, has_slowed_on_gpu
from .roles import Measured, Role
from .sentences import WHERE_ALL, times

GPU_BOUND = 0.25
MIN_GROWTH = 0.15
CANNOT_NAME = "Host timing cannot name a slow GPU or link, since every rank then waits equally long."
_LOOKS_LIKE = {
    "gc": "It looks like Python's garbage collector, which each rank runs at its own times. Call gc.disable(), and "
    "gc.collect() on all ranks in the same step.",
    "loader": "It looks like samples or storage of uneven speed. More workers or a larger prefetch_factor may hide it.",
}
_UNEVEN = "It looks like batches of uneven size, or hosts that are busy with something else."


def notes(role: Role) -> Iterator[tuple[str, str]]:
    """Each note comes with its subject. A subject is noted only once."""
    pauses = [found for rank in role if (found := rank.window.pauses) and found.waited >= MIN_COST]
    if len(pauses) >= max(2, len(role) / 2):
        activity = Counter(found.activity for found in pauses).most_common(1)[0][0]
        if activity != "compile":
            slowdown = 1 / (1 - min(median(found.waited for found in pauses), 0.99))
            yield "pauses", (
                f"Pauses of about {duration(median(found.seconds for found in pauses))} {WHERE_ALL[activity]} move "
                f"from rank to rank, and make each step {times(slowdown)} times as long. No one rank is slow. "
                + _LOOKS_LIKE.get(activity, _UNEVEN)
            )  # fmt: skip
    if throttled := [rank.timed for rank in role if rank.timed.own.throttled]:
        yield "throttled", (
            f"The GPU of {name_ranks(timed.own.rank for timed in throttled)} "
            f"({name_hosts(timed.host for timed in throttled)}) is throttled by {throttled[0].own.throttled}. "
            "Host timing cannot tell how much that slows the job."
        )  # fmt: skip
    middle = role[len(role) // 2]
    step, now = middle.timed.own.fastest[0], middle.window.step
    if has_slowed_on_gpu(middle) and growth(middle) >= MIN_GROWTH and role[-1].busy - middle.busy < MIN_COST:
        yield "gpu", (
            f"Since about step {middle.window.first}, a step takes {duration(now)} and not {duration(step)}. The ranks "
            f"spend the difference waiting for their GPUs. {CANNOT_NAME}"
        )  # fmt: skip


def limit(ranks: Sequence[Measured]) -> str:
    """What the timing cannot show, if the ranks spend much of it waiting for their GPUs."""
    synced, busy = median(rank.window.synced for rank in ranks), [rank.busy for rank in ranks]
    if synced < GPU_BOUND:
        return ""
    if max(busy) - min(busy) < 2 * MIN_COST:
        return f"The ranks wait for their GPUs for {synced:.0%} of each step. {CANNOT_NAME}"
    return (
        "Some ranks spend more of a step on their hosts than others. Their GPUs may be busy meanwhile, so none is "
        "named. Host timing cannot name a slow GPU or link either."
    )
