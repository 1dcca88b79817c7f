"""Decides what became of each rank, and whether its death was a cause or a consequence.

When one rank fails, its peers get communication errors and the launcher kills the rest. Those deaths are called the
aftermath. Each rank is first judged by its own record. Then the ranks are compared, and those that died in the
aftermath become TERMINATED, so that only the first failure is left as CRASHED.
"""

import signal
from collections import Counter
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from ...model import NOTICEABLE, Event, Failure, Group, Process, State, Wait
from . import exceptions
from .stacks import ThreadView

SIMULTANEOUS = 0.05
"""Seconds. Deaths this close together have one cause, since a launcher takes longer to react to the first."""

SLOW_DEATH = 10.0
"""Seconds that a process may take to die of SIGKILL. Launchers allow more than this between SIGTERM and SIGKILL."""

MAX_TIMEOUTS = 64
"""How many timed-out ranks a death is compared with."""

LAUNCHER_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGKILL, signal.SIGQUIT)
"""The signals with which launchers end ranks."""

LAUNCHER_SIGNALS_IN_LOGS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGKILL)
"""The same list as `rank_status_logs` uses it. It lacks SIGQUIT, and adding that would change verdicts."""


class RankState(Enum):
    ALIVE = auto()
    FROZEN = auto()
    """The process is stopped, or is stuck in the kernel (state D)."""
    FINISHED = auto()
    """The program ended, or it destroyed the default process group."""
    CRASHED = auto()
    """The process ended with an exception of its own, an exit code other than 0, or a signal."""
    PEER_ERROR = auto()
    """The rank got a communication error."""
    ABORTED = auto()
    """The process died, and that may be a cause or a consequence.

    This is usually SIGABRT. That can be a crash, but NCCL's watchdog also aborts after a timeout, and so does gloo when
    a peer sends the wrong size.
    """
    TERMINATED = auto()
    """The launcher or the user ended the process."""


class RankStatus(NamedTuple):
    state: RankState
    error: Failure | None = None
    """The exception that ended the rank or, in state PEER_ERROR, the communication error."""
    handling: Failure | None = None
    """An exception of the rank's own that it was handling."""
    exit: Event | None = None
    """The program's call of an exit function."""
    time: float | None = None
    """When the rank failed or finished."""

    @property
    def left_no_reason(self) -> bool:
        """Whether the record has neither an exception nor an exit call, as after a signal."""
        return self.error is None and self.exit is None


class _Death(NamedTuple):
    time: float
    rank: int


class _Suspicion(IntEnum):
    """How likely it is that a death was the job's first failure, and not part of the aftermath."""

    AFTER_TIMEOUT = -1
    """The rank died about when ranks on other hosts timed out."""
    WATCHDOG_ABORT = 0
    """SIGABRT, well after the rank's last call."""
    LAUNCHER_LIKE = 1
    """A signal that launchers send, or an exit code with no exit call behind it."""
    KILLED = 2
    """SIGKILL or an unknown exit status, when the rank was not the only one on its host to die."""
    LIKELY = 3
    CERTAIN = 4
    """Something that no launcher causes, such as an exception of the rank's own, or SIGSEGV."""


def statuses(processes: dict[int, Process], groups: dict[str, Group], interrupted: bool) -> dict[int, RankStatus]:
    """The status of each rank of a job whose processes were followed to their end."""
    generations = {rank: _world_generation(process, groups) for rank, process in processes.items()}
    newest: dict[int, int] = {}
    for rank, process in processes.items():
        newest[process.world] = max(newest.get(process.world, 0), generations[rank])
    found = {rank: _own_status(p, generations[rank] < newest[p.world]) for rank, p in processes.items()}
    _excuse_later_deaths(processes, found)
    _excuse_deaths_on_other_hosts(processes, found)
    _excuse_signal_to_whole_job(processes, found)
    for rank, status in found.items():
        # Had the rank ended before the interruption, with its peers waiting, there would have been a verdict already.
        if interrupted and (status.state is RankState.FINISHED or _could_be_aftermath(processes[rank], status)):
            _excuse(found, rank)
        if found[rank].state is RankState.TERMINATED and _is_frozen(processes[rank]):
            found[rank] = status._replace(state=RankState.FROZEN)
    return found


def exit_status(process: Process) -> int | None:
    """The exit code, or minus the signal's number. None if the process is running or its status is unknown."""
    return process.ending.status if process.ending is not None else None


# What one rank's own record shows.


def _world_generation(process: Process, groups: dict[str, Group]) -> int:
    """The number of the latest init_process_group call that the process has made."""
    worlds = (groups[key] for key in process.groups if len(groups[key].ranks) == process.world_size)
    return max((world.generation for world in worlds), default=0)


def _own_status(process: Process, peers_rejoined: bool) -> RankStatus:
    """Judges a process by its own record.

    If `peers_rejoined`, other ranks have called init_process_group again. This rank is then expected to do so too, so
    destroying the old process group was not its end.
    """
    finished, crash = _last(process, "finished"), _last(process, "crash")
    has_ended = process.ending is not None or finished is not None
    exit_call = _exit_call(process) if has_ended else None
    exit_code = exit_status(process)
    if exit_code is None and exit_call is not None:
        exit_code = exit_call.code
    failing_exit = exit_call if exit_call is not None and exit_call.code else None
    fatal = crash or (failing_exit if exit_code else None)
    error = fatal.error if fatal else None
    leave = None if peers_rejoined else _destroyed_world(process)
    handling = _handled_error(process, exit_call, leave)
    time = next((event.time for event in (fatal, leave, finished, process.ending) if event and event.time), None)

    if process.killed_for_memory and leave is None:
        return RankStatus(RankState.CRASHED, None, handling, None, time)
    peer_error = exceptions.communication_error(error) or _unrecovered_error(process)
    if peer_error is not None:
        return RankStatus(RankState.PEER_ERROR, peer_error, handling or exceptions.own(peer_error), exit_call, time)
    if error is not None and error.type != "SystemExit":
        return RankStatus(RankState.CRASHED, error, handling, exit_call, time)
    if process.ending is not None and process.ending.imposed and leave is None:
        return RankStatus(RankState.TERMINATED, None, handling, None, time)
    # A signal that comes after the program's end, such as an abort in a destructor, harms no peer.
    reached_its_end = leave is not None or (finished is not None and failing_exit is None)
    if exit_code == 0 or (reached_its_end and (exit_code or 0) <= 0):
        return RankStatus(RankState.FINISHED, None, handling, exit_call, time)
    if exit_code == -signal.SIGABRT:
        return RankStatus(RankState.ABORTED, None, handling, None, time)
    if has_ended:
        return RankStatus(RankState.CRASHED, None, handling, exit_call, time)
    return RankStatus(RankState.FROZEN if _is_frozen(process) else RankState.ALIVE, None, handling)


def _last(process: Process, kind: str) -> Event | None:
    return next((event for event in reversed(process.events) if event.kind == kind), None)


def _exit_call(process: Process) -> Event | None:
    """The exit call that says most. There can be several: multiprocessing adds its own after the program's."""
    exits = [event for event in process.events if event.kind == "exit"]
    with_error = [event for event in exits if event.error]
    with_stack = [event for event in exits if event.path]
    if with_error:
        return with_error[-1]
    if with_stack:
        return with_stack[0]
    return exits[-1] if exits else None


def _destroyed_world(process: Process) -> Event | None:
    """The destruction of the default process group, unless the process has made a call since."""
    leave = _last(process, "leave")
    latest = process.ops[-1].called_at if process.ops else None
    return leave if leave is not None and (leave.time or 0) >= (latest or 0) else None


def _handled_error(process: Process, *events: Event | None) -> Failure | None:
    """An exception of the rank's own that it was handling at one of these events, at present, or at its last call."""
    latest = process.ops[-1] if process.ops else None
    candidates = [event.error for event in (*events, _last(process, "handling")) if event is not None]
    if latest is not None and latest.state is not State.FAILED and process.ending is not None:
        candidates.append(latest.error)
    return next(filter(None, map(exceptions.own, candidates)), None)


def _unrecovered_error(process: Process) -> Failure | None:
    """The first communication error that no successful call has followed."""
    first = None
    last_success = 0.0
    for op in reversed(process.ops):
        if op.state is State.FAILED:
            first = exceptions.communication_error(op.error) or first
        elif op.state is State.COMPLETED or op.wait is Wait.ASKED:
            last_success = op.called_at or 0.0
            break
    raised = _last(process, "raised")
    if first is None and raised is not None and (raised.time or 0) > last_success:
        return exceptions.communication_error(raised.error)
    return first


def _is_frozen(process: Process) -> bool:
    view = ThreadView(process)
    if not view.samples:
        return False
    states = [sample.state for sample in process.samples[-2:]]
    is_stopped = all(state in "Tt" for state in states)
    is_stuck_in_kernel = states == ["D", "D"] and not view.is_busy and not view.is_moving
    return is_stopped or is_stuck_in_kernel


def _launcher_signal(process: Process) -> int | None:
    """The signal that killed the process, if it is one that launchers send."""
    exit_code = exit_status(process)
    return -exit_code if exit_code is not None and -exit_code in LAUNCHER_SIGNALS else None


def _could_be_aftermath(process: Process, status: RankStatus) -> bool:
    if status.state is not RankState.CRASHED or process.killed_for_memory:
        return status.state is RankState.ABORTED
    if status.error is not None:
        return exceptions.is_aftermath(status.error)
    return (exit_status(process) or 0) >= 0 or _launcher_signal(process) is not None  # No launcher sends SIGSEGV.


def _idle_before_death(process: Process) -> float:
    """Seconds from the last call of a process to its end. Calls after a recent failed one do not count."""
    if process.ending is None or not process.ending.time or not process.ops:
        return 0.0
    failed_calls = [op.called_at for op in process.ops[-8:] if op.called_at and op.state is State.FAILED]
    since = failed_calls[0] if failed_calls else process.ops[-1].called_at
    return process.ending.time - since if since else 0.0


def _excuse(found: dict[int, RankStatus], rank: int) -> None:
    """Records that a rank's death was not its own fault."""
    found[rank] = found[rank]._replace(state=RankState.TERMINATED)


# Deaths on one host, which share a clock.


def _excuse_later_deaths(processes: dict[int, Process], found: dict[int, RankStatus]) -> None:
    """Once one rank has failed, the launcher ends the rest. So on each host, only the first death can be the cause."""
    for deaths in _deaths_by_host(processes, found).values():
        deaths.sort()
        _order_simultaneous(deaths, processes, found)
        _move_sigterms_last(deaths, processes, found)
        _move_slow_sigkill_first(deaths, processes, found)
        first = deaths[0]
        for time, rank in deaths[1:]:
            process, status = processes[rank], found[rank]
            same_state = status.state is found[first.rank].state
            same_exit = exit_status(process) == exit_status(processes[first.rank])
            died_with_first = same_state and same_exit and status.error is None and time - first.time < SIMULTANEOUS
            if _could_be_aftermath(process, status) and not died_with_first:
                _excuse(found, rank)


def _deaths_by_host(processes: dict[int, Process], found: dict[int, RankStatus]) -> dict[str, list[_Death]]:
    deaths: dict[str, list[_Death]] = {}
    for rank, status in found.items():
        process = processes[rank]
        has_failed = status.state in (RankState.CRASHED, RankState.ABORTED, RankState.PEER_ERROR)
        if has_failed and status.time is not None and process.ending is not None:
            # A communication error affects others only when the process ends: the launcher notices, and sockets close.
            time = process.ending.time if status.state is RankState.PEER_ERROR else status.time
            deaths.setdefault(process.host, []).append(_Death(time or status.time, rank))
    return deaths


def _order_simultaneous(deaths: list[_Death], processes: dict[int, Process], found: dict[int, RankStatus]) -> None:
    """A busy agent finds several deaths at once, in no order. Of those, SIGTERM is the likeliest to be a reaction."""
    together = [death for death in deaths if death.time - deaths[0].time < SIMULTANEOUS]
    if all(found[death.rank].state is not RankState.PEER_ERROR for death in together):
        together.sort(key=lambda death: exit_status(processes[death.rank]) == -signal.SIGTERM)
        deaths[: len(together)] = together


def _peer_errors_are_explained(found: dict[int, RankStatus]) -> bool:
    """Whether something other than a killed rank accounts for the communication errors."""
    return any(
        status.state in (RankState.FINISHED, RankState.ABORTED) or exceptions.is_timeout(status.error)
        for status in found.values()
    )


def _move_sigterms_last(deaths: list[_Death], processes: dict[int, Process], found: dict[int, RankStatus]) -> None:
    """A launcher can send SIGTERM so quickly that the agent sees both deaths at once, and in either order.

    The launcher may also have reaped the rank by then, so that its exit status is unknown.
    """

    def may_be_sigterm(rank: int) -> bool:
        status = found[rank]
        is_unexplained = status.state is RankState.CRASHED and status.left_no_reason
        exit_code = exit_status(processes[rank])
        return exit_code == -signal.SIGTERM or (is_unexplained and exit_code is None)

    dead = [found[death.rank] for death in deaths]
    error_times = [status.time for status in dead if status.state is RankState.PEER_ERROR and status.time]
    if error_times and _peer_errors_are_explained(found):
        first_error = min(error_times)
        deaths.sort(key=lambda death: may_be_sigterm(death.rank) and death.time > first_error)


def _move_slow_sigkill_first(deaths: list[_Death], processes: dict[int, Process], found: dict[int, RankStatus]) -> None:
    """A large process takes a while to die of SIGKILL. A peer that saw its sockets close can exit before it does."""
    first = found[deaths[0].rank]
    if first.state is not RankState.PEER_ERROR or not exceptions.is_closed_connection(first.error):
        return
    killed = [death for death in deaths if exit_status(processes[death.rank]) == -signal.SIGKILL]
    if len(killed) == 1 and not _peer_errors_are_explained(found) and killed[0].time - deaths[0].time < SLOW_DEATH:
        deaths.remove(killed[0])
        deaths.insert(0, killed[0])


# Deaths on different hosts, whose clocks cannot be compared.


def _excuse_deaths_on_other_hosts(processes: dict[int, Process], found: dict[int, RankStatus]) -> None:
    """Of the first deaths of all hosts, keeps only those that look least like a launcher's doing."""
    ranks_on_host = Counter(process.host for process in processes.values())
    if len(ranks_on_host) < 2:
        return
    dead = [rank for rank, status in found.items() if status.state in (RankState.CRASHED, RankState.ABORTED)]
    dead_on_host = Counter(processes[rank].host for rank in dead)
    timeouts = _timeouts(processes, found)[:MAX_TIMEOUTS]
    suspicions = {}
    for rank in dead:
        host = processes[rank].host
        died_alone = dead_on_host[host] == 1 and ranks_on_host[host] > 1
        suspicions[rank] = _suspicion(processes[rank], found[rank], died_alone, timeouts)
    highest = max([_Suspicion.WATCHDOG_ABORT, *suspicions.values()])
    for rank, suspicion in suspicions.items():
        if suspicion < highest and (found[rank].state is RankState.CRASHED or highest is _Suspicion.CERTAIN):
            _excuse(found, rank)


def _timeouts(processes: dict[int, Process], found: dict[int, RankStatus]) -> list[tuple[str, float]]:
    """For each rank that gave up waiting and died: its host, and for how many seconds it had waited."""
    timeouts = []
    for rank, process in processes.items():
        gave_up = found[rank].state is RankState.ABORTED or exceptions.is_timeout(found[rank].error)
        if gave_up and (idle := _idle_before_death(process)) > NOTICEABLE:
            timeouts.append((process.host, idle))
    return timeouts


def _suspicion(process: Process, status: RankStatus, died_alone: bool, timeouts: list[tuple[str, float]]) -> _Suspicion:
    idle = _idle_before_death(process)
    if status.state is RankState.ABORTED:
        return _Suspicion.LIKELY if idle <= NOTICEABLE else _Suspicion.WATCHDOG_ABORT
    if not _could_be_aftermath(process, status):
        return _Suspicion.CERTAIN
    if any(host != process.host and idle > waited / 2 for host, waited in timeouts):
        return _Suspicion.AFTER_TIMEOUT
    if exit_status(process) in (-signal.SIGKILL, None):
        return _Suspicion.LIKELY if died_alone or status.exit is not None else _Suspicion.KILLED
    return _Suspicion.LIKELY if status.exit is not None and status.exit.code else _Suspicion.LAUNCHER_LIKE


def _excuse_signal_to_whole_job(processes: dict[int, Process], found: dict[int, RankStatus]) -> None:
    """When the whole job gets a signal, some rank has to die first. That does not make it the cause."""
    signals = {rank: _launcher_signal(process) for rank, process in processes.items()}
    crashed = [rank for rank, status in found.items() if status.state is RankState.CRASHED]
    crashed = [rank for rank in crashed if not processes[rank].killed_for_memory]
    signalled = [rank for rank in crashed if signals[rank] or _got_keyboard_interrupt(found[rank])]
    # A peer may see the first rank's sockets close before the same signal ends that peer too.
    peers = [rank for rank, status in found.items() if status.state is RankState.PEER_ERROR and signals[rank]]
    other_hosts = {processes[rank].host for rank in peers} - {processes[rank].host for rank in signalled}
    reached_several = len(signalled) > 1 or bool(other_hosts)
    # SIGKILL also comes from the kernel when memory runs out, so it takes a majority to excuse that.
    has_sigkill = any(signals[rank] == signal.SIGKILL for rank in signalled)
    reached_most = len(found) > 1 and len(signalled) * 2 > len(found)
    if reached_most or (reached_several and not has_sigkill):
        for rank in signalled:
            _excuse(found, rank)


def _got_keyboard_interrupt(status: RankStatus) -> bool:
    return status.error is not None and status.error.type == "KeyboardInterrupt"
