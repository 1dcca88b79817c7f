"""What became of each process, and whether that was its own doing."""

import signal
from enum import Enum, auto
from typing import NamedTuple

from ..model import Event, Failure, Process, State, Wait
from . import failures
from .stacks import View

# Deaths this close together are one event. A launcher takes longer than this to react to the first.
SIMULTANEOUS = 0.05
SLOW_DEATH = 10.0  # Less than launchers allow between SIGTERM and SIGKILL.

_SENT_BY_LAUNCHERS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGKILL, signal.SIGQUIT)


class Fate(Enum):
    ALIVE = auto()
    FROZEN = auto()
    FINISHED = auto()
    """Its program ended, or it destroyed the world."""
    CRASHED = auto()
    VICTIM = auto()
    """Raised a communication error."""
    ABORTED = auto()
    """SIGABRT: a crash, unless it came from NCCL's watchdog or from gloo on a peer's wrong size."""
    ENDED = auto()
    """Stopped by its launcher or its user."""


class Standing(NamedTuple):
    fate: Fate
    error: Failure | None = None
    """The exception that ended it or, for a victim, the communication error."""
    handling: Failure | None = None
    """An exception of its own that it was cleaning up after."""
    exit: Event | None = None
    time: float | None = None


def standings(processes: dict[int, Process], interrupted: bool) -> dict[int, Standing]:
    found = {rank: _alone(process) for rank, process in processes.items()}
    _excuse_aftermath(processes, found)
    _excuse_outside_signal(processes, found)
    for rank, standing in found.items():
        # Had it ended before the interruption, and been missed, there would have been a verdict already.
        if interrupted and (standing.fate is Fate.FINISHED or _could_be_aftermath(processes[rank], standing)):
            found[rank] = standing = standing._replace(fate=Fate.ENDED)
        if standing.fate is Fate.ENDED and _is_frozen(processes[rank]):
            found[rank] = standing._replace(fate=Fate.FROZEN)
    return found


def _last(process: Process, *kinds: str) -> Event | None:
    return next((event for event in reversed(process.events) if event.kind in kinds), None)


def _alone(process: Process) -> Standing:
    """Judge a process without regard to the others."""
    ending, finished, crash = process.ending, _last(process, "finished"), _last(process, "crash")
    over = ending is not None or finished is not None
    exits = [event for event in process.events if event.kind == "exit"] if over else []
    # multiprocessing follows the program's own exit call with one of its own.
    call = next((e for e in reversed(exits) if e.error), None) or next((e for e in exits if e.path), None)
    call = call or (exits[-1] if exits else None)
    status = exit_status(process)
    if status is None and call is not None:
        status = call.code
    leave = _left(process)
    fatal = crash or (call if call is not None and call.code and status else None)
    error = fatal.error if fatal else None
    handling = _handling(process, call, leave)
    time = next((e.time for e in (fatal, leave, finished, ending) if e is not None and e.time), None)

    lost = failures.communication_error(error) or _unmended_error(process)
    if lost is not None:
        return Standing(Fate.VICTIM, lost, handling or failures.own(lost), call, time)
    if error is not None and error.type != "SystemExit":
        return Standing(Fate.CRASHED, error, handling, call, time)
    # What happens to a process once its program has ended, such as an abort in a destructor, harms no peer.
    completed = finished is not None and not (call and call.code) and (status or 0) <= 0
    if completed or status == 0 or (leave is not None and (status or 0) <= 0):
        return Standing(Fate.FINISHED, None, handling, call, time)
    if status == -signal.SIGABRT:
        return Standing(Fate.ABORTED, None, handling, None, time)
    if over:
        return Standing(Fate.CRASHED, None, handling, call, time)
    return Standing(Fate.FROZEN if _is_frozen(process) else Fate.ALIVE, None, handling)


def _left(process: Process) -> Event | None:
    """Its destruction of the world, unless it has joined another since."""
    leave = _last(process, "leave")
    latest = process.ops[-1].called_at if process.ops else None
    return leave if leave is not None and (leave.time or 0) >= (latest or 0) else None


def _handling(process: Process, *events: Event | None) -> Failure | None:
    latest = process.ops[-1] if process.ops else None
    candidates = [event.error for event in (*events, _last(process, "handling")) if event is not None]
    if latest is not None and latest.state is not State.FAILED and process.ending is not None:
        candidates.append(latest.error)
    return next((found for error in candidates if (found := failures.own(error))), None)


def _unmended_error(process: Process) -> Failure | None:
    """The first communication error that no successful call has followed."""
    first = None
    since = 0.0
    for op in reversed(process.ops):
        if op.state is State.FAILED:
            first = failures.communication_error(op.error) or first
        elif op.state is State.COMPLETED or op.wait is Wait.ASKED:
            since = op.called_at or 0.0
            break
    raised = _last(process, "raised")
    if first is None and raised is not None and (raised.time or 0) > since:
        return failures.communication_error(raised.error)
    return first


def _is_frozen(process: Process) -> bool:
    states = [sample.state for sample in process.samples[-2:]]
    view = View(process)
    if not view.samples:
        return False
    return all(state in "Tt" for state in states) or (states == ["D", "D"] and not view.is_busy and not view.is_moving)


def _could_be_aftermath(process: Process, standing: Standing) -> bool:
    if standing.fate is not Fate.CRASHED:
        return standing.fate is Fate.ABORTED
    if standing.error is not None:
        return failures.is_aftermath(standing.error)
    return (exit_status(process) or 0) >= 0 or _signal(process) is not None  # No launcher sends SIGSEGV.


def exit_status(process: Process) -> int | None:
    return process.ending.status if process.ending is not None else None


def _signal(process: Process) -> int | None:
    status = exit_status(process)
    return -status if status is not None and -status in _SENT_BY_LAUNCHERS else None


def _excuse_aftermath(processes: dict[int, Process], found: dict[int, Standing]) -> None:
    """Once one rank has failed, launchers end the rest. Only clocks of one host are compared."""
    failed: dict[str, list[tuple[float, int]]] = {}
    for rank, standing in found.items():
        process = processes[rank]
        failing = standing.fate in (Fate.CRASHED, Fate.ABORTED, Fate.VICTIM)
        if failing and standing.time is not None and process.ending is not None:
            # A launcher reacts to a death, and a victim's peers see its socket close.
            died = process.ending.time if standing.fate is Fate.VICTIM else standing.time
            failed.setdefault(process.host, []).append((died or standing.time, rank))
    for deaths in failed.values():
        deaths.sort()
        _put_cause_first(deaths, processes, found)
        first_time, first = deaths[0]
        for time, rank in deaths[1:]:
            process, standing = processes[rank], found[rank]
            alike = standing.fate is found[first].fate and exit_status(process) == exit_status(processes[first])
            together = alike and standing.error is None and time - first_time < SIMULTANEOUS
            if _could_be_aftermath(process, standing) and not together:
                found[rank] = standing._replace(fate=Fate.ENDED)


def _put_cause_first(
    deaths: list[tuple[float, int]], processes: dict[int, Process], found: dict[int, Standing]
) -> None:
    """A large process takes a while to die of SIGKILL, and a peer that saw its sockets close can be quicker."""
    first = found[deaths[0][1]]
    if first.fate is not Fate.VICTIM or not failures.is_closed_connection(first.error):
        return
    killed = [death for death in deaths if exit_status(processes[death[1]]) == -signal.SIGKILL]
    explained = any(s.fate in (Fate.FINISHED, Fate.ABORTED) or failures.is_timeout(s.error) for s in found.values())
    if len(killed) == 1 and not explained and killed[0][0] - deaths[0][0] < SLOW_DEATH:
        deaths.insert(0, deaths.pop(deaths.index(killed[0])))


def _excuse_outside_signal(processes: dict[int, Process], found: dict[int, Standing]) -> None:
    """When the whole job is signalled, some rank has to die first."""
    crashed = [rank for rank, standing in found.items() if standing.fate is Fate.CRASHED]
    signalled = [rank for rank in crashed if _signal(processes[rank]) or _interrupted(found[rank])]
    polite = len(signalled) > 1 and all(_signal(processes[rank]) != signal.SIGKILL for rank in signalled)
    if polite or len(signalled) * 2 > len(found) > 1:
        for rank in signalled:
            found[rank] = found[rank]._replace(fate=Fate.ENDED)


def _interrupted(standing: Standing) -> bool:
    return standing.error is not None and standing.error.type == "KeyboardInterrupt"
