"""A job's state in Prometheus's text format, for the textfile collector of a node exporter."""

from typing import NamedTuple

from ..model import Verdict
from ..model.timing import Timing

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class JobState(NamedTuple):
    is_running: bool
    verdict: Verdict | None
    """The verdict that stands, if there has been one."""
    paused: float
    """How many seconds ranks have waited with nothing advancing."""
    now: float
    timing: Timing | None = None


def render(state: JobState, labels: dict[str, str]) -> str:
    """`labels` tell this run's series from those of other runs that the same exporter collects."""
    verdict = state.verdict or Verdict(kind="healthy", confidence="likely", summary="")
    is_stalled = state.is_running and verdict.kind != "healthy"

    def gauge(name: str, meaning: str, value: float, *series: dict[str, str]) -> str:
        return gauges(name, meaning, [(own, f"{value:.0f}") for own in series])

    def gauges(name: str, meaning: str, series: list[tuple[dict[str, str], str]]) -> str:
        head = f"# HELP nccl_doctor_{name} {meaning}\n# TYPE nccl_doctor_{name} gauge\n"
        return head + "".join(f"nccl_doctor_{name}{{{_labels(labels | own)}}} {value}\n" for own, value in series)

    about: dict[str, str] = {"kind": verdict.kind, "cause": verdict.cause, "confidence": verdict.confidence}
    hosts = ({"host": host, "cause": verdict.cause} for host in verdict.hosts)
    timing = state.timing or Timing()
    # Ranks of two worlds may share a number and a host. The worse one is kept, as a series must be unique.
    worst = {(one.rank, one.host): one.slowdown for one in reversed(timing.stragglers)}
    slow = [({"rank": str(rank), "host": host}, f"{slowdown:g}") for (rank, host), slowdown in sorted(worst.items())]
    return (
        gauge("running", "1 until the job has ended.", state.is_running, {})
        + gauge("stalled", "1 while a stall is reported.", is_stalled, {})
        + gauge("stall_seconds", "How long the reported stall has lasted.", state.paused if is_stalled else 0, {})
        + gauge("verdict_info", "The verdict that stands.", 1, about)
        + gauge("implicated_host", "A host that the verdict names.", 1, *hosts)
        + gauge("stragglers", "How many ranks slow the job by 10% or more.", len(timing.stragglers), {})
        + gauges("straggler_slowdown", "The step's time over what it would be without this rank's delay.", slow)
        + gauges("step_seconds", "How long a step takes.", [({}, f"{timing.step:g}")] if timing.step else [])
        + gauge("updated_timestamp_seconds", "When these values were measured.", state.now, {})
    )


def _labels(labels: dict[str, str]) -> str:
    return ",".join(f'{name}="{value.translate(_ESCAPES)}"' for name, value in labels.items())
