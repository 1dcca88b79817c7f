"""Finds the framework phases, such as a training step or a checkpoint, that a call or a stack is in."""

from collections import Counter
from collections.abc import Iterable

from .. import frameworks
from ..frameworks import Framework, Phase
from ..model import Call, Frame, Op, Process

RECENT = 32  # In operations.


def of_call(call: Call) -> list[Phase]:
    return [phase for _, phase in frameworks.phases(call.frames)]


def loops_of(call: Call) -> list[Phase]:
    """The phases around a call that run a loop of their own, outermost first."""
    return [phase for frame in reversed(call.path) for _, phase in frameworks.phases([frame]) if phase.unit]


def slow_advice(absent: Iterable[Frame], awaited: Call) -> str:
    """Empty unless a rank with this stack, or those that wait for it in this call, can be slow by design."""
    of_waiters = (phase for phase in of_call(awaited) if phase.slow_for_waiters)
    found = (*of_waiters, *(phase for _, phase in frameworks.phases(absent)))
    return next((phase.slow for phase in found if phase.slow), "")


def stuck_advice(absent: Iterable[Frame]) -> str:
    return next((phase.stuck for _, phase in frameworks.phases(absent) if phase.stuck), "")


def text(frames: Iterable[Frame]) -> str:
    """`Lightning: training step; FSDP: reducing gradients`, or nothing."""
    return "; ".join(f"{framework.name}: {phase.text}" for framework, phase in frameworks.phases(frames)[:2])


def within(frames: Iterable[Frame]) -> str:
    """` (DeepSpeed: initialize)`, or nothing."""
    return f" ({found})" if (found := text(frames)) else ""


def is_starting(process: Process, op: Op) -> bool:
    """Whether this call of the process sets the job up."""
    if op.step:
        return False
    return any(phase.starting for phase in of_call(op.call)) or (op.call.makes_subgroup and not _has_looped(process))


def _has_looped(process: Process) -> bool:
    """Whether the user's own code has made one call several times, as the steps of a run do."""
    calls = Counter(op.call for op in process.ops if not (op.call.makes_subgroup or op.call.inner))
    return any(times > 1 and call.path and call.path[0].origin == "user" for call, times in calls.items())


def in_use(processes: list[Process]) -> list[Framework]:
    """The frameworks that these ranks' latest calls came through, outermost first."""
    calls = {op.call for process in processes for op in process.ops[-RECENT:]}
    found = {framework for call in calls for framework in frameworks.owners(call.frames)}
    found.update(filter(None, (frameworks.of_world(process.framework) for process in processes)))
    return [framework for framework in frameworks.FRAMEWORKS if framework in found]
