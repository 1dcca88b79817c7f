from dataclasses import dataclass

from ... import known_errors
from ...model import Symptom
from .. import words
from ..detection import Detection, Part, Text
from ..explain.machines import fault
from ..queries import machines
from ..wording import Wording
from .base import Context, rule


@rule("gpu-suspected")
def gpu_suspected(ctx: Context) -> list[Detection]:
    """A GPU that the job uses has uncorrectable ECC errors, NVLinks down or a hardware Xid, maybe from before the job.

    Its rank is a suspect, and the cause is unknown.

    Needs: a stall that nothing else explains, and one report of nvidia-smi, from `attach` or from a file. Or a saved
    kernel log, in which the Xid is hours from the failure.

    Silent when: there is a report from before the job to compare with, as `run` always has.

    Example:

        <dram_uncorrectable>3</dram_uncorrectable>  # Counted since the driver was loaded.

    Fix: look in that node's `dmesg -T` for when it happened.
    """
    odd = [part for part in machines.gpus(ctx.job) if any(map(_may_be_a_fault, part.device.symptoms))]
    if not odd:
        return []
    return [
        Detection(
            SuspectedGpus(odd),
            "device-stall",
            "unknown",
            suspects={rank for part in odd for rank in part.device.ranks},
            hosts=machines.hosts(part.machine for part in odd if not part.device.ranks),
            devices=odd,
            evidence=machines.citations(part.machine for part in odd),
        )
    ]


def _may_be_a_fault(symptom: Symptom) -> bool:
    known = known_errors.named(symptom.error)
    return symptom.sign in ("ecc", "nvlink") or (known is not None and known.cause == "machine")


@dataclass(frozen=True)
class SuspectedGpus:
    parts: list[Part]

    def describe(self, say: Wording) -> Text:
        first, *others = self.parts
        return Text(
            "",
            fault(first),
            words.sentences(words.listed(map(fault, others)), "nothing shows that this happened during the job"),
            "Look in that node's `dmesg -T` for when it happened. If it was during the job, drain the node.",
        )
