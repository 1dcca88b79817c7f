"""One agent per node. It follows the probes' files, sends heartbeats, and takes snapshots when asked."""

import contextlib
import os
import select
import shutil
import socket
import sys
import time
import traceback
from pathlib import Path

from .. import rundir
from ..probe import layout
from ..rundir import Heartbeat, Pulse, Request, RunDir
from ..sources import Sources
from . import snapshot
from .exits import ExitWatch
from .nccl_logs import NcclLogs
from .probed import Probed
from .sampling import Family, Sampler

TICK = 0.2
BEAT = 0.5
QUIET = 0.4  # Threads that moved more recently than this are left out of heartbeats.
SAMPLE_GAP = 1.0
LINGER = 10.0  # How long an agent with no launcher beside it outlives the last rank.
MAX_LOGGED_FAULTS = 20


class Agent:
    def __init__(self, run: RunDir, local: Path, launcher: int | None) -> None:
        self._run = run
        self._local = local
        self._host = socket.gethostname()
        self._node = run.node(self._host)
        self._launcher = None if launcher is None else ExitWatch(launcher)
        self._processes: dict[str, Probed] = {}
        self._logs = NcclLogs(local, self._node)
        self._sampler = Sampler()
        self._sources = Sources()
        self._gathered = snapshot.Gathered()
        self._beats = self._answered = self._faults = 0
        self._beat_at = 0.0
        self._needed_at = time.monotonic()
        self._dead_saved = 0

    def run(self) -> None:
        try:
            while self._step():
                pass
            with contextlib.suppress(OSError):
                self._logs.collect(os.listdir(self._local), last=True)
        finally:
            shutil.rmtree(self._local, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._beat()

    def _step(self) -> bool:
        try:
            self._pause(TICK)
            request = rundir.peek(self._run.request, Request)
            if request is not None and request.number > self._answered:
                try:
                    if request.action == "close":
                        self._node.deaths.unlink(missing_ok=True)
                        return False
                    self._look(request)
                finally:
                    self._answered = request.number
                    self._beat_at = 0.0
            if time.monotonic() - self._beat_at >= BEAT:
                self._beat_at = time.monotonic()
                self._beat()
                self._logs.collect(os.listdir(self._local))
            self._save_deaths()
        except Exception:  # A full or missing run directory must not end the watch, nor make it spin.
            self._log_fault()
            time.sleep(TICK)
        return self._is_needed()

    def _pause(self, seconds: float) -> None:
        """Sleep, but wake at a death: which rank died first decides the blame."""
        poll = select.poll()
        for process in self._processes.values():
            if process.exit.pidfd is not None:
                poll.register(process.exit.pidfd, select.POLLIN)
        poll.poll(seconds * 1000)
        for process in self._processes.values():
            process.tick()
        with contextlib.suppress(OSError):
            for name in os.listdir(self._local):
                if name.endswith(layout.JOURNAL) and name not in self._processes:
                    self._processes[name] = process = Probed(self._local / name)
                    process.tick()
        alive = [process for process in self._ranks() if process.alive]
        if all(process.exit.state == "T" for process in alive):  # Suspended as a whole, so nobody waits.
            for process in alive:
                process.quiet = dict.fromkeys(process.quiet, 0.0)

    def _ranks(self) -> list[Probed]:
        return [process for process in self._processes.values() if process.join]

    def _is_needed(self) -> bool:
        if not self._local.exists():
            return False
        if self._launcher is not None:
            self._launcher.poll()
        watched = self._launcher is not None and self._launcher.ended is None
        if watched or any(process.alive for process in self._processes.values()):
            self._needed_at = time.monotonic()
        return time.monotonic() - self._needed_at < (LINGER if self._launcher is None else 1.0)

    def _beat(self) -> None:
        self._beats += 1
        ranks = self._ranks()
        alive = [process for process in ranks if process.alive]
        quiet = [
            Pulse(process.name, thread, process.marks[thread], round(seconds, 2))
            for process in alive
            for thread, seconds in process.quiet.items()
            if seconds >= QUIET
        ]
        timeout = min((process.timeout for process in alive if process.timeout), default=None)
        self._node.path.mkdir(0o700, exist_ok=True)
        beat = Heartbeat(self._beats, self._answered, len(ranks), len(alive), quiet, timeout)
        rundir.write(self._node.heartbeat, beat)

    def _save_deaths(self) -> None:
        """Write each death at once, since a cluster may end this agent together with the job.

        The snapshot stays as it is: a verdict may rest on it, and these deaths may be the user's Ctrl-C.
        """
        if self._dead() != self._dead_saved:
            self._save(self._node.deaths)

    def _dead(self) -> int:
        return sum(not process.alive for process in self._ranks())

    def _look(self, request: Request) -> None:
        targets = self._targets()
        rounds = [self._sampler.sample(targets, lambda: self._pause(0.02))] if targets else []
        if request.action == "look" and targets:
            until = time.monotonic() + SAMPLE_GAP
            while time.monotonic() < until:
                self._pause(min(TICK, max(0.0, until - time.monotonic())))
            rounds.append(self._sampler.sample(targets, lambda: self._pause(0.02)))
        samples = self._gathered.samples
        for taken in rounds:
            for pid, sample in taken.items():
                samples[pid] = [*samples.get(pid, ())[-1:], sample]
        kept = {*targets, *(process.pid for process in self._processes.values())}
        kept.update(pid for workers in self._gathered.workers.values() for pid in workers)
        kept.update(stranger.pid for stranger in self._gathered.strangers)
        self._gathered.samples = {pid: found for pid, found in samples.items() if pid in kept}
        self._pause(0)
        if rundir.peek(self._run.request, Request) in (request, None):  # Otherwise nobody waits for it any more.
            self._save(self._node.snapshot)
            self._node.deaths.unlink(missing_ok=True)

    def _targets(self) -> dict[int, Probed | None]:
        ranks = {process.pid: process for process in self._ranks() if process.alive}
        if not ranks:
            return {}
        targets: dict[int, Probed | None] = dict(ranks)
        family = Family()
        for pid in ranks:
            self._gathered.workers[pid] = family.workers(pid, ranks)
            targets.update(dict.fromkeys(self._gathered.workers[pid]))
        if any(p.join and p.join["size"] > len(ranks) for p in ranks.values()):  # A rank may not have joined.
            marker = (layout.LOCAL_VARIABLE, str(self._local))
            self._gathered.strangers = family.strangers(marker, ranks)
            targets.update(dict.fromkeys(stranger.pid for stranger in self._gathered.strangers))
        return targets

    def _save(self, path: Path) -> None:
        self._dead_saved = self._dead()
        notes = []
        if self._sampler.problem:
            notes.append(
                f"py-spy could not read a rank on {self._host} ({self._sampler.problem}), so the rank's own "
                "view of its stack was used, which a held GIL hides."
            )
        self._node.path.mkdir(0o700, exist_ok=True)
        processes = list(self._processes.values())
        taken = snapshot.build(self._host, processes, self._gathered, self._sources, notes)
        rundir.write(path, taken)

    def _log_fault(self) -> None:
        self._faults += 1
        if self._faults <= MAX_LOGGED_FAULTS:
            with contextlib.suppress(OSError), open(self._node.log, "a", opener=rundir.private) as log:
                traceback.print_exc(file=log)


def main() -> None:
    """Arguments: the run directory, the node-local directory and, on the launcher's node, its pid."""
    run, local, *launcher = sys.argv[1:]
    Agent(RunDir(Path(run)), Path(local), int(launcher[0]) if launcher else None).run()
    os._exit(0)  # A sampling thread may be stuck on a process in D state.
