from dataclasses import dataclass

from ...model import HANDMADE, Frame, Group, State, World
from .. import phases, words
from ..blame.minority import minority
from ..detection import Detection, Text, sites
from ..explain.advice import CREATE_EVERYWHERE
from ..waitgraph.graph import PendingOp, WaitGraph
from ..waitgraph.rank_status import RankState
from ..waitgraph.stacks import place
from ..wording import Wording
from .base import Context, rule

Created = dict[int, dict[tuple[int, str], Group]]
"""For each rank, the groups that it made, by generation and name."""


@rule("group-creation-order")
def group_creation_order(ctx: Context) -> list[Detection]:
    """Ranks called `new_group` in different orders, so one name means different groups on different ranks.

    Torch names groups by counting `new_group` calls. One extra or missing call renames all of a rank's later groups.

    Needs: the groups that each rank made, from the probe or from Flight Recorder dumps.

    Silent when: no rank waits in a group whose name differs. If no group has a majority, there are only suspects.

    Example:

        if rank in (0, 1):
            group = dist.new_group([0, 1])  # Ranks 2 and 3 must make this call too.

    Fix: call `new_group` for every group on every rank, members or not, and in one order.
    """
    return [detection for world in ctx.job.each_world for detection in _of_world(ctx, world)]


def _of_world(ctx: Context, world: World) -> list[Detection]:
    graph, job = ctx.graph, ctx.job
    waited_in = [pending for pending in graph.pending_in(world) if pending.group.desc != HANDMADE]
    created = {
        rank: {(g.generation, g.name): g for g in map(job.groups.__getitem__, process.groups) if g.desc != HANDMADE}
        for rank, process in (graph.processes.items() if waited_in else ())
        if process.world == world.number
    }
    pending_ops = [pending for pending in waited_in if _is_renamed(pending, created)]
    made = _first_difference(created) if pending_ops else {}
    if not made:
        return []
    odd = minority({rank: group.id for rank, group in made.items()})
    # Where no majority made one group, as when each rank makes only its own, no rank is the odd one.
    culprits = odd if len(odd) * 2 + len(job.hidden) < len(made) else _made_one_more(graph, made, created)
    suspects = set() if culprits else {rank for pending in pending_ops for rank in pending.group.ranks}
    blocked = [(rank, blocker.op) for pending in pending_ops for rank, blocker in pending.waiting.items()]
    proven = (job.tracks_processes and not ctx.is_running) or any(graph.is_settled(rank, op) for rank, op in blocked)
    fact = DifferentGroups(
        made,
        culprits,
        still_waiting=any(graph.state(rank) is RankState.ALIVE for rank, _ in blocked),
        starting=all(phases.is_starting(graph.processes[rank], op) for rank, op in blocked),
    )
    named = sorted((culprits | suspects) & made.keys())
    return [
        Detection(
            fact,
            "group-order",
            "proven" if proven else "likely",
            culprits=culprits,
            suspects=suspects,
            cause="code",
            sites=[site for rank in named for site in sites(rank, _made_at(graph, rank, made[rank]), "diverged")],
            stall=ctx.stall(pending_ops, due_now=proven),
        )
    ]


def _is_renamed(pending: PendingOp, created: Created) -> bool:
    """Whether a member that the operation waits for has another group under this group's name."""
    group = pending.group
    name = (group.generation, group.name)
    if any(created.get(rank, {}).get(name, group).id != group.id for rank in pending.missing):
        return True
    # Two groups of one name share their keys in the store, so their members can connect to the wrong peers.
    failed = pending.call.name == "new_group" and not pending.missing and pending.op.state is State.FAILED
    return failed and any(groups.get(name, group).id != group.id for groups in created.values())


def _first_difference(created: Created) -> dict[int, Group]:
    """What each rank made in the first new_group call on which they differ."""
    names = {name for groups in created.values() for name in groups if name[1].isdecimal()}
    for name in sorted(names, key=lambda name: (name[0], int(name[1]))):
        made = {rank: groups[name] for rank, groups in created.items() if name in groups}
        if len({group.id for group in made.values()}) > 1:
            return made
    return {}


def _made_one_more(graph: WaitGraph, made: dict[int, Group], created: Created) -> set[int]:
    """The one rank that made a group which no other made, and then went on to the group that they made in its place."""

    def members(rank: int) -> set[tuple[int, ...]]:
        return {tuple(group.ranks) for group in created[rank].values()}

    if len(made) != 2 or graph.job.hidden or not graph.job.records_group_creation:
        return set()
    first, second = made
    pairs = ((first, second), (second, first))
    return {own for own, other in pairs if members(own) > members(other) and made[own].path != made[other].path}


def _made_at(graph: WaitGraph, rank: int, group: Group) -> Frame | None:
    ops = graph.processes[rank].ops
    return next((place(op.call.path) for op in ops if (op.call.name, op.call.group) == ("new_group", group.id)), None)


@dataclass(frozen=True)
class DifferentGroups:
    made: dict[int, Group]
    culprits: set[int]
    still_waiting: bool
    starting: bool

    def describe(self, say: Wording) -> Text:
        lead = "Failure" if not self.still_waiting else "Start-up is stuck" if self.starting else "Deadlock"
        what = "ranks created process groups in different orders"
        if self.culprits:
            what = f"{say.who(self.culprits)} created process groups in a different order from the others"
        members = words.grouped({rank: say.numbers(group) for rank, group in self.made.items()})
        sides = words.listed(
            f"[{listed}] on {say.ranks(ranks)}{words.at(_made_at(say.graph, ranks[0], self.made[ranks[0]]))}"
            for ranks, listed in members
        )
        name = next(iter(self.made.values())).name
        return Text(lead, what, f"The new_group call #{name} made {sides}.", CREATE_EVERYWHERE)
