from dataclasses import dataclass

from ...model import Process, World
from .. import words
from ..detection import Detection, Text
from ..wording import Wording
from .base import Context, rule


@rule("wrong-rank-count")
def wrong_rank_count(ctx: Context) -> list[Detection]:
    """The processes cannot fill the world one to one: two claim the same rank, or too few were started.

    Any exception that the ranks then raise follows from this, so this rule comes before all others.

    Needs: `run`, which knows each process's rank and, under srun or mpirun, the number of tasks.

    Silent when: no rank waits in any operation.

    Example:

        WORLD_SIZE=8 srun --ntasks 4 python train.py

    Fix: start one process for each rank, and give each its own RANK.
    """
    return [detection for world in ctx.job.each_world for detection in _of_world(ctx, world)]


def _of_world(ctx: Context, world: World) -> list[Detection]:
    job, pending_ops = ctx.job, ctx.graph.pending_in(world)
    if not pending_ops:
        return []
    stall = ctx.stall(pending_ops, due_now=not ctx.is_running)
    missing = set(world.ranks) - ctx.graph.processes.keys()
    if shared := _shared_ranks([process for process in job.processes if process.world == world.number]):
        hosts = {process.host for processes in shared.values() for process in processes}
        fact = SharedRanks(shared, missing if missing - job.hidden else set())
        return [Detection(fact, "rendezvous", "likely", suspects=set(shared), cause="code", hosts=hosts, stall=stall)]
    is_starting = any(pending.call.name == "init_process_group" for pending in pending_ops)
    if is_starting and world.tasks is not None and missing >= set(world.ranks[world.tasks :]) > set():
        return [Detection(TooFewTasks(world.tasks, world), "rendezvous", "likely", cause="code", stall=stall)]
    return []


def _shared_ranks(processes: list[Process]) -> dict[int, list[Process]]:
    claims: dict[int, list[Process]] = {}
    for process in processes:
        if process.joined and process.rank is not None:
            claims.setdefault(process.rank, []).append(process)
    return {rank: claims[rank] for rank in sorted(claims) if len(claims[rank]) > 1}


@dataclass(frozen=True)
class SharedRanks:
    claims: dict[int, list[Process]]
    unclaimed: set[int]

    def describe(self, say: Wording) -> Text:
        claimed = [
            f"{say.rank(rank)} is claimed by {words.listed(map(words.process, processes), ' and ')}"
            for rank, processes in list(self.claims.items())[:2]
        ]
        return Text(
            "Start-up failed",
            f"more than one process claims {say.ranks(self.claims)}",
            words.sentences(*claimed, f"no process has {say.ranks(self.unclaimed)}" if self.unclaimed else ""),
            f"Give each process its own {say.terms.rank}, from 0 to the world size less one.",
        )


@dataclass(frozen=True)
class TooFewTasks:
    tasks: int
    world: World

    def describe(self, say: Wording) -> Text:
        return Text(
            "Start-up failed",
            f"{self.tasks} tasks were started for a world of {self.world.size} ranks",
            f"Nothing started {say.ranks(self.world.ranks[self.tasks :])}, and the others wait for all.",
            "Start one task for each rank (srun --ntasks, mpirun -np), "
            f"or take {say.terms.world_size} from their number.",
        )
