"""Hands the heartbeats' timing to the search for stragglers, and prints what that finds. It never acts on the job."""

import time
from collections.abc import Iterator

import msgspec

from ..model.timing import Timing
from ..node.rundir_paths import slowdown
from ..rundir.schema import Heartbeat
from ..rundir.timing import NodeTiming
from ..stragglers.tracker import Tracker
from .console import Console

JUDGE_EVERY = 0.5
MAX_SHARE = 0.01  # The share of a core that judging may take. A large job is judged less often.
SAVE_EVERY = 3.0

_decode = msgspec.json.Decoder(NodeTiming).decode


class StragglerWatch:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._tracker = Tracker(lambda ago: time.strftime("%H:%M:%S", time.localtime(time.time() - ago)))
        self._started = self._due = self._saved_at = time.monotonic()
        self._judged = hash(())
        self.timing: Timing | None = None
        self._said: set[str] = set()

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def update(self, beats: list[Heartbeat]) -> bool:
        """Returns whether `timing` should be saved now."""
        began = time.process_time()
        news = self._judge(beats)
        for sentence in news or ():
            self._console.say(sentence)
            self._said.add(sentence)
        now = time.monotonic()
        is_to_save = bool(news) or (news is not None and now - self._saved_at >= SAVE_EVERY * slowdown(len(beats)))
        if is_to_save:
            self._saved_at, self.timing = now, self._tracker.timing()
        self._due = now + max(JUDGE_EVERY, (time.process_time() - began) / MAX_SHARE)
        return is_to_save and self.timing is not None

    def finish(self, beats: list[Heartbeat]) -> None:
        self._judge(beats)
        self.timing = self._tracker.timing(is_over=True)

    def last_words(self, notes: list[str]) -> list[str]:
        """What to print after a healthy job, given its verdict's notes: the stragglers, and the notes that are news."""
        timing = self.timing or Timing()
        stragglers = [f"at the job's end: {summary}" for summary in timing.summaries]
        return [*stragglers, *(note for note in notes if note not in self._said and note != timing.limit)]

    def _judge(self, beats: list[Heartbeat]) -> list[str] | None:
        """Returns None if no rank has finished more steps."""
        before, self._judged = self._judged, hash(tuple(beat.timing for beat in beats))
        if before == self._judged:
            return None
        try:
            return self._tracker.update(_decoded(beats), time.monotonic() - self._started)
        except Exception as error:  # A bug here must neither end the job nor stop the watch for stalls.
            self._console.say_once(f"cannot compare the ranks' steps: {error!r}")
            return None


def _decoded(beats: list[Heartbeat]) -> Iterator[tuple[str, NodeTiming]]:
    """Under Slurm, each step has its own agents. Those of earlier steps are left out once a later one has timing."""
    timed = [beat for beat in beats if beat.timing]
    for beat in [beat for beat in timed if beat.members or not beat.closed] or timed:
        yield beat.host, _decode(beat.timing)
