"""Reads the job's source files, to get a line's text and the loops, branches and exception handlers around it."""

from __future__ import annotations

import ast
import linecache
import os
import warnings
from typing import NamedTuple

from . import source_conditions
from .truncate import cut

MAX_SOURCE = 160

Span = tuple[int, int]

_cells: dict[str, list[str]] = {}


class _Outline(NamedTuple):
    loops: list[Span]
    functions: list[tuple[str, Span]]
    statements: list[Span]
    handlers: list[tuple[Span, str]]
    module: ast.Module


class Sources:
    """A cache of parsed source files. The agent keeps one across snapshots, so that each file is read once."""

    def __init__(self) -> None:
        self._outlines: dict[str, _Outline | None] = {}

    def text(self, file: str, line: int) -> str:
        lines = _lines(file)
        return cut(lines[line - 1].strip(), MAX_SOURCE) if 0 < line <= len(lines) else ""

    def branches(self, file: str, line: int) -> tuple[str, ...]:
        outline = self._outline(file)
        return () if outline is None else source_conditions.rank_branches(outline.module, line)

    def polls(self, file: str, line: int) -> bool:
        outline = self._outline(file)
        return outline is not None and bool(self.loops(file, line)) and source_conditions.polls(outline.module, line)

    def loops(self, file: str, line: int) -> tuple[int, ...] | None:
        outline = self._outline(file)
        return None if outline is None else tuple(first for first, last in outline.loops if first <= line <= last)

    def loop_spans(self, file: str) -> list[Span]:
        outline = self._outline(file)
        return [] if outline is None else outline.loops

    def function_span(self, file: str, line: int) -> Span:
        """The first and last line of the innermost function around this line, or else of the file."""
        outline = self._outline(file)
        spans = [] if outline is None else [span for _, span in outline.functions if span[0] <= line <= span[1]]
        return max(spans, default=(0, len(_lines(file))))

    def handler(self, file: str, line: int) -> str:
        """`except` or `finally`, if the line is in such a block."""
        outline = self._outline(file)
        around = [] if outline is None else [kind for (first, last), kind in outline.handlers if first <= line <= last]
        return around[-1] if around else ""

    def fits(self, file: str, line: int, function: str) -> bool:
        """Whether the file still has a call at this line of this function. It may have changed since the job ran."""
        outline = self._outline(file)
        if outline is None or not any(first <= line <= last for first, last in outline.statements):
            return False
        around = [name for name, (first, last) in outline.functions if first < line <= last]
        return function in around or (function == "<module>" and not around)

    def _outline(self, file: str) -> _Outline | None:
        if file not in self._outlines:
            self._outlines[file] = _read_outline(file)
        return self._outlines[file]


def add_cell(file: str, lines: list[str]) -> None:
    """Makes source that is in no file readable, such as a notebook's cell."""
    _cells[file] = lines


def _lines(file: str) -> list[str]:
    return _cells.get(file) or (linecache.getlines(file) if os.path.isfile(file) else [])


def syntax(file: str) -> list[ast.AST] | None:
    """All the AST nodes of a file, or None if it cannot be parsed as Python."""
    text = "".join(_lines(file))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return list(ast.walk(ast.parse(text))) if text else None
    except (SyntaxError, ValueError, RecursionError):
        return None


def _read_outline(file: str) -> _Outline | None:
    if (nodes := syntax(file)) is None:
        return None
    module = nodes[0]
    assert isinstance(module, ast.Module)
    loops = [node for node in nodes if isinstance(node, (ast.For, ast.While))]
    functions = [node for node in nodes if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    blocks = [(node.body, "except") for node in nodes if isinstance(node, ast.ExceptHandler)]
    blocks += [(node.finalbody, "finally") for node in nodes if isinstance(node, ast.Try) and node.finalbody]
    return _Outline(
        sorted((loop.lineno, loop.body[-1].end_lineno or loop.lineno) for loop in loops),
        [(node.name, (node.lineno, node.end_lineno or node.lineno)) for node in functions],
        [(node.lineno, node.end_lineno or node.lineno) for node in calls] + [(n.lineno, n.lineno) for n in loops],
        sorted(((body[0].lineno, body[-1].end_lineno or body[-1].lineno), kind) for body, kind in blocks),
        module,
    )
