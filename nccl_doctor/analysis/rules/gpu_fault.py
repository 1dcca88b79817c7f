from dataclasses import dataclass

from ...model import name_hosts
from .. import words
from ..detection import Detection, Part, Text
from ..explain.machines import fault
from ..queries import machines
from ..wording import Wording
from .base import Context, rule


@rule("gpu-fault")
def gpu_fault(ctx: Context) -> list[Detection]:
    """A GPU that the job uses has failed since the job began. The rank on that GPU is the culprit.

    [Nodes](nodes.md) lists what counts as a failure. If nothing shows which rank uses the GPU, only its host is named.

    Needs: a stall or a crash, and nvidia-smi or the kernel's log on that node. `analyze` reads saved reports.

    Silent when: the GPU was already so when the job began, the job does not use it, or an application can cause the
    error. Also when a bug in the job or another rank explains the stall. The fault is then a warning.

    Example:

        dist.all_reduce(x)  # On every rank, while rank 50's GPU has an uncorrectable ECC error.

    Fix: drain that node, and test the GPU.
    """
    faulty = [part for part in machines.gpus(ctx.job) if part.device.is_faulty]
    if not faulty:
        return []
    nodes = [part.machine for part in faulty]
    return [
        Detection(
            FaultyGpus(faulty),
            "device-stall",
            "likely",
            culprits={rank for part in faulty for rank in part.device.ranks},
            cause="machine",
            hosts=machines.hosts(part.machine for part in faulty if not part.device.ranks),
            devices=faulty,
            evidence=machines.citations(nodes),
            leads=True,
        )
    ]


@dataclass(frozen=True)
class FaultyGpus:
    parts: list[Part]

    def describe(self, say: Wording) -> Text:
        first, *others = self.parts
        hosts = machines.hosts(part.machine for part in self.parts)
        return Text(
            "Hardware",
            fault(first),
            words.sentences(words.listed(map(fault, others))),
            f"Drain {name_hosts(hosts) if hosts else 'that node'}, and test {'those GPUs' if others else 'that GPU'} "
            "(nvidia-smi -q, dcgmi diag). Start the job again on other nodes.",
        )
