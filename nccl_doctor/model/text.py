"""Text that comes from a job or a file's name."""

import re

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """Text that came from a job must not steer the terminal."""
    return _CONTROL.sub(" ", text)


def printable(text: str) -> str:
    """Without lone surrogates, which can be neither printed nor stored as JSON."""
    return text.encode(errors="replace").decode()
