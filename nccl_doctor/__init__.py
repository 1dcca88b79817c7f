"""Names the rank that made a distributed training job hang. `analyze` is the only public name."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api import analyze

__all__ = ["analyze"]


def __getattr__(name: str) -> object:
    # Imported on first use, so that the node agent starts without the analysis.
    if name == "analyze":
        from .api import analyze

        return analyze
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
