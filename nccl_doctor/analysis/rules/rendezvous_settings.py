from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ...model import Job, Process, World
from .. import words
from ..blame.minority import minority
from ..detection import Detection, Fact, Stall, Text
from ..queries.addresses import host_at
from ..wording import Wording
from .base import Context, rule

_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


@rule("rendezvous-settings")
def rendezvous_settings(ctx: Context) -> list[Detection]:
    """The ranks' settings cannot form one world: their world sizes or addresses differ, or rank 0 is not there.

    Needs: `run`, which records the world size and the address that each rank gave to `init_process_group`.

    Silent when: no rank waits. Addresses are compared only if every rank has called `init_process_group` and none has
    returned, and different names of one host count as the same address.

    Example:

        MASTER_ADDR=localhost srun --nodes 2 python train.py

    Fix: give every rank the same WORLD_SIZE, and rank 0's host as MASTER_ADDR.
    """
    return [detection for world in ctx.job.each_world for detection in _of_world(ctx, world)]


def _of_world(ctx: Context, world: World) -> list[Detection]:
    pending_ops = ctx.graph.pending_in(world)
    if not pending_ops:
        return []
    processes = {rank: process for rank, process in ctx.graph.processes.items() if process.world == world.number}
    stall = ctx.stall(pending_ops, due_now=not ctx.is_running)
    sizes = {rank: str(process.world_size) for rank, process in processes.items() if process.world_size}
    if len(set(sizes.values())) > 1:
        return [_differing(ctx.job, "world size", sizes, stall)]
    if not any(pending.call.name == "init_process_group" and not pending.missing for pending in pending_ops):
        return []
    addresses = {rank: _address(ctx.job, process) for rank, process in processes.items() if process.address}
    fact: Fact | None
    if len(set(addresses.values())) <= 1:
        fact = _wrong_master(ctx, processes[world.first], addresses[world.first]) if world.first in addresses else None
    elif _all_use_loopback(processes):
        fact = LoopbackMaster()
    else:
        return [_differing(ctx.job, "address", addresses, stall)]
    return [] if fact is None else [Detection(fact, "rendezvous", "likely", cause="code", stall=stall)]


def _address(job: Job, process: Process) -> str:
    """One form for the many names of a host. Loopback is another host on each node."""
    host, _, port = process.address.rpartition(":")
    known = process.host if host in _LOOPBACK else host_at(job, process.address)
    return f"{known}:{port}" if known else process.address


def _all_use_loopback(processes: dict[int, Process]) -> bool:
    given, *others = {process.address for process in processes.values()}
    return not others and given.rpartition(":")[0] in _LOOPBACK


def _differing(job: Job, setting: Literal["world size", "address"], values: dict[int, str], stall: Stall) -> Detection:
    odd = set() if job.hidden else minority(values)
    fact, suspects = DifferentSettings(setting, values, odd), set() if odd else set(values)
    return Detection(fact, "rendezvous", "likely", culprits=odd, suspects=suspects, cause="code", stall=stall)


def _wrong_master(ctx: Context, rank_0: Process, address: str) -> "WrongMaster | None":
    processes, host = ctx.graph.processes, host_at(ctx.job, address)
    if host in ("", rank_0.host):
        return None
    return WrongMaster(host, rank_0, any(process.host == host for process in processes.values()))


def _master_fix(say: Wording) -> str:
    return f"Set {say.terms.address} to rank 0's host: on Slurm, the first of `scontrol show hostnames`."


@dataclass(frozen=True)
class DifferentSettings:
    setting: Literal["world size", "address"]
    values: Mapping[int, str]
    odd: set[int]

    def describe(self, say: Wording) -> Text:
        subject = f"{say.who(self.odd)} joined with a different" if self.odd else "ranks disagree on the"
        each = (f"{say.verb(ranks, 'has', 'have')} {value}" for ranks, value in words.grouped(self.values))
        fix = f"Give every rank the same {say.terms.address} and {say.terms.port}."
        if self.setting == "world size":
            fix = f"Start every rank with the same {say.terms.world_size}."
        return Text("Start-up failed", f"{subject} {self.setting}", words.sentence(words.listed(each)), fix)


@dataclass(frozen=True)
class LoopbackMaster:
    def describe(self, say: Wording) -> Text:
        what = f"{say.terms.address} is the loopback address, on several nodes"
        return Text("Start-up failed", what, "Each rank looks for rank 0 on its own node.", _master_fix(say))


@dataclass(frozen=True)
class WrongMaster:
    host: str
    rank_0: Process
    host_has_ranks: bool

    def describe(self, say: Wording) -> Text:
        where = self.rank_0.address + ("" if self.host_has_ranks else ", where no rank runs")
        rank_0 = say.rank(self.rank_0.rank or 0)
        return Text(
            "Start-up failed",
            f"{say.terms.address} points at {self.host}, and {rank_0} runs on {self.rank_0.host}",
            f"All wait at {where}. Only rank 0 listens.",
            _master_fix(say),
        )
