"""Reads from the source whether a GPU is still idle at a line, given that the rank has waited for it at another."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from ...source_lines import Sources

Line = tuple[str, int, str]  # file, line, function

_CALL = re.compile(r"([\w.]*)\(")
# Calls that give a GPU no work, or too little to hide a delay. Any other call might.
_LIGHT = re.compile(
    r"|if|elif|while|for|in|not|and|or|print|range|len|enumerate|zip|next|iter|str|int|float|min|max"
    r"|(time|os|random|math|logging|log|logger|sys)\.[\w.]+|sleep|torch\.(rand\w*|ones|zeros|full|empty|tensor)"
    r"|[\w.]*\.(item|cpu|cuda|to|tolist|synchronize|zero_grad|append|format|train|set_epoch|get_rank|barrier)"
)


def stays_idle(sources: Sources, synced_at: Sequence[Line], now_at: Sequence[Line]) -> bool:
    """Each stack has the user's frames, outermost first. False if a line between the two may launch work."""
    depth = next((at for at, (a, b) in enumerate(zip(synced_at, now_at)) if a != b), None)
    if depth is None or synced_at[depth][::2] != now_at[depth][::2]:
        return False
    (file, after, _), before = synced_at[depth], now_at[depth][1]
    between: Iterable[int] = range(after + 1, before)
    if before < after:  # The way leads through the end of a loop's body and back to its start.
        loops = [(first, last) for first, last in sources.loop_spans(file) if first <= before and after <= last]
        if not loops:
            return False
        first, last = max(loops)
        between = [*range(after + 1, last + 1), *range(first, before)]
    lines = [(file, line) for line in between]
    for file, line, _ in synced_at[depth + 1 :]:
        lines += [(file, number) for number in range(line + 1, sources.function_span(file, line)[1] + 1)]
    for file, line, _ in now_at[depth + 1 :]:
        lines += [(file, number) for number in range(sources.function_span(file, line)[0] + 1, line)]
    # Each line of the second stack has one call that is still running.
    are_alone = all(_heavy_calls(sources.text(file, line)) <= 1 for file, line, _ in now_at[depth:])
    return are_alone and not any(_heavy_calls(sources.text(*line)) for line in lines)


def _heavy_calls(text: str) -> int:
    code = text.partition("#")[0]
    return sum(not _LIGHT.fullmatch(name) for name in _CALL.findall(code)) + code.count("@")
