"""What was looked at, so that the user can be told."""

import re
from collections import Counter
from collections.abc import Callable

Progress = Callable[[int, int], None]
"""Called with the bytes of input read so far, and their total as far as it is known."""

MAX_NAMED = 5
_DUMP_LIKE = re.compile(r"(trace|dump)[^/]*\d(\.\w+)*$", re.IGNORECASE)


class Inventory:
    def __init__(self, progress: Progress | None = None) -> None:
        self.used: list[str] = []
        self.unrelated: dict[str, str] = {}
        """Files that hold no evidence, and what they are."""
        self.problems: dict[str, str] = {}
        self.total = 0
        self._done = 0
        self._progress = progress

    def advance(self, size: int) -> None:
        self._done += size
        if self._progress is not None:
            self._progress(self._done, self.total)

    def doubt_lookalikes(self, dumps: list[str]) -> None:
        """A file that is named like a dump and is none has probably been damaged."""
        patterns = {_pattern(name) for name in dumps}
        for name, what in self.unrelated.items():
            if _pattern(name) in patterns or (what != "text" and _DUMP_LIKE.search(name)):
                reason = "is empty" if what == "empty" else "is not a readable Flight Recorder dump"
                self.problems.setdefault(name, reason)

    def notes(self) -> list[str]:
        named = list(self.problems.items())[:MAX_NAMED]
        notes = [f"{self._fate(name)}: {name} {reason}." for name, reason in named]
        if len(self.problems) > len(named):
            notes.append(f"Skipped: {len(self.problems) - len(named)} more files that could not be read.")
        return notes

    def _fate(self, name: str) -> str:
        return "Read in part" if any(used == name or used.startswith(name + "/") for used in self.used) else "Skipped"

    def describe(self) -> str:
        """For when nothing was found."""
        names = list(dict.fromkeys([*self.used, *self.unrelated, *self.problems]))
        if not names:
            return "There are no files there."
        kinds = Counter(self.unrelated.get(name, "text") for name in names if name not in self.problems)
        kinds["unreadable"] = len(self.problems)
        counts = ", ".join(f"{count} {kind}" for kind, count in kinds.items() if count)
        shown = ", ".join(names[:MAX_NAMED]) + (", ..." if len(names) > MAX_NAMED else "")
        return " ".join([f"Looked at {len(names)} file{'s' * (len(names) != 1)} ({counts}): {shown}.", *self.notes()])


def _pattern(name: str) -> str:
    folder, _, base = name.rpartition("/")
    return folder + "/" + re.sub(r"\d+", "#", base)
