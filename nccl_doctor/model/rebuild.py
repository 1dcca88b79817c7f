"""Copies a part of the model, changing some of the values in it."""

from collections.abc import Callable
from enum import Enum
from typing import Any

from msgspec import Struct

Change = Callable[[Any, str], Any]
"""Is given a value, already rebuilt, and the name of the field that holds it."""


class Rebuilder:
    """What was shared stays shared. A value of a type in `whole` is changed without being looked into."""

    def __init__(self, change: Change, whole: tuple[type, ...] = ()) -> None:
        self._change = change
        self._whole = whole
        self._done: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any, field: str = "") -> Any:
        if value is None or isinstance(value, int | float | Enum):
            return value
        if isinstance(value, (str, range, frozenset, *self._whole)):
            return self._change(value, field)
        if not value and not isinstance(value, Struct):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = (value, self._change(self._parts(value, field), field))
        return self._done[id(value)][1]

    def _parts(self, value: Any, field: str) -> Any:
        if isinstance(value, Struct):
            return type(value)(**{name: self(getattr(value, name), name) for name in value.__struct_fields__})
        if isinstance(value, dict):
            return {self(key, field): self(item, field) for key, item in value.items()}
        return type(value)(self(item, field) for item in value)
