"""Assembles a node's snapshot from what the agent has gathered."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..probe.layout import MAIN_THREAD
from ..rank_ranges import as_range
from ..redact import masked, masked_message
from ..source_lines import Sources
from . import history, sockets, splits
from .collect import Gathered, ProcessWithoutTorch
from .frames import FrameTable, Interpreter
from .probe_reader import Probed

Record = dict[str, Any]

_GROUP = ("number", "name", "generation", "size", "desc", "eager", "timeout", "path")
_JOIN = ("rank", "size", "address", "framework")
_GATHERING = ("address", "nodes", "node")
_EVENT = ("fact", "time", "error", "path", "code")


def build(
    host: str, processes: list[Probed], gathered: Gathered, sources: Sources, in_full: Collection[int] = ()
) -> Record:
    """The fields of a `rundir.schema.Snapshot`. Ranks in `in_full` keep their whole history, however large the job."""
    builder = _Builder(gathered, sources, in_full)
    probed = [process for process in processes if process.hello]
    stored = [builder.probed(process) for process in probed]
    if probed:
        known = {process.pid for process in probed}
        interpreter = _interpreter(probed[-1])
        stored += [builder.without_torch(s, interpreter) for s in gathered.without_torch if s.pid not in known]
    return {
        "host": host,
        "frames": builder.table.frames,
        "processes": stored,
        "spy_problem": gathered.spy_problem,
        "taken": time.monotonic(),
        "addresses": sockets.addresses(),
    }


def _interpreter(process: Probed) -> Interpreter:
    return Interpreter(process.hello["cwd"], process.hello["stdlib"], process.hello["runtime_dirs"])


def _group(entry: Record) -> Record:
    """Stores evenly spaced members as a first rank and a stride, since a data-parallel group can have thousands."""
    ranks: Sequence[int] | None = entry["ranks"]
    stored = {**{name: entry[name] for name in _GROUP}, "ranks": ranks}
    if "own_rank" in entry:
        stored.update(own_rank=entry["own_rank"], address=hashlib.sha256(os.fsencode(entry["address"])).hexdigest()[:8])
    elif ranks and len(ranks) > 2 and (spaced := as_range(ranks)):
        stored.update(ranks=ranks[:1], stride=spaced.step)
    return stored


def _events(process: Probed) -> tuple[list[Record], dict[int, Any]]:
    """The process's events, including any exception that it is handling now, and the exceptions by number."""
    events = [{name: event[name] for name in _EVENT if name in event} for event in process.events]
    chains = dict(process.values["error"])
    if process.is_responsive and process.status.get("handling"):
        chains[len(chains) + 1] = process.status["handling"]
        events.append({"fact": "handling", "time": process.polled, "error": len(chains)})
    return events, chains


def _splits(process: Probed, calls: list[history.RawCall]) -> dict[int, Record]:
    signatures = process.values["signature"]
    wanted = {call.position for call in calls if signatures[call.signature]["name"] == "all_to_all"}
    return splits.latest(process.read_splits(), wanted, process.join["size"]) if wanted and process.join else {}


class _Builder:
    def __init__(self, gathered: Gathered, sources: Sources, in_full: Collection[int]) -> None:
        self._gathered = gathered
        self._in_full = in_full
        self.table = FrameTable(sources)

    def probed(self, process: Probed) -> Record:
        interpreter = _interpreter(process)
        recorded, join = process.read_calls(), process.join
        self.table.cell_names.update(process.cell_names)
        self.table.pickled.update(process.pickled)
        signatures, counters = process.values["signature"], process.status.get("counters", [])
        calls, transitions = recorded, process.read_transitions()
        if join and join["rank"] not in self._in_full:
            depth = history.depth(join["size"])
            calls = history.shortened(recorded, depth, signatures, counters)
            if len(transitions) > max(depth, history.FEW_TRANSITIONS):
                transitions = []
        stops = process.stops if transitions else []
        events, chains = _events(process)
        # Only the signatures, paths and errors that something refers to are stored.
        used = {call.signature for call in calls} | {signature for _, signature, _ in stops if signature}
        paths = {c.path for c in calls} | {e.get("path") for e in (*events, *process.groups.values())}
        paths.update(process.loaders, (path for _, _, path in stops))
        errors = {c.handling for c in calls} | {c.failure for c in calls} | {e.get("error") for e in events}
        ray = process.ray.record(has_ended=not process.alive)
        errors.add(ray and ray.get("raised"))
        return {
            "pid": process.pid,
            "parent": process.hello["parent"],
            "spawner": process.hello["spawner"],
            "started": process.hello["time"],
            "ray": ray and {**ray, "joined": join["time"] if join else 0.0},
            "environment": process.hello["environment"],
            "join": join and {name: join[name] for name in _JOIN if name in join},
            "gathering": process.gathering and {name: process.gathering[name] for name in _GATHERING},
            "ended": process.exit.ended,
            "status": process.exit.status,
            "groups": [_group(entry) for entry in process.groups.values()],
            "signatures": {number: signatures[number] for number in used},
            "paths": {n: self.table.add(p, interpreter) for n, p in process.values["path"].items() if n in paths},
            "errors": {n: self._chain(chain, interpreter) for n, chain in chains.items() if n in errors},
            "calls": calls,
            "shortened": len(calls) < len(recorded),
            "events": events,
            "loaders": process.loaders,
            "stops": stops,
            "turns": transitions,
            "counters": counters,
            "counted_calls": process.status.get("calls", 0),
            "responsive": process.is_responsive,
            "steps": process.steps,
            "in_backward": bool(process.backwards),
            "quiet": {thread: round(seconds, 2) for thread, seconds in process.quiet.items()},
            "samples": self._samples(process.pid, interpreter, process.status.get("names", {})),
            "splits": _splits(process, calls),
            **self._other_waits(process),
            "version": process.version,
            "gaps": process.gaps,
            "gpus": process.gpus,
            "unreached": self._gathered.unreached.get(process.pid, []),
            "workers": [
                {"pid": pid, "parent": process.pid, "started": 0.0, "samples": self._samples(pid, interpreter)}
                for pid in self._gathered.workers.get(process.pid, ())
            ],
        }

    def _other_waits(self, process: Probed) -> Record:
        """What the process waits for outside torch.distributed, and what others may wait for it to release or set."""
        waits = list(process.status.get("waits", ())) if process.is_responsive else []
        waits = [{**wait, "what": os.path.realpath(wait["what"])} if wait["kind"] == "lock" else wait for wait in waits]
        held, awaited = self._gathered.locks.get(process.pid, ([], ""))
        if awaited:  # The kernel does not say which thread waits. It is taken to be the one that the main one awaits.
            thread = next((wait.get("target") for wait in waits if wait["thread"] == MAIN_THREAD), None)
            is_timed = process.status.get("has_alarm", False)  # signal.alarm is the usual way to limit a flock.
            waits.append({"kind": "lock", "thread": thread or MAIN_THREAD, "what": awaited, "timed": is_timed})
        return {
            "other_waits": [{**wait, "what": masked(wait.get("what", ""))} for wait in waits],
            "locks": list(map(masked, held)),
            "store_keys": list(map(masked, process.status.get("store_keys", ()))),
        }

    def without_torch(self, process: ProcessWithoutTorch, like: Interpreter) -> Record:
        return {
            "pid": process.pid,
            "parent": process.parent,
            "started": process.started,
            "environment": process.environment,
            "samples": self._samples(process.pid, like._replace(cwd=process.cwd)),
        }

    def _chain(self, chain: list[Record], interpreter: Interpreter) -> list[Record]:
        return [
            {**link, "message": masked_message(link["message"]), "frames": self.table.add(link["frames"], interpreter)}
            for link in chain
        ]

    def _samples(self, pid: int, interpreter: Interpreter, names: Mapping[str, str] = {}) -> list[Record]:
        def stored(stacks: list[Any]) -> list[Record]:
            table = self.table
            numbered = [table.add(stack.frames, interpreter) for stack in stacks]
            return [
                {"thread": MAIN_THREAD if stack.is_main else stack.ident, "frames": own, "holds_gil": stack.holds_gil}
                | ({"may_call": True} if not stack.is_main and table.may_call(own, numbered, interpreter) else {})
                | ({"label": masked(names[str(stack.ident)])} if str(stack.ident) in names else {})
                for stack, own in zip(stacks, numbered)
            ]

        return [{**sample._asdict(), "stacks": stored(sample.stacks)} for sample in self._gathered.samples.get(pid, ())]
