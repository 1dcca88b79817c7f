"""Converts the stored processes of a node's snapshot into the model's Processes."""

import hashlib

from msgspec.structs import replace

from ...frameworks import origin
from ...model import (
    Call,
    Counters,
    Ending,
    Event,
    Failure,
    Frame,
    Group,
    Loader,
    Op,
    Process,
    Sample,
    Stack,
    State,
    Transition,
    Wait,
    backends,
)
from ...rundir.schema import Snapshot, StoredCall, StoredFrame, StoredGroup, StoredProcess, StoredSample, StoredStop
from .. import autograd_thread
from . import ray_records


class Shared:
    """Keeps one copy of the values that many ranks have in common, to save memory."""

    def __init__(self) -> None:
        self.groups: dict[str, Group] = {}
        self.calls: dict[Call, Call] = {}
        self.numbers: dict[int, int] = {}

    def number(self, value: int) -> int:
        return self.numbers.setdefault(value, value)


def frames_of(stored: list[StoredFrame]) -> list[Frame]:
    return [
        Frame(
            f.file, f.line, f.function, origin(f.file, f.origin), f.source, f.loops, f.loop, f.handler, f.branches,
            f.polls,
        )
        for f in stored
    ]  # fmt: skip


def samples_of(
    stored: list[StoredSample], frames: list[Frame], calls: int = 0, is_threaded: bool = False
) -> list[Sample]:
    return [
        Sample(
            s.time,
            s.state,
            s.cpu,
            calls or s.calls,
            _arranged(
                tuple(
                    Stack(tuple(frames[at] for at in t.frames), t.thread, t.holds_gil, t.active, t.may_call, t.label)
                    for t in s.stacks
                ),
                is_threaded,
            ),
        )
        for s in stored
    ]


def _arranged(stacks: tuple[Stack, ...], is_threaded: bool) -> tuple[Stack, ...]:
    """Ray's threads are not autograd's, and matter only while they run the user's code.

    But a threaded actor can begin another method at any time, so in it the thread that waits for calls may make one.
    """
    of_ray = [stack for stack in stacks if ray_records.is_rays_thread(stack)]
    if not of_ray:
        return autograd_thread.joined(stacks)
    kept = [replace(stack, may_call=True) if is_threaded else stack for stack in of_ray]
    kept = [stack for stack in kept if is_threaded or any(frame.origin != "runtime" for frame in stack.frames)]
    return (*autograd_thread.joined(tuple(stack for stack in stacks if stack not in of_ray)), *kept)


def read_processes(snapshot: Snapshot, shared: Shared) -> list[tuple[StoredProcess, Process]]:
    frames = frames_of(snapshot.frames)
    processes = map(ray_records.as_rank, snapshot.processes)
    found = [(stored, _Reader(snapshot.host, frames, stored, shared).process()) for stored in processes]
    for _, process in found:
        process.seen_at = snapshot.taken
    return found


def _program(name: str, inner: tuple[Frame, ...]) -> str:
    """The name of a JAX program. One that JAX generated itself is named after the JAX function that the user called."""
    return inner[-1].function if name and inner else name


class _Reader:
    def __init__(self, host: str, frames: list[Frame], stored: StoredProcess, shared: Shared) -> None:
        self._host = host
        self._frames = frames
        self._stored = stored
        self._shared = shared
        whole = {number: self._lookup(path) for number, path in stored.paths.items()}
        self._paths = {number: tuple(f for f in path if f.origin != "runtime") for number, path in whole.items()}
        self._inner = {number: tuple(f for f in path if f.origin == "runtime") for number, path in whole.items()}
        self._groups = {group.number: self._group(group) for group in stored.groups}
        self._errors = {number: self._failure(number) for number in stored.errors}
        self._calls: dict[tuple[int, ...], Call] = {}
        self._started = {(c.group, c.backend): c.started for c in stored.counters if c.started is not None}

    def process(self) -> Process:
        stored = self._stored
        join = stored.join
        return Process(
            host=self._host,
            pid=stored.pid,
            rank=join.rank if join and join.rank >= 0 else None,
            world_size=join.size if join and join.size > 0 else None,
            address=join.address if join else "",
            joined=join is not None,
            ops=[self._op(call) for call in stored.calls],
            groups=list(self._groups.values()),
            counters=[
                Counters(
                    self._groups[c.group],
                    c.backend,
                    c.enqueued,
                    c.completed,
                    stored.counted_calls,
                    stored.responsive,
                    c.unfinished,
                    c.window,
                )
                for c in stored.counters
            ],
            events=[
                Event(e.fact, e.time, self._errors.get(e.error), self._paths.get(e.path, ()), e.code)
                for e in stored.events
            ],
            ending=None if stored.ended is None else Ending(stored.ended, stored.status),
            samples=samples_of(stored.samples, self._frames, is_threaded=bool(stored.ray and stored.ray.is_threaded)),
            actor=ray_records.actor_of(stored),
            workers=[_Reader(self._host, self._frames, w, self._shared).process() for w in stored.workers],
            quiet=stored.quiet,
            steps=stored.steps,
            in_backward=stored.in_backward,
            loaders=[Loader(self._paths.get(path, ()), batches) for path, batches in stored.loaders.items()],
            trail=self._transitions(),
            framework=join.framework if join else "torch",
            unresponsive=join is not None and not stored.responsive,
            shortened=stored.shortened,
            version=stored.version,
            gaps=tuple(stored.gaps),
            parent=stored.parent,
            other_waits=stored.other_waits,
            locks=stored.locks,
            store_keys=stored.store_keys,
            unknown_backends=tuple(sorted({s.backend for s in stored.signatures.values()}.difference(backends.KNOWN))),
        )

    def _lookup(self, positions: list[int]) -> tuple[Frame, ...]:
        return tuple(self._frames[position] for position in positions)

    def _failure(self, number: int) -> Failure | None:
        failure = None
        for link in reversed(self._stored.errors[number]):
            failure = Failure(link.type, link.message, self._lookup(link.frames), failure)
        return failure

    def _group(self, stored: StoredGroup) -> str:
        size = stored.size if stored.size > 0 or not self._stored.join else self._stored.join.size
        ranks = range(max(size, 0)) if stored.ranks is None else tuple(stored.ranks)
        if stored.stride:
            ranks = range(ranks[0], ranks[0] + size * stored.stride, stored.stride)
        members = hashlib.blake2b(repr(ranks).encode(), digest_size=8).hexdigest()
        key = f"{stored.generation}/{stored.name}/{members}"
        known = self._shared.groups.get(key)
        if known is None or (known.timeout is None and stored.timeout is not None):
            desc = "" if stored.desc in (None, "undefined") else str(stored.desc)
            self._shared.groups[key] = Group(
                key, stored.name, ranks, desc=desc, generation=stored.generation, timeout=stored.timeout,
                eager=stored.eager, path=self._paths.get(stored.path, ()),
            )  # fmt: skip
        return key

    def _transitions(self) -> list[Transition]:
        stops = dict(enumerate(map(self._step_event, self._stored.stops), 1))
        return [
            Transition(
                stops.get(t.source), stops[t.target], t.count, t.calls, t.steps, stops.get(t.usual), t.habit, t.visits
            )
            for t in self._stored.turns
        ]

    def _step_event(self, stored: StoredStop) -> Call:
        path, inner = self._paths.get(stored.path, ()), self._inner.get(stored.path, ())
        if stored.milestone:
            call = Call(stored.milestone, "", path=path, inner=inner)
        else:
            s = self._stored.signatures[stored.signature]
            call = Call(
                s.name, self._groups[s.group], s.backend, peer=s.peer, dtype=s.dtype, reduce_op=s.reduce_op,
                path=path, inner=inner, program=_program(s.program, inner),
            )  # fmt: skip
        return self._shared.calls.setdefault(call, call)

    def _op(self, stored: StoredCall) -> Op:
        number = self._shared.number
        if stored.state == "called" and stored.ticket and self._is_enqueued(stored):
            stored = replace(
                stored, state="unknown", wait="blocked", waited_at=stored.index + 1, waited_on=stored.stream
            )
        return Op(
            self._call(stored),
            number(stored.index),
            number(stored.seq) or None,
            State(stored.state),
            Wait(stored.wait),
            number(stored.waited_at) or None,
            number(stored.ticket) or None,
            number(stored.batch) or None,
            number(stored.step),
            self._errors.get(stored.failure or stored.handling),
            stored.called_at,
            stored.ended_at or None,
            stream=stored.stream or None,
            waited_on=stored.waited_on or None,
            joins=stored.joins,
            started=self._has_started(stored) if self._started else None,
            splits=self._stored.splits.get(stored.index),
        )

    def _has_started(self, call: StoredCall) -> bool | None:
        process, signature = self._stored, self._stored.signatures[call.signature]
        started = self._started.get((signature.group, signature.backend))
        if started is None or not call.ticket or call.index > process.counted_calls or not process.responsive:
            return None
        return call.ticket <= started

    def _is_enqueued(self, barrier: StoredCall) -> bool:
        """Whether a barrier that has not returned is already enqueued on NCCL.

        On NCCL, `barrier()` does not return until it has finished. Only the Flight Recorder's status can show that it
        is waiting for the other ranks' barriers, and not still creating its communicator.
        """
        process, signature = self._stored, self._stored.signatures[barrier.signature]
        wanted = (signature.group, signature.backend, barrier.ticket)
        if signature.name != "barrier" or signature.backend != "nccl":
            return False
        return barrier.index <= process.counted_calls and any(
            (counters.group, counters.backend, counters.enqueued) == wanted for counters in process.counters
        )

    def _call(self, stored: StoredCall) -> Call:
        key = (stored.signature, stored.path, stored.numel, stored.thread)
        if key not in self._calls:
            s, inner = self._stored.signatures[stored.signature], self._inner.get(stored.path, ())
            call = Call(
                s.name, self._groups[s.group], s.backend, s.lane, s.peer, s.dtype, s.shape, stored.numel,
                s.reduce_op, s.sync, stored.thread, self._paths.get(stored.path, ()),
                inner, _program(s.program, inner),
            )  # fmt: skip
            self._calls[key] = self._shared.calls.setdefault(call, call)
        return self._calls[key]
