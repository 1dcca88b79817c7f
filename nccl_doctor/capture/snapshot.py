"""Assembles a node's snapshot from what the agent has gathered."""

from typing import Any

import msgspec

from ..model import MAIN_THREAD, printable
from ..rundir import (
    Snapshot,
    StoredCounters,
    StoredError,
    StoredEvent,
    StoredGroup,
    StoredJoin,
    StoredProcess,
    StoredSample,
    StoredSignature,
    StoredStack,
)
from ..sources import Sources
from .frames import FrameTable, Interpreter
from .probed import Probed
from .sampling import RawSample, Stranger, is_responsive


class Gathered:
    """The latest samples. They outlive their processes, for a verdict after a timeout has ended the job."""

    def __init__(self) -> None:
        self.samples: dict[int, list[RawSample]] = {}
        self.workers: dict[int, list[int]] = {}
        self.strangers: list[Stranger] = []


def build(host: str, processes: list[Probed], gathered: Gathered, sources: Sources, notes: list[str]) -> Snapshot:
    builder = _Builder(gathered, sources)
    probed = [process for process in processes if process.hello]
    stored = [builder.probed(process) for process in probed]
    if probed:
        known = {process.pid for process in probed}
        interpreter = _interpreter(probed[-1])
        stored += [builder.stranger(s, interpreter) for s in gathered.strangers if s.pid not in known]
    return Snapshot(host, builder.table.frames, stored, notes)


def _interpreter(process: Probed) -> Interpreter:
    return Interpreter(process.hello["cwd"], process.hello["stdlib"], process.hello["runtime_dirs"])


class _Builder:
    def __init__(self, gathered: Gathered, sources: Sources) -> None:
        self._gathered = gathered
        self.table = FrameTable(sources)

    def probed(self, process: Probed) -> StoredProcess:
        interpreter = _interpreter(process)
        calls = process.read_calls()
        groups = msgspec.convert(list(process.groups.values()), list[StoredGroup])
        events = msgspec.convert(process.events, list[StoredEvent])
        chains = dict(process.values["error"])
        responsive = is_responsive(process)
        if responsive and process.status.get("handling"):
            number = len(chains) + 1
            chains[number] = process.status["handling"]
            events.append(StoredEvent("handling", process.polled, number))
        paths = {c.path for c in calls} | {e.path for e in events} | {g.path for g in groups} | {*process.loaders}
        errors = {c.handling for c in calls} | {c.failure for c in calls} | {e.error for e in events}
        return StoredProcess(
            pid=process.pid,
            parent=process.hello["parent"],
            started=process.hello["time"],
            environment=process.hello["environment"],
            join=msgspec.convert(process.join, StoredJoin) if process.join else None,
            ended=process.exit.ended,
            status=process.exit.status,
            groups=groups,
            signatures={
                number: msgspec.convert(process.values["signature"][number], StoredSignature)
                for number in {call.signature for call in calls}
            },
            paths={n: self.table.add(p, interpreter) for n, p in process.values["path"].items() if n in paths},
            errors={n: self._chain(chain, interpreter) for n, chain in chains.items() if n in errors},
            calls=calls,
            events=events,
            loaders=process.loaders,
            counters=msgspec.convert(process.status.get("counters", []), list[StoredCounters]),
            counted_calls=process.status.get("calls", 0),
            responsive=responsive,
            steps=process.steps,
            in_backward=bool(process.backwards),
            quiet={thread: round(seconds, 2) for thread, seconds in process.quiet.items()},
            samples=self._samples(process.pid, interpreter),
            workers=[
                StoredProcess(pid, process.pid, 0.0, samples=self._samples(pid, interpreter))
                for pid in self._gathered.workers.get(process.pid, ())
            ],
        )

    def stranger(self, stranger: Stranger, like: Interpreter) -> StoredProcess:
        samples = self._samples(stranger.pid, like._replace(cwd=stranger.cwd))
        return StoredProcess(stranger.pid, stranger.parent, stranger.started, stranger.environment, samples=samples)

    def _chain(self, chain: list[dict[str, Any]], interpreter: Interpreter) -> list[StoredError]:
        return [
            StoredError(
                link["type"],
                printable(link["message"]),
                self.table.add(link["frames"], interpreter),
            )
            for link in chain
        ]

    def _samples(self, pid: int, interpreter: Interpreter) -> list[StoredSample]:
        return [
            StoredSample(
                sample.time,
                sample.state,
                sample.cpu,
                sample.calls,
                [
                    StoredStack(
                        MAIN_THREAD if stack.is_main else stack.ident,
                        self.table.add(stack.frames, interpreter),
                        stack.holds_gil,
                    )
                    for stack in sample.stacks
                ],
            )
            for sample in self._gathered.samples.get(pid, ())
        ]
