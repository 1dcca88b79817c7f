"""Samples a node's ranks, their worker processes and their sockets, and processes that have yet to become ranks."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from pathlib import PurePath
from typing import NamedTuple

from ..probe import layout
from ..probe.local_dir import IDENTITY
from ..rundir_paths import SAMPLE_GAP
from . import locks, procs
from .probe_reader import Probed
from .sampling import RawSample, Sampler
from .sockets import Sockets, Stuck

MAX_WORKERS = 16  # Per rank.


class ProcessWithoutTorch(NamedTuple):
    """A Python process of the job that has not imported torch."""

    pid: int
    parent: int
    started: float
    environment: dict[str, str]
    cwd: str


class Gathered:
    """The latest samples. They are kept after a process exits, so that a job ended by a timeout can be diagnosed."""

    def __init__(self) -> None:
        self.samples: dict[int, list[RawSample]] = {}
        self.workers: dict[int, list[int]] = {}
        self.without_torch: list[ProcessWithoutTorch] = []
        self.unreached: dict[int, list[str]] = {}
        self.locks: dict[int, locks.Locks] = {}
        self.spy_problem = ""


class Collector:
    def __init__(self, sampler: Sampler, local: str, pause: Callable[[float], None]) -> None:
        self._sampler = sampler
        self._local = local
        self._pause = pause
        self._stuck: dict[int, tuple[int, set[Stuck]]] = {}
        self.gathered = Gathered()

    def take(self, processes: Collection[Probed], twice: bool) -> None:
        gathered = self.gathered
        ranks = {process.pid: process for process in processes if process.join and process.alive}
        targets = self._targets(ranks, {process.pid: process for process in processes if process.alive})
        self._sampler.problem = "" if ranks else self._sampler.problem
        if targets:
            self._sample(targets, ranks.values())
        if targets and twice:
            until = time.monotonic() + SAMPLE_GAP
            while (left := until - time.monotonic()) > 0:
                self._pause(left)
            self._sample(targets, ranks.values())
        kept = {*targets, *(process.pid for process in processes), *(s.pid for s in gathered.without_torch)}
        kept.update(pid for workers in gathered.workers.values() for pid in workers)
        gathered.samples = {pid: found for pid, found in gathered.samples.items() if pid in kept}
        gathered.spy_problem = self._sampler.problem

    def _sample(self, targets: dict[int, Probed | None], ranks: Collection[Probed]) -> None:
        """Takes one sample of each target, and keeps its last two."""
        samples = self.gathered.samples
        for pid, sample in self._sampler.sample(targets, lambda: self._pause(0.02)).items():
            samples[pid] = [*samples.get(pid, ())[-1:], sample]
        alive = [process for process in ranks if process.alive]
        self._note_sockets(alive)
        self._note_locks([process.pid for process in alive])

    def _note_locks(self, pids: list[int]) -> None:
        ended = {pid: found for pid, found in self.gathered.locks.items() if pid not in pids}
        self.gathered.locks = ended | locks.of(pids)

    def _note_sockets(self, ranks: list[Probed]) -> None:
        """Notes each rank's peers whose connections were stuck in two samples in a row.

        A rank that gives up on a connection closes it, so the note stays if the rank has failed and made no call since.
        """
        sockets, unreached = Sockets(), self.gathered.unreached
        for rank in ranks:
            stuck = sockets.stuck(rank.pid)
            calls, before = self._stuck.get(rank.pid, (0, set()))
            peers = sorted({found.peer for found in stuck & before})
            gave_up = bool(rank.values["error"]) and rank.calls == calls
            unreached[rank.pid] = peers or (unreached.get(rank.pid, []) if gave_up else [])
            self._stuck[rank.pid] = (rank.calls, stuck)

    def _targets(self, ranks: dict[int, Probed], alive: dict[int, Probed]) -> dict[int, Probed | None]:
        if not alive:
            return {}
        targets: dict[int, Probed | None] = dict(ranks)
        tree = procs.Tree()
        for pid in ranks:
            family = tree.descendants(pid, short_of=ranks)
            workers = [child for child in family if tree.stats[child].state == "D" or procs.is_python(child)]
            self.gathered.workers[pid] = workers[:MAX_WORKERS]
            targets.update(dict.fromkeys(self.gathered.workers[pid]))
        # Some rank may not have joined yet.
        if not ranks or any(p.join and p.join["size"] > len(ranks) for p in ranks.values()):
            self.gathered.without_torch = self._find_without_torch(tree, targets)
            targets.update({other.pid: alive.get(other.pid) for other in self.gathered.without_torch})
            targets.update({pid: process for pid, process in alive.items() if pid not in targets})
        # Whichever process calls the ranks' methods under Ray may be the reason why one of them is idle.
        targets.update({pid: process for pid, process in alive.items() if process.ray.has_called})
        return targets

    def _find_without_torch(self, tree: procs.Tree, known: Collection[int]) -> list[ProcessWithoutTorch]:
        found = []
        for pid, stat in tree.stats.items():
            if pid in known or stat.state == "D" or not procs.is_python(pid):
                continue
            environment = procs.environment(pid)
            # Ray's own processes and its spare workers have the probe's variables too, and are no ranks.
            if is_of_run(pid, environment, self._local) and not _is_of_ray(pid):
                identity = {name: environment[name] for name in IDENTITY if name in environment}
                found.append(
                    ProcessWithoutTorch(pid, stat.parent, time.monotonic() - stat.age, identity, procs.link(pid, "cwd"))
                )
        return found


def is_of_run(pid: int, environment: dict[str, str], local: str) -> bool:
    """Whether the process belongs to this run, whose local directory has the same stem on every node."""
    theirs = environment.get(layout.LOCAL_VARIABLE, "")
    return PurePath(theirs).stem == PurePath(local).stem and procs.is_on_this_host(pid)


def _is_of_ray(pid: int) -> bool:
    return any(word.startswith("ray::") or "/site-packages/ray/" in word for word in procs.arguments(pid)[:3])
