"""Follows the stragglers over a run, and decides when there is something new to say."""

from collections import Counter
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from ..model import name_ranks
from ..model.timing import Straggler, Timing
from ..rundir.timing import NodeTiming
from . import delays, roles, sentences, whole_job
from .delays import LEVELS, MIN_COST, MIN_SLOWDOWN, Delay
from .history import History
from .onsets import Onsets
from .roles import Key, Measured, Role, Timed
from .sentences import Slow

CHANGE = 1.5  # A delay is said again if it has grown or shrunk by this factor.
MAX_PAST = 4


class Tracker:
    def __init__(self, clock: Callable[[float], str]) -> None:
        """`clock` gives the time of day so many seconds ago."""
        self._clock = clock
        self._history = History()
        self._onsets = Onsets()
        self._slow: dict[Key, Slow] = {}
        self._past: dict[Key, Slow] = {}
        self._said: dict[Key, Slow] = {}
        self._notes: dict[str, str] = {}
        # The ranks' windows are not kept. In a large job they would slow the garbage collector during an analysis.
        self._picture: Timing | None = None
        self._ranks_on: Counter[str] = Counter()
        self._steps = 0
        self._has_worlds = False

    def update(self, nodes: Iterable[tuple[str, NodeTiming]], elapsed: float) -> list[str]:
        """Takes each host's latest timing. Returns the sentences that are news."""
        ranks = roles.timed_ranks(nodes)
        if not ranks:
            return []
        measured: list[Measured] = []
        recovered, noted = [], len(self._notes)
        for world in roles.by_world(ranks):
            levels = [[role for own in world if (role := roles.measure(own, level))] for level in range(LEVELS)]
            measured += (rank for role in levels[0] for rank in role)
            recovered += self._judge(levels, _first_on_hosts(timed for own in world for timed in own))
        # A rank that has no timing any more was restarted, or its world has ended.
        for key in self._slow.keys() - {timed.key for timed in ranks}:
            slow = self._slow.pop(key)
            self._past[key] = slow._replace(until=slow.delay.rank.window.last)
            del self._said[key]
        self._history.add(measured, elapsed)
        self._picture = self._history.describe(Timing(limit=whole_job.limit(measured)), measured, self._slow.keys())
        self._ranks_on, self._steps = Counter(timed.host for timed in ranks), max(one.window.last for one in measured)
        self._has_worlds = len({timed.own.world for timed in ranks}) > 1
        return [*self._news(), *self._recoveries(recovered), *list(self._notes.values())[noted:]]

    def timing(self, is_over: bool = False) -> Timing | None:
        """Once the job is over, a straggler that has recovered counts too, if it slowed most of the steps."""
        if self._picture is None:
            return None
        steps = self._steps
        past = {key: slow for key, slow in self._past.items() if key not in self._slow}
        long = {key: slow for key, slow in past.items() if is_over and 2 * ((slow.until or 0) - slow.since) >= steps}
        worst = _worst_first([*self._slow.values(), *long.values()])
        brief = _worst_first(slow for key, slow in past.items() if key not in long)[:MAX_PAST]
        notes = [_capital(sentences.why(slow, has_worlds=self._has_worlds)) for slow in brief]
        is_explained = "gpu" in self._notes or bool(worst)
        return replace(
            self._picture,
            stragglers=[self._straggler(slow) for slow in worst],
            summaries=self._summaries(worst),
            notes=[*notes, *self._notes.values()],
            limit="" if is_explained else self._picture.limit,
        )

    def _judge(self, levels: list[list[Role]], loggers: set[int]) -> list[Slow]:
        """Judges one world. Returns the stragglers that have recovered."""
        found: dict[Key, Delay] = {}
        for role in levels[0]:
            self._onsets.update(role)
        for level, at_level in enumerate(levels):
            for delay in delays.find(at_level, level, loggers):
                key, window = delay.rank.timed.key, delay.rank.window
                # A long window still shows a delay for a while after the rank has recovered.
                if not level or key not in self._past or not window.first < (self._past[key].until or 0) <= window.last:
                    found.setdefault(key, delay)
        worst = min(max((delay.cost for delay in found.values()), default=0.0), 0.999)
        for key, delay in found.items():
            self._follow(key, delay, 1 + min(delay.cost, worst) / (1 - worst))
        recovered = self._recovered(levels, found)
        has_straggler = (
            any(rank.timed.key in self._slow for role in levels[0] for rank in role) if self._slow else False
        )
        for role in () if has_straggler or recovered else levels[0]:
            for subject, note in whole_job.notes(role):
                self._notes.setdefault(subject, note)
        return recovered

    def _follow(self, key: Key, delay: Delay, slowdown: float) -> None:
        known, window = self._slow.get(key), delay.rank.window
        if known is None:
            since = self._onsets.step(delay)
            if slowdown >= MIN_SLOWDOWN:
                self._slow[key] = Slow(delay, slowdown, since, self._clock((window.last - since) * window.step))
        elif delay.level <= known.delay.level or window.first >= known.since:
            # A longer window that reaches back beyond the delay's start would understate it.
            level = max(delay.level, known.delay.level) if delay.where in ("checkpoint", "gc") else delay.level
            self._slow[key] = known._replace(delay=delay._replace(level=level), slowdown=max(slowdown, MIN_SLOWDOWN))

    def _recovered(self, levels: list[list[Role]], found: dict[Key, Delay]) -> list[Slow]:
        """A straggler has recovered once the window that showed its delay has less than half of the least cost."""
        recovered = []
        for level, at_level in enumerate(levels if self._slow.keys() - found.keys() else ()):
            for role, rank in ((own, one) for own in at_level for one in own if one.timed.key in self._slow):
                key, slow = rank.timed.key, self._slow[rank.timed.key]
                left = delays.growth(rank) if slow.delay.where == "throttled" else delays.excess(rank, role)
                if slow.delay.level == level and key not in found and left < MIN_COST / 2:
                    self._past[key] = slow._replace(until=max(rank.window.first, slow.since))
                    recovered.append(self._past[key])
                    del self._slow[key]
        return recovered

    def _news(self) -> list[str]:
        changed = [slow for key, slow in self._slow.items() if _has_changed(self._said.get(key), slow)]
        self._said.update((slow.delay.rank.timed.key, slow) for slow in changed)
        return self._summaries(_worst_first(changed))

    def _recoveries(self, recovered: list[Slow]) -> list[str]:
        for slow in recovered:
            del self._said[slow.delay.rank.timed.key]
        ranks = name_ranks(slow.delay.rank.timed.own.rank for slow in recovered) if recovered else ""
        return [f"{ranks} no longer slow{'s' * (len(recovered) == 1)} the job."] if recovered else []

    def _summaries(self, slow: list[Slow]) -> list[str]:
        return sentences.summaries(slow, self._ranks_on, self._has_worlds) if slow else []

    def _straggler(self, slow: Slow) -> Straggler:
        timed, line = slow.delay.rank.timed, slow.delay.line
        why = sentences.why(slow, has_worlds=self._has_worlds)
        return Straggler(timed.own.rank, timed.host, round(slow.slowdown, 2), why, *(line[:2] if line else ()))


def _first_on_hosts(ranks: Iterable[Timed]) -> set[int]:
    first: dict[str, int] = {}
    for timed in ranks:
        first[timed.host] = min(first.get(timed.host, timed.own.rank), timed.own.rank)
    return set(first.values())


def _has_changed(said: Slow | None, now: Slow) -> bool:
    if said is None:
        return True
    before, after = (slow.delay.cost * slow.delay.rank.window.step for slow in (said, now))
    has_moved = said.delay.where != now.delay.where and "everywhere" not in (said.delay.where, now.delay.where)
    return has_moved or not before / CHANGE < after < before * CHANGE


def _worst_first(slow: Iterable[Slow]) -> list[Slow]:
    return sorted(slow, key=lambda one: -one.slowdown)


def _capital(sentence: str) -> str:
    return sentence[0].upper() + sentence[1:]
