"""Builds the heartbeat: the small file that tells the launcher, between snapshots, whether ranks are still moving.

A thread is *quiet* for as long as it neither makes a call nor sees one finish.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from .probe_reader import Probed

QUIET = 0.4  # A thread that has been quiet for fewer seconds than this is left out.
ALERT_AFTER = 1.0


def summary(processes: Collection[Probed]) -> dict[str, Any]:
    """The fields of a `rundir.schema.Heartbeat` that change only when a process starts or ends."""
    ranks = [process for process in processes if process.join]
    alive = [process for process in ranks if process.alive]
    steps = {(env.get("SLURM_JOB_ID"), env.get("SLURM_STEP_ID")) for env in (p.hello["environment"] for p in alive)}
    return {
        "ranks": len(ranks),
        "alive": len(alive),
        "probed": len(processes),
        "uses_ray": any(process.ray.facts for process in processes),
        "members": [p.join["rank"] for p in alive if p.join and p.join["rank"] >= 0 and not p.is_over],
        "pids": [process.pid for process in alive if not process.is_over],
        "size": max((p.join["size"] for p in alive if p.join), default=0),
        "under_way": any(process.is_under_way for process in alive),
        "timeout": min((process.timeout for process in alive if process.timeout), default=None),
        "steps": sorted(f"{job}.{step}" for job, step in steps if job and step),
    }


def pulses(processes: Collection[Probed]) -> list[dict[str, Any]]:
    return [
        {"process": p.name, "thread": thread, "mark": p.marks[thread], "quiet": round(seconds, 2)}
        for p in processes
        if p.alive
        for thread, seconds in p.quiet.items()
        if seconds >= QUIET
    ]


def pause(processes: Collection[Probed]) -> float:
    """For how long the node's ranks have been at their current pause."""
    quiet = (seconds for process in processes if process.alive for seconds in process.quiet.values())
    return min((seconds for seconds in quiet if seconds >= QUIET), default=0.0)


def is_alert(processes: Collection[Probed]) -> bool:
    """Whether a rank is quiet or has ended, in which case the launcher may soon send a request."""
    alive = [process for process in processes if process.join and process.alive]
    return not alive or any(
        seconds >= min(ALERT_AFTER, (process.timeout or 4 * ALERT_AFTER) / 4) or process.is_over
        for process in alive
        for seconds in process.quiet.values()
    )
