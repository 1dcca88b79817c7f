"""Warns early if the probe has not reached some or all ranks, and says how to fix that."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from ..model import name_hosts, name_ranks
from ..node.agent.unprobed import isolating_option
from ..node.rundir_paths import RunDir
from ..rundir.schema import Heartbeat
from . import cluster
from .console import Console, shown

# Each of these is the number of seconds after which the launcher warns.
REMOTE_START_TIMEOUT = 10.0  # No process that srun or mpirun started has loaded the probe.
IMPORT_TIMEOUT = 90.0  # No process has imported torch.distributed.
JOIN_TIMEOUT = 300.0  # No process has called init_process_group.
MISSING_RANKS_TIMEOUT = 3.0  # Training has begun, and some ranks are still not visible.
_EXPORT = "Give srun --export=ALL, or add PYTHONPATH to its list."
_KEEP = "Extend the variable instead: PYTHONPATH=yours:$PYTHONPATH."
_OWN_NODE = "or start nccl-doctor on each node: `srun nccl-doctor run -- COMMAND`"
_FOR_RAY = "Ray's workers must see {run} at that path, and run as your user: give --run-dir on a shared file system."

# The message for each reason that `node.agent.unprobed` can give.
_REASONS = {
    "option": "Python runs with {detail}, which keeps the probe out. Drop that option.",
    "overwritten": "its PYTHONPATH has been overwritten. " + _KEEP,
    "unmounted": "it cannot see {run}. Mount that directory in the container, at the same path.",
    "shadowed": "{detail} comes before the probe in PYTHONPATH. Put its directory last: PYTHONPATH=$PYTHONPATH:yours.",
}


def command_line_warnings(command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """Warnings about those parts of the command that will keep the probe from loading."""
    words = cluster.words_of(command)
    names = [os.path.basename(word) for word in words]
    found = []
    export = cluster.option(words, "--export") or environment.get("SLURM_EXPORT_ENV", "ALL")
    if "srun" in names and not {"ALL", "PYTHONPATH"} & set(export.upper().split(",")):
        source = "--export" if cluster.option(words, "--export") else "SLURM_EXPORT_ENV"
        listed = re.sub(r"=[^,]*", "=...", export)
        found.append(f"with {source}={listed}, srun does not pass on the PYTHONPATH that holds it. {_EXPORT}")
    for at, (word, name) in enumerate(zip(words, names, strict=True)):
        if re.fullmatch(r"python[\d.]*", name) and (option := isolating_option(words[at:])):
            found.append(_REASONS["option"].format(detail=option))
        elif re.search(r"(^|[=,])PYTHONPATH=", word) and not re.search(r"\$\{?PYTHONPATH", word):
            found.append(f"the command overwrites PYTHONPATH. {_KEEP} Or set it before nccl-doctor starts.")
        elif name == "env" and words[at + 1 : at + 2] in (["-i"], ["-"], ["--ignore-environment"]):
            found.append("`env -i` drops the PYTHONPATH that holds it. Put `env -i` before nccl-doctor.")
    return [f"the probe will not reach the ranks: {reason}" for reason in dict.fromkeys(found)]


def _is_queued() -> bool:
    """Whether srun or salloc is still waiting for nodes. Neither has a child process until then."""
    with suppress(psutil.Error):
        waiting = (p for p in psutil.Process().children(recursive=True) if p.name() in ("srun", "salloc"))
        return any(not p.children() and p.parent().name() != "srun" for p in waiting)  # type: ignore[union-attr]
    return False


class ProbeCoverage:
    def __init__(
        self, run: RunDir, command: Sequence[str], peer: bool, console: Console, is_linked: bool = False
    ) -> None:
        self._is_linked = is_linked
        self._run = run
        self._peer = peer
        self._console = console
        self._is_remote = cluster.starts_remotely(cluster.words_of(command))
        self._started = self._placed_at = self._checked_at = time.monotonic()
        self._is_placed = False
        self._incomplete_since: float | None = None
        self._is_explained = self._has_warned = self._is_settled = False
        for warning in command_line_warnings(command, os.environ):
            self._warn(warning, explains=True)

    def check(self, beats: list[Heartbeat], leads: bool, slowdown: float) -> None:
        """Warns if the heartbeats show unwatched ranks. A launcher that is not the leader has only its own node's."""
        if self._is_settled:
            return
        for beat in beats:
            if beat.unprobed is not None and not self._is_explained:
                reason, detail = beat.unprobed
                said = _REASONS[reason].format(detail=detail, run=self._run.path)
                self._warn(f"a process on {beat.host} has loaded torch and is not watched: {said}", explains=True)
        if not any(beat.ranks for beat in beats):
            self._check_start(beats)
        elif not leads or sum(beat.ranks for beat in beats) >= max(beat.size for beat in beats):
            self._is_settled = leads
            if self._has_warned and leads:
                self._console.say("all ranks are watched now.")
        elif any(beat.under_way and beat.members for beat in beats):
            self._incomplete_since = self._incomplete_since or time.monotonic()
            if time.monotonic() - self._incomplete_since > MISSING_RANKS_TIMEOUT * slowdown:
                self._is_settled = True
                self._console.say(self._describe_missing_ranks(beats))

    def _check_start(self, beats: list[Heartbeat]) -> None:
        now = time.monotonic()
        if self._is_explained or now - self._checked_at < 1.0:
            return
        self._checked_at = now
        if self._is_remote and now - self._started < JOIN_TIMEOUT and not self._is_placed:
            self._is_placed, self._placed_at = not _is_queued(), now
        limit = REMOTE_START_TIMEOUT if self._is_remote and not self._run.reached.exists() else IMPORT_TIMEOUT
        if now - self._placed_at > limit and not self._has_warned and not any(beat.probed for beat in beats):
            causes = "that no script overwrites PYTHONPATH"
            if self._is_remote:
                causes = f"that all nodes and containers see {self._run.path} (if not, {self._remedy()}), and {causes}"
            self._warn(
                f"no rank has reported in {limit:.0f} s, so nothing is watched yet. If the job is under way, "
                f"the probe has not reached it. Check {causes}. `nccl-doctor check` tests this."
            )
        elif now - self._placed_at > JOIN_TIMEOUT:
            said = f"no process has joined a process group in {JOIN_TIMEOUT:.0f} s, so no rank is watched."
            self._warn(f"{said} {self._for_ray(beats)}".rstrip())

    def _for_ray(self, beats: list[Heartbeat]) -> str:
        return _FOR_RAY.format(run=self._run.path) if any(beat.uses_ray for beat in beats) else ""

    def _remedy(self) -> str:
        return f"give --run-dir on a shared file system, {_OWN_NODE}"

    def _describe_missing_ranks(self, beats: list[Heartbeat]) -> str:
        ranks = {rank for beat in beats for rank in beat.members}
        hosts = name_hosts(beat.host for beat in beats if beat.ranks)
        seen = f"only {name_ranks(ranks)} of {max(beat.size for beat in beats)}, on {hosts}, can be seen"
        if remedy := self._for_ray(beats):
            return f"{seen}, and the rest are not watched. {remedy}"
        if self._is_linked:
            return (
                f"{seen}: the other launchers have not joined over the link. Check that each has the same "
                "NCCL_DOCTOR_LINK and NCCL_DOCTOR_SECRET, and can reach that address. Their consoles may say more."
            )
        if self._peer:
            return (
                f"{seen}: {shown(self._run.path)} is not shared with the other nodes. Each node will report what it "
                "sees. For one verdict, give --run-dir on a shared file system or a working NCCL_DOCTOR_LINK, or "
                "afterwards run `nccl-doctor analyze` on all nodes' run directories or console logs."
            )
        return (
            f"{seen}, and the rest are not watched. Either {self._run.path} is not shared with their nodes "
            f"({self._remedy()}), or PYTHONPATH does not reach them (with mpirun, give -x PYTHONPATH)."
        )

    def _warn(self, message: str, explains: bool = False) -> None:
        """With `explains`, the message gives the cause, so later and vaguer warnings are left out."""
        self._has_warned = True
        self._is_explained |= explains
        self._console.say_once(message)
