"""The link process: listens if this is rank 0's node, dials otherwise, and keeps trying until its stdin closes.

It is a process of its own so that nothing that comes over the network can stop the launcher, which the job's exit
status and often its container depend on.
"""

import fcntl
import ipaddress
import itertools
import os
import resource
import select
import signal
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import msgspec
import zmq

from ...errors import DoctorError
from ...node.rundir_paths import RunDir
from ...rundir import schema
from ..console import Console
from ..signals import ENDING, PASSING
from . import sockets
from .collector import Collector
from .connection import Broken, Connection
from .dialer import Dialer, SameDirectory
from .listener import CannotListen, Listener, listen
from .mirror import Mirror
from .notices import Notices
from .settings import Address, Settings

TICK = 0.1
RETRY_AFTER = 1.0
LAST_WORDS = 1.0
"""How many seconds the last messages get to leave, once the launcher has finished."""
MAX_MEMORY = 1 << 30


class LinkProcess:
    def __init__(self, run: RunDir, settings: Settings, console: Console) -> None:
        self._run = run
        self._manifest = schema.read_manifest(run)
        self._settings = settings
        self._console = console
        self._notices = Notices(settings.address, console)
        self._keys = sockets.Keys.of(settings.secret)
        self._context = sockets.Context()
        self._mirror = Mirror(run)
        self._lock = os.open(run.nodes, os.O_RDONLY)

    def run(self) -> None:
        with suppress(SameDirectory):
            for attempt in itertools.count():
                self._try(attempt)
                if _launcher_has_finished(RETRY_AFTER):
                    break
        self._context.term()

    def _try(self, attempt: int) -> None:
        """The name is resolved anew each time, since a pod that restarts gets another address."""
        try:
            addresses = sockets.resolve(self._settings.address)
        except DoctorError as error:
            self._notices.down(str(error), at_once=True)
            return
        obstacle = None
        if self._settings.may_listen:
            try:
                return self._listen(addresses)
            except CannotListen as error:  # Another launcher of this job may be listening, so it is no fault yet.
                obstacle = None if error.is_elsewhere and self._settings.node_rank is None else error
        try:
            self._dial(addresses[attempt % len(addresses)])
        except Broken as error:
            if not self._is_over():
                cause = obstacle if obstacle and not self._notices.has_been_up else error
                self._notices.down(str(cause), at_once=error.is_refused or cause is obstacle)
        except OSError as error:
            self._notices.down(f"this node cannot write to {self._run.path} ({error.strerror})", at_once=True)

    def _listen(self, addresses: list[Address]) -> None:
        server = listen(self._context, addresses, self._keys)
        try:
            self._notices.up()
            if warning := loopback_warning(self._settings.address, addresses):
                self._console.say_once(warning)
            Listener(server, Collector(self._run)).serve(_launcher_has_finished)
        finally:
            server.close(LAST_WORDS)

    def _dial(self, address: Address) -> None:
        if not self._has_directory():
            return
        with closing(Connection(self._context, address, self._keys)) as connection:
            dialer = Dialer(self._run, self._manifest, self._mirror, connection, self._console.say_once)
            finished_at = None
            while finished_at is None or (connection.is_waiting and time.monotonic() < finished_at + LAST_WORDS):
                if finished_at is None and _launcher_has_finished():
                    finished_at = time.monotonic()
                else:
                    zmq.select(list(connection.sockets), [], [], TICK)
                dialer.step()
                if connection.has_answered:
                    self._notices.up()

    def _has_directory(self) -> bool:
        """Of several launchers with one run directory, as with one per rank, only one dials at a time."""
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Some file systems have no locks.
            return not isinstance(error, BlockingIOError)
        return True

    def _is_over(self) -> bool:
        request = schema.peek(self._run.request, schema.Request)
        return self._notices.has_been_up and request is not None and request.action in ("close", "kill")


def loopback_warning(given: Address, addresses: list[Address]) -> str:
    """Many systems map their own host name to 127.0.1.1. Returns an empty string if that is not the trouble."""
    first = addresses[0].host
    if given.host in (first, "localhost") or not ipaddress.ip_address(first).is_loopback:
        return ""
    return f"{given.host} resolves to {first} here, where no other node can reach the link. Give its IP address."


def _launcher_has_finished(wait: float = 0.0) -> bool:
    return bool(select.select([sys.stdin], [], [], wait)[0])


def _set_limits() -> None:
    """Each dialer takes a file descriptor. And whatever peers send, they cannot use up the job's memory."""
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file would hold the secret.


def main() -> None:
    """The argument is the run directory. The settings come as one line on stdin, where no other process sees them."""
    for number in (*ENDING, *PASSING):  # Slurm signals every process in a step, and the last evidence is still to come.
        signal.signal(number, signal.SIG_IGN)
    _set_limits()
    run = RunDir(Path(sys.argv[1]))
    console = Console(run.path)
    try:
        LinkProcess(run, msgspec.json.decode(sys.stdin.buffer.readline(), type=Settings), console).run()
    except Exception as error:
        reason = str(error) if isinstance(error, DoctorError) else f"it has had an internal error ({error!r})."
        console.say(f"the link is off: {reason}")
    os._exit(0)
