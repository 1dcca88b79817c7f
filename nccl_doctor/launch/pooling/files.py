"""How the link notices, reads and stores a run directory's files."""

from pathlib import Path

from ...node import rundir_paths

Stamp = tuple[int, int, int] | None
WRITER = ".link"


def stamp(path: Path) -> Stamp:
    """A value that changes whenever the file does. None if there is no such file."""
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns, found.st_size


def tail(path: Path, limit: int) -> bytes:
    """The file's last `limit` bytes, or none if it cannot be read."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, 2) - limit))
            return file.read(limit)
    except OSError:
        return b""


def whole(path: Path, limit: int) -> bytes | None:
    """Like `tail`, but returns None for a file above the limit."""
    data = tail(path, limit + 1)
    return data if len(data) <= limit else None


def store(path: Path, data: bytes) -> None:
    """Replaces the file or, without data, removes it."""
    if data:
        rundir_paths.replace(path, data, WRITER)
    else:
        path.unlink(missing_ok=True)
