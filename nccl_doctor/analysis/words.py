"""Small pieces of English: lists, counts, durations, lines of code and exceptions.

Anything that names a rank or a group is in `Wording`, because that depends on the job.
"""

import re
import signal
from collections.abc import Hashable, Iterable, Mapping, Sized
from itertools import islice
from typing import NamedTuple, TypeVar

from ..model import Call, Failure, Frame, Process

MAX_LISTED = 4
_GROUP_PREFIX = re.compile(r"^\[PG [^\]]*\] *")
MAX_MESSAGE = 160

Value = TypeVar("Value", bound=Hashable)


class Predicate(NamedTuple):
    """What is said of ranks, in the singular and in the plural."""

    one: str
    several: str


def is_(text: str) -> Predicate:
    return Predicate(f"is {text}", f"are {text}")


def was(text: str) -> Predicate:
    return Predicate(f"was {text}", f"were {text}")


def did(text: str) -> Predicate:
    """For a verb that is the same for one rank and for several."""
    return Predicate(text, text)


def sentence(text: str) -> str:
    first = text[:1] if text.startswith("vLLM") else text[:1].upper()
    return first + text[1:] + ("" if text.endswith(".") else ".")


def sentences(*clauses: str) -> str:
    """Makes a sentence of each clause that is not empty."""
    return " ".join(sentence(clause) for clause in clauses if clause)


def listed(items: Iterable[str], separator: str = "; ") -> str:
    shown = list(islice(items, MAX_LISTED + 1))
    return separator.join(shown if len(shown) <= MAX_LISTED else [*shown[:MAX_LISTED], "and so on"])


def grouped(values: Mapping[int, Value]) -> list[tuple[list[int], Value]]:
    """Each distinct value with the ranks that have it, the rarest first."""
    ranks: dict[Value, list[int]] = {}
    for rank in sorted(values):
        ranks.setdefault(values[rank], []).append(rank)
    return sorted(((found, value) for value, found in ranks.items()), key=lambda pair: len(pair[0]))


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def it(items: Sized) -> str:
    return "it" if len(items) == 1 else "them"


def each_other(items: Sized) -> str:
    return "each other" if len(items) == 2 else "one another"


def seconds(duration: float) -> str:
    return f"{duration:.0f} s" if duration < 120 else f"{duration / 60:.0f} min"


def process(of: Process) -> str:
    """`pid 4121 on gpu-a01`, for a process whose rank is not known."""
    return (f"pid {of.pid}" if of.pid else "a process") + (f" on {of.host}" if of.host else "")


def host(of: Process) -> str:
    return of.host or "its node"


def arguments(call: Call) -> str:
    """`float32[81], max, root 0`, as far as these are known."""
    if call.dtype is None:
        return "" if not call.numel or call.program or call.backend == "jax" else count(call.numel, "element")
    size = list(call.shape) if call.shape is not None else [call.numel] if call.numel is not None else ""
    text = f"{call.dtype}{size}"
    text += f", {call.reduce_op}" if call.reduce_op not in (None, "sum") else ""
    return text + ("" if call.root is None else f", root {call.root}")


def line(frame: Frame | None) -> str:
    """`train.py:41`, or nothing."""
    return "" if frame is None else f"{frame.file.rpartition('/')[2]}:{frame.line}"


def at(frame: Frame | None) -> str:
    """` at train.py:41`, or nothing."""
    return "" if frame is None else f" at {line(frame)}"


def error(failure: Failure) -> str:
    """An exception's type, with the first line of its message."""
    message = failure.message.strip().partition("\n")[0]
    message = _GROUP_PREFIX.sub("", message)
    if last := failure.message.partition("Last error:\n")[2].partition("\n")[0]:  # The first line gives only a code.
        message = f"NCCL's last error: {last}"
    if message.startswith("[/"):  # Gloo begins with its own source file.
        message = message.partition("] ")[2].partition(". This is")[0]
    message = message.rstrip(".") if len(message) <= MAX_MESSAGE else message[: MAX_MESSAGE - 3] + "..."
    return f"{failure.type} ({message})" if message else failure.type


def raised(failure: Failure, place: Frame | None, now: Iterable[Frame], suffix: str = "") -> Predicate:
    """``raised KeyError at train.py:52, and is now in a `finally` block at train.py:60``.

    `suffix` says where the rank is, for when none of its frames is in such a block.
    """
    block = next((frame for frame in now if frame.handler), None)
    then = f"cleaning up{suffix}"
    if block is not None:
        then = f"now in {'an' if block.handler == 'except' else 'a'} `{block.handler}` block{at(block)}"
    start = f"raised {error(failure)}{at(place)}"
    return Predicate(f"{start}, and is {then}", f"{start}, and are {then}")


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def ending(status: int | None) -> Predicate:
    """`status` is an exit code, or minus the number of a signal."""
    if status is None:
        return did("ended early, with an unknown exit status")
    if status >= 0:
        return did(f"exited with status {status}")
    return was(f"killed by {signal_name(-status)}")


def end_state(status: int | None) -> str:
    """As `ending`, for a table."""
    return f"killed by {signal_name(-status)}" if status is not None and status < 0 else ending(status).one
