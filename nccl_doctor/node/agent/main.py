"""The node agent's main loop. It follows the probes' files, writes heartbeats, and takes snapshots on request."""

from __future__ import annotations

import contextlib
import fcntl
import json
import math
import os
import select
import shutil
import signal
import sys
import time
import traceback
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from .. import redact, rundir_paths
from ..machine import tools
from ..probe import layout
from ..probe.local_dir import SETTINGS
from ..rundir_paths import NodeDir, RunDir
from ..source_lines import Sources
from . import heartbeat, probe_copy, procs, snapshot, sockets, spy, unprobed
from .cleanup import sweep
from .collect import Collector
from .exits import ExitWatch
from .machine_watch import MachineWatch
from .nccl_logs import NcclLogs
from .probe_reader import Probed
from .sampling import Sampler
from .timing.node import NodeTiming

TICK = 0.2
LINGER = 10.0  # On a node without a launcher, the agent exits this many seconds after the last rank.
MAX_LOGGED_FAULTS = 20
MAX_SPY_TRIALS = 3
MAX_DEAD_HELPERS = 128
ONE_FAILURE = 10.0  # Ranks that fail within this many seconds of the first cause no further reading of the node.
# On a `kill` request: how long to wait before each signal. The first wait lets the job's own launcher act first.
ENDING = ((2.0, signal.SIGTERM), (0.0, signal.SIGCONT), (4.0, signal.SIGKILL))


class Agent:
    def __init__(self, run: RunDir, local: Path, launcher: int | None, wakeup: int) -> None:
        """`wakeup` is a file descriptor that becomes readable when any signal arrives."""
        settings = json.loads((run.probe / SETTINGS).read_bytes())
        self._run = run
        self._id = settings["run"]
        self._local = local
        self._wakeup = wakeup
        self._host = os.uname().nodename
        self._node = _own_directory(run, local, self._host)
        self._launcher = None if launcher is None else ExitWatch(launcher)
        self._processes: dict[str, Probed] = {}
        self._logs = NcclLogs(local, self._node)
        self._sampler = Sampler(spy.find(settings["py_spy"], str(run.spy)))
        self._collector = Collector(self._sampler, str(local), self._pause)
        self._sources = Sources()
        self._machine = MachineWatch()
        self._timing = NodeTiming(self._sources, self._sampler)
        self._failures = self._readings_saved = 0
        self._failed_at = -float("inf")
        self._trials: list[Future[Any]] = []
        self._spy_works = False
        self._last_summary: dict[str, Any] = {}
        self._nodes = 1
        self._beats = self._answered = self._faults = self._endings_saved = 0
        self._beat_at = self._polled_at = -float("inf")
        self._beat_interval = 0.0
        self._needed_at = time.monotonic()
        self._closing = ""
        self._unprobed: tuple[str, str] | None = None
        self._started = self._searched_at = time.monotonic()

    def run(self) -> None:
        try:
            while self._step():
                pass
            with contextlib.suppress(OSError):
                self._logs.collect(last=True)
            if self._closing == "kill":
                self._end_ranks()
        finally:
            spy.stop()
            tools.abandon()
            shutil.rmtree(self._local, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._beat(closed=True)

    def _step(self) -> bool:
        needed = self._is_needed()  # Checked first, so that the final step still saves the last deaths.
        try:
            self._pause(TICK if needed else 0.0)
            if self._endings() != self._endings_saved or self._has_read_after_failure():
                # Save at once, since the cluster may kill this agent together with the job. This goes into a separate
                # file: a verdict may be based on the snapshot, and these deaths may only be the user's Ctrl-C.
                self._save(self._node.deaths)
            if time.monotonic() - self._polled_at >= self._pace().poll:
                self._polled_at = time.monotonic()
                self._serve()
                self._logs.collect()
            if needed and not self._closing:
                self._timing.poll(self._processes.values())
                self._try_spy()
                self._find_unprobed()
        except Exception:  # A full or missing run directory must neither stop the agent nor make it spin.
            self._log_fault()
            time.sleep(TICK)
        return needed and not self._closing

    def _has_read_after_failure(self) -> bool:
        is_recent = time.monotonic() - self._failed_at < ONE_FAILURE
        return is_recent and self._machine.count != self._readings_saved

    def _read_node_on_failure(self) -> None:
        failures = sum(process.has_failed for process in self._processes.values() if process.join)
        if failures > self._failures and time.monotonic() - self._failed_at >= ONE_FAILURE:
            self._failed_at = time.monotonic()
            self._machine.read(self._rank_pids(), None)
        self._failures = failures

    def _rank_pids(self) -> list[int]:
        return [process.pid for process in self._processes.values() if process.join and process.alive]

    def _request(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads(self._run.request.read_bytes()))
        return {}

    def _serve(self) -> None:
        request = self._request()
        self._nodes = request.get("nodes", self._nodes)
        if request and request["run"] != self._id:
            self._closing = "close"  # Another run has taken over the directory.
            self._node = NodeDir(self._local)
        elif request and request["number"] > self._answered:
            try:
                if request["action"] in ("close", "kill"):
                    self._closing = request["action"]
                else:
                    self._take_snapshot(request)
            finally:
                self._answered = request["number"]
            if self._closing != "close":
                self._beat()

    def _take_snapshot(self, request: dict[str, Any]) -> None:
        if request["action"] == "look" and self._rank_pids():
            self._machine.read(self._rank_pids(), heartbeat.pause(self._processes.values()))
        self._collector.take(list(self._processes.values()), twice=request["action"] == "look")
        self._pause(0)
        if self._request().get("number") in (request["number"], None):  # Otherwise a newer request has replaced it.
            self._save(self._node.snapshot, request)
            self._node.deaths.unlink(missing_ok=True)

    def _pause(self, seconds: float) -> None:
        """Sleeps for up to `seconds`, and then updates what is known of every process.

        It wakes as soon as a process dies, because which rank died first decides who is blamed.
        """
        ready = self._wait(seconds)
        for process in self._processes.values():
            process.tick(may_have_ended=not seconds or process.exit.pidfd is None or process.exit.pidfd in ready)
        with contextlib.suppress(OSError):
            self._add_new_processes()
        self._forget_dead_helpers()
        self._machine.poll()
        alive = [process for process in self._processes.values() if process.join and process.alive]
        if all(process.exit.state == "T" for process in alive):  # The whole job is suspended, which is not a stall.
            for process in alive:
                process.quiet = dict.fromkeys(process.quiet, 0.0)
        interval = min(self._beat_interval, self._pace().beat)
        if self._timing.has_news:
            interval = min(interval, rundir_paths.timing_pace(self._node_count()))
        is_due = time.monotonic() - self._beat_at >= interval
        # The heartbeat must not announce a death before deaths.json has it.
        if (is_due or self._summary() != self._last_summary) and self._is_saved():
            with contextlib.suppress(OSError):
                self._beat()

    def _wait(self, seconds: float) -> set[int]:
        """Waits for a death or a signal, for one tick at most. Returns the file descriptors that are ready."""
        poll = select.poll()
        for process in self._processes.values():
            if process.exit.pidfd is not None:
                poll.register(process.exit.pidfd, select.POLLIN)
        poll.register(self._wakeup, select.POLLIN)
        ready = {descriptor for descriptor, _ in poll.poll(min(seconds, TICK) * 1000)}
        if self._wakeup in ready:
            os.read(self._wakeup, 4096)
            self._polled_at = -float("inf")
        return ready

    def _add_new_processes(self) -> None:
        for name in os.listdir(self._local):
            if name.endswith(layout.JOURNAL) and name not in self._processes:
                self._processes[name] = process = Probed(self._local / name)
                redact.learn(procs.environment(process.pid), procs.arguments(process.pid))
                self._machine.add_process(process.pid)
                process.tick()

    def _forget_dead_helpers(self) -> None:
        """Limits how many dead non-rank processes are remembered. A job may start any number that import torch."""
        gone = [name for name, p in self._processes.items() if not (p.alive or p.join or p.has_crashed)]
        for name in gone[:-MAX_DEAD_HELPERS]:
            self._processes.pop(name).remove_files()

    def _pace(self) -> rundir_paths.Pace:
        return rundir_paths.pace(self._node_count(), heartbeat.is_alert(self._processes.values()))

    def _node_count(self) -> int:
        nodes: int = self._last_summary.get("size", 0) // max(self._last_summary.get("alive", 0), 1)
        return max(nodes, self._nodes)

    def _is_needed(self) -> bool:
        if not self._local.exists() or (self._local / layout.LEAVE).exists():
            return False
        if self._launcher is not None:
            self._launcher.poll()
        watched = self._launcher is not None and self._launcher.ended is None
        if watched or any(process.alive for process in self._processes.values()):
            self._needed_at = time.monotonic()
        return time.monotonic() - self._needed_at < (LINGER if self._launcher is None else 1.0)

    def _summary(self) -> dict[str, Any]:
        return {
            **heartbeat.summary(self._processes.values()),
            "unprobed": self._unprobed,
            "warned": self._logs.warned,
            "reading": math.ceil(self._machine.expected_in * 2) / 2 if self._failures else 0.0,
        }

    def _beat(self, closed: bool = False) -> None:
        self._beats += 1
        self._last_summary = self._summary()
        self._beat_at, self._beat_interval = time.monotonic(), self._pace().beat
        beat = {
            **self._last_summary,
            "beat": self._beats,
            "answered": self._answered,
            "quiet": heartbeat.pulses(self._processes.values()),
            "host": self._host,
            "addresses": sockets.addresses(),
            "has_launcher": self._launcher is not None and self._launcher.ended is None,
            "closed": closed,
            "slurm_node": os.environ.get("SLURMD_NODENAME", ""),
        }
        try:
            if timing := self._timing.record(self._processes.values()):
                beat["timing"] = _json(timing)
        except Exception:  # Without a heartbeat, the launcher would take the node for frozen.
            self._log_fault()
        write(self._node.heartbeat, beat)

    def _endings(self) -> int:
        ranks = [process for process in self._processes.values() if process.join or process.has_crashed]
        return sum(process.is_over + (not process.alive) for process in ranks)

    def _is_saved(self) -> bool:
        return bool(self._closing) or self._endings() == self._endings_saved

    def _save(self, path: Path, request: dict[str, Any] | None = None) -> None:
        self._read_node_on_failure()
        self._endings_saved, self._readings_saved = self._endings(), self._machine.count
        ending = [process for process in self._processes.values() if process.is_over and process.alive]
        in_full = request["in_full"] if request else ()
        taken = snapshot.build(
            self._host, [*self._processes.values()], self._collector.gathered, self._sources, in_full
        )
        write(path, {**taken, "readings": self._machine.record(), "request": request["number"] if request else 0})
        for process in ending:
            process.stem.with_suffix(layout.SAVED).touch(0o600)

    def _try_spy(self) -> None:
        """Tests py-spy on a process, and tells the probes if it works. Until then, each records its own stacks."""
        last = self._trials[-1] if self._trials else None
        if self._spy_works or (last is not None and not last.done()):
            return
        if last is not None and last.exception() is None:
            self._spy_works = True
            (self._local / layout.SPY_WORKS).touch()
        elif len(self._trials) < MAX_SPY_TRIALS:
            alive = [process.pid for process in self._processes.values() if process.alive]
            self._trials += [self._sampler.try_spy(pid) for pid in alive[-1:]]

    def _find_unprobed(self) -> None:
        """Looks for a process that loaded torch without the probe, less and less often, until the node has a rank."""
        now = time.monotonic()
        is_due = now - self._searched_at > 1 + (now - self._started) / 10
        if is_due and not self._last_summary.get("ranks") and not self._unprobed:
            self._searched_at = now
            ancestors = [process.pid for process in self._processes.values() if process.alive]
            ancestors += [self._launcher.pid] if self._launcher is not None else []
            self._unprobed = unprobed.find(str(self._run.probe), str(self._local), ancestors)

    def _end_ranks(self) -> None:
        """Ends the job's processes on this node, since a launcher on another node may fail to.

        Only processes that have written probe files for this run are signalled. Under Ray, only the ranks are. The
        launcher ends the driver, and Ray then ends the rest, except for detached actors, which other jobs may be using.
        """
        ours = [process for process in self._processes.values() if process.join or not process.ray.facts]
        for seconds, number in ENDING:
            until = time.monotonic() + seconds
            while time.monotonic() < until and any(process.alive for process in ours):
                self._pause(TICK)
            for process in ours:
                process.exit.signal(number)

    def _log_fault(self) -> None:
        self._faults += 1
        if self._faults <= MAX_LOGGED_FAULTS:
            with contextlib.suppress(OSError), open(self._node.log, "a", opener=rundir_paths.private) as log:
                traceback.print_exc(file=log)


def _own_directory(run: RunDir, local: Path, host: str) -> NodeDir:
    """This agent's directory under `nodes/`: the one already claimed for these ranks, or else a new one."""
    name = local / layout.NODE_NAME
    if not name.exists():
        name.write_text(run.claim_node(host).path.name)
    return NodeDir(run.nodes / name.read_text())


def write(path: Path, value: object) -> None:
    # A file name or an exception message may contain lone surrogates, which UTF-8 cannot encode.
    rundir_paths.replace(path, _json(value).encode(errors="replace"))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def main() -> None:
    """The arguments are the run directory, the node-local directory and, on a launcher's node, the launcher's pid."""
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    os.write(writable, b"\0")  # A request may be waiting already.
    # Slurm signals every process in a step. The agent must survive that, to see how the ranks end. The launcher uses
    # SIGURG to wake the agent.
    for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU", "URG"):
        signal.signal(getattr(signal, f"SIG{name}"), lambda *_: None)
    run, local, *launcher = sys.argv[1:]
    redact.learn(os.environ, ())
    with contextlib.suppress(OSError):
        # systemd-tmpfiles does not remove a locked directory.
        fcntl.flock(os.open(local, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)
    with contextlib.suppress(OSError):
        probe_copy.make(RunDir(Path(run)), Path(local))
    with contextlib.suppress(OSError):
        sweep(Path(local))
    try:
        Agent(RunDir(Path(run)), Path(local), int(launcher[0]) if launcher else None, readable).run()
    finally:
        shutil.rmtree(local, ignore_errors=True)
    os._exit(0)  # A normal exit would wait for the sampling threads, and one may be stuck on a process in state D.
