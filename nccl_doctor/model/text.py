"""Text that comes from a job or a file's name."""


def printable(text: str) -> str:
    """Without lone surrogates, which can be neither printed nor stored as JSON."""
    return text.encode(errors="replace").decode()
