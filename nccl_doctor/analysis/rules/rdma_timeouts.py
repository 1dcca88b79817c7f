from dataclasses import dataclass

from .. import words
from ..detection import Detection, Part, Text
from ..explain.machines import fault
from ..queries import machines
from ..wording import Wording
from .base import Context, rule

SLACK = 1.0
"""Seconds. The agent times its readings, and the probe times the stall."""


@rule("rdma-timeouts")
def rdma_timeouts(ctx: Context) -> list[Detection]:
    """While the job stands still, what its RDMA ports send is not acknowledged. The fabric drops it somewhere.

    No host is named, because the sound peers of a failed node or switch count these timeouts too.

    Needs: a stall that nothing else explains, and two readings of a port's counters during it.

    Silent when: the counters rose only before the stall.

    Example:

        /sys/class/infiniband/mlx5_2/ports/1/hw_counters/local_ack_timeout_err: 14, and later 31

    Fix: run `nccl-doctor check --links` on the job's nodes.
    """
    quiet = min((seconds for process in ctx.job.processes for seconds in process.quiet.values()), default=0.0)
    rising = [
        part
        for part in machines.ports(ctx.job)
        if any(symptom.within is not None and symptom.within <= quiet + SLACK for symptom in part.device.symptoms)
    ]
    return [Detection(Unacknowledged(rising), "network", "likely", devices=rising, leads=True)] if rising else []


@dataclass(frozen=True)
class Unacknowledged:
    parts: list[Part]

    def describe(self, say: Wording) -> Text:
        return Text(
            "Network",
            "what the job sends over RDMA is not acknowledged",
            words.sentences(words.listed(map(fault, self.parts)), "the fault may be at either end, or in a switch"),
            "Run `nccl-doctor check --links` on the job's nodes, to single out the node or the link.",
        )
