from dataclasses import dataclass

from .. import words
from ..detection import Detection, Part, Text
from ..explain.machines import fault
from ..queries import machines
from ..wording import Wording
from .base import Context, rule


@rule("port-fault")
def port_fault(ctx: Context) -> list[Detection]:
    """An InfiniBand, RoCE or EFA port that the job uses has gone down since the job began, for good or for a moment.

    The finding names the host, and never a rank.

    Needs: a stall, and the node's `/sys/class/infiniband`. `analyze` reads `ibstat`, with NCCL's list of its adapters.

    Silent when: the port was down from the start, no rank has its adapter open, or the job has only one node.

    Example:

        /sys/class/infiniband/mlx5_2/ports/1/state: 1: DOWN

    Fix: check that port's cable and its switch port.
    """
    faulty = [part for part in machines.ports(ctx.job) if part.device.is_faulty]
    if not faulty:
        return []
    nodes = [part.machine for part in faulty]
    return [
        Detection(
            FaultyPorts(faulty),
            "network",
            "likely",
            cause="machine",
            hosts=machines.hosts(nodes),
            devices=faulty,
            evidence=machines.citations(nodes),
            leads=True,
        )
    ]


@dataclass(frozen=True)
class FaultyPorts:
    parts: list[Part]

    def describe(self, say: Wording) -> Text:
        first, *others = self.parts
        return Text(
            "Network",
            fault(first),
            words.sentences(words.listed(map(fault, others)), "no rank is at fault"),
            "Check the cable and the switch port (ibstat, ibdiagnet), and leave that node out of the next run.",
        )
