"""Reads the record of one process of a Ray job, so that the rest of the code can treat it like any other rank's."""

from msgspec.structs import replace

from ...model import MAIN_THREAD, Stack
from ...model.actors import Actor
from ...node.probe.layout import TRAINING
from ...rundir.schema import StoredEvent, StoredProcess, StoredSample, StoredStack


def as_rank(stored: StoredProcess) -> StoredProcess:
    return stored if stored.ray is None else _with_last_error(_without_clean_up(_latest_world(stored)))


def _without_clean_up(stored: StoredProcess) -> StoredProcess:
    """After a failure, Ray Train destroys the world under training functions that still run. They have not finished."""
    if stored.ray is None or stored.ray.is_idle or stored.ray.method != TRAINING:
        return stored
    return replace(stored, events=[event for event in stored.events if event.fact != "leave"])


def _latest_world(stored: StoredProcess) -> StoredProcess:
    """Leaves out the worlds before the last. A Ray worker may have had other peers and another rank in each."""
    worlds = [group.number for group in stored.groups if group.desc == "world"]
    if stored.ray is None or len(worlds) < 2:
        return stored
    groups = [replace(group, generation=1) for group in stored.groups if group.number >= worlds[-1]]
    signatures = {number: one for number, one in stored.signatures.items() if one.group >= worlds[-1]}
    return replace(
        stored,
        started=stored.ray.joined,
        groups=groups,
        signatures=signatures,
        calls=[call for call in stored.calls if call.signature in signatures],
        counters=[counters for counters in stored.counters if counters.group >= worlds[-1]],
        events=[event for event in stored.events if event.time >= stored.ray.joined],
        stops=[],
        turns=[],
    )


def _with_last_error(stored: StoredProcess) -> StoredProcess:
    """An actor survives an exception in a method. But if it never ran another, that exception was its end."""
    ray = stored.ray
    if ray is None or not ray.raised or not ray.is_idle or ray.raised not in stored.errors:
        return stored
    error = stored.errors[ray.raised][0]
    if error.type == "SystemExit":  # Ray's handler of SIGTERM raises this, which shows where the method had got to.
        calls = max((call.index for call in stored.calls), default=0)
        last_seen = StoredSample(ray.raised_at, "S", 0.0, calls, [StoredStack(MAIN_THREAD, error.frames)])
        return replace(stored, ray=replace(ray, is_idle=False), samples=[last_seen])
    event = StoredEvent("handling" if stored.ended is None else "crash", ray.raised_at, ray.raised)
    return replace(stored, events=[*stored.events, event])


def actor_of(stored: StoredProcess) -> Actor | None:
    ray = stored.ray
    if ray is None or ray.role != "actor":
        return None
    return Actor(
        ray.name or ray.kind,
        ray.is_idle,
        ray.method,
        tuple(ray.counts.items()),
        ray.is_trainer,
        out_of_memory=ray.out_of_memory,
    )


def is_rays_thread(stack: Stack) -> bool:
    """Whether this is a side thread in which Ray runs an actor's methods, or waits for calls of them."""
    return (
        bool(stack.thread and stack.frames)
        and stack.frames[-1].origin == "runtime"
        and "/ray/" in stack.frames[-1].file
    )
