"""Decides whether a condition in the job's source, such as `rank == 0 and step % 10 == 0`, keeps a rank out.

The values of the program's variables are not known. So a condition is evaluated with three results: true, false, and
None where it depends on something else than the rank.
"""

import ast
import operator
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from ...model import Frame, Job, Process

_RANK = re.compile(r"_*((get_|my_|global_|world_|dist_|get_global_)?rank(_id)?|process_index|slurm_procid)")
_LOCAL_RANK = re.compile(r"_*((get_)?local_rank|local_process_index)")
_WORLD_SIZE = re.compile(r"_*((get_)?world_size|num_processes)")
_IS_FIRST = re.compile(
    r"_*((is|on)_)?(?P<local>local_)?"
    r"((main|master|primary)_(process|proc|rank)|rank_?(0|zero)|global_zero|(world_)?process_zero)(_only)?"
    r"|_*is_(main|master|primary|chief|leader|root)|(main|master)_only"
)
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt,
    ast.GtE: operator.ge, ast.In: lambda a, b: a in b, ast.NotIn: lambda a, b: a not in b,
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mod: operator.mod, ast.FloorDiv: operator.floordiv,
}  # fmt: skip


class _Rank(NamedTuple):
    number: int
    local: int
    world_size: int
    is_caller: bool
    """This is the rank that was seen to pass the condition."""


def excluding_frame(job: Job, path: tuple[Frame, ...], caller: Process, other: Process) -> Frame | None:
    """The innermost frame of the caller's stack that is under a branch which the other rank cannot take."""
    branched = [frame for frame in path if frame.branches]
    if not branched or caller.world != other.world:  # A rank's number says nothing of another world's program.
        return None
    own, theirs = _rank(job, caller, True), _rank(job, other, False)
    for frame in branched:
        # If the caller could not have passed either, the condition's `rank` is something else, such as LoRA's.
        if _holds(frame.branches[0], own) is not False and all(_holds(c, theirs) is False for c in frame.branches):
            return frame
    return None


def _rank(job: Job, process: Process, is_caller: bool) -> _Rank:
    number = process.rank or 0
    world = job.world_of(number)
    local = sum(other.host == process.host and world.first <= (other.rank or 0) < number for other in job.processes)
    return _Rank(number - world.first, local, world.size, is_caller)


@lru_cache(maxsize=4096)
def _holds(condition: str, rank: _Rank) -> bool | None:
    try:
        return _truth(_value(ast.parse(condition, mode="eval").body, rank))
    except (SyntaxError, ValueError, TypeError, ZeroDivisionError, RecursionError):
        return None


def _truth(value: Any) -> bool | None:
    return None if value is None else bool(value)


def _value(node: ast.expr, rank: _Rank) -> Any:
    """The value of an expression on this rank, or None if it is not known."""
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, int) else _number(node.value)
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return tuple(_value(item, rank) for item in node.elts)
    if isinstance(node, ast.BoolOp):
        decisive = isinstance(node.op, ast.Or)
        values = [_truth(_value(part, rank)) for part in node.values]
        return decisive if decisive in values else None if None in values else not decisive
    if isinstance(node, ast.UnaryOp):
        operand = _value(node.operand, rank)
        return None if operand is None else not operand if isinstance(node.op, ast.Not) else -operand
    if isinstance(node, ast.BinOp):
        return _apply(type(node.op), _value(node.left, rank), _value(node.right, rank))
    if isinstance(node, ast.Compare):
        return _compare(node, rank) if len(node.ops) == 1 else None
    return _named(_name(node).lower(), rank)


def _number(value: object) -> int | None:
    """An environment variable is compared with a string: `os.environ["RANK"] == "0"`."""
    return int(value) if isinstance(value, str) and value.isdecimal() else None


def _apply(kind: type, left: Any, right: Any) -> Any:
    is_unknown = left is None or right is None or any(None in side for side in (left, right) if isinstance(side, tuple))
    return None if is_unknown or kind not in _OPERATORS else _OPERATORS[kind](left, right)


def _compare(node: ast.Compare, rank: _Rank) -> Any:
    kind, left, right = type(node.ops[0]), _value(node.left, rank), _value(node.comparators[0], rank)
    if kind is ast.Eq and isinstance(left, tuple) and isinstance(right, tuple):  # `(rank, step) == (2, 5)`
        pairs = [_apply(kind, *pair) for pair in zip(left, right, strict=True)]
        return False if False in pairs else None
    if kind is ast.Eq and right is None and _RANK.fullmatch(_name(node.left).lower()):
        return rank.is_caller  # `rank == src` holds for one rank, and the caller has passed it.
    return _apply(kind, left, right)


def _name(node: ast.expr) -> str:
    """The last part of a variable, an attribute, a key or a call without arguments: `rank` for `self.rank`."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) else ""
    if isinstance(node, ast.Subscript):
        return _name(node.slice) if isinstance(node.slice, ast.Constant) else ""
    if not isinstance(node, ast.Call) or node.keywords:
        return ""
    function = _name(node.func)
    if not node.args:
        return function
    return _name(node.args[0]) if function in ("int", "get", "getenv") else ""


def _named(name: str, rank: _Rank) -> int | None:
    if _RANK.fullmatch(name):
        return rank.number
    if _LOCAL_RANK.fullmatch(name):
        return rank.local
    if _WORLD_SIZE.fullmatch(name):
        return rank.world_size
    if first := _IS_FIRST.fullmatch(name):
        return (rank.local if first["local"] else rank.number) == 0
    return None
