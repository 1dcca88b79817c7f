"""Tells from a file's source whether a function may come to call torch.distributed."""

from __future__ import annotations

import ast
import functools
import re

from ..sources import syntax

_CALL = re.compile(
    r"(?:^|\.)(?:all_reduce|all_gather\w*|reduce_scatter\w*|all_to_all\w*|isend|irecv|batch_isend_irecv|\w+_object_list"
    r"|monitored_barrier)$"
    # These are everyday words too.
    r"|(?:^|(?:dist|distributed|c10d|group|pg)\.)(?:send|recv|barrier|broadcast|gather|gather_object|scatter|reduce)$"
)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def may_call(file: str, line: int, function: str) -> bool:
    """Itself, or through other functions and methods of its file, which are known by their names alone."""
    return any(name == function and first <= line <= last for name, first, last in _calling(file))


@functools.lru_cache(maxsize=256)
def _calling(file: str) -> list[tuple[str, int, int]]:
    nodes = syntax(file) or []
    methods = {child for node in nodes if isinstance(node, ast.ClassDef) for child in node.body}
    calls = {
        node: {_name(inner.func) for inner in ast.walk(node) if isinstance(inner, ast.Call)}
        for node in nodes
        if isinstance(node, _FUNCTIONS)
    }
    found = new = {node for node, names in calls.items() if any(map(_CALL.search, names))}
    while new:
        wanted = {"." * (node in methods) + node.name for node in new if not isinstance(node, ast.Lambda)}
        new = {node for node, names in calls.items() if any(n[max(n.rfind("."), 0) :] in wanted for n in names)} - found
        found = found | new
    return [(getattr(node, "name", "<lambda>"), node.lineno, node.end_lineno or node.lineno) for node in found]


def _name(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_name(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"
