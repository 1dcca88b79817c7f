"""Selects the faulty devices that a job uses, or may use."""

from collections.abc import Iterable

from ...model import Citation, Job, Machine
from ...model.backends import ON_THE_HOST
from ..detection import Part
from .layout import spans_nodes


def may_use_gpus(job: Job) -> bool:
    calls = (op.call for process in job.processes for op in process.ops[-8:])
    return not job.records_waits or any(call.backend not in ON_THE_HOST for call in calls)


def gpus(job: Job) -> list[Part]:
    """The GPUs and NVSwitches with any symptom that the job may use."""
    found = [Part(machine, gpu, job.worlds) for machine in job.machines for gpu in machine.gpus if gpu.symptoms]
    return [part for part in found if part.device.is_used or (part.device.is_used is None and may_use_gpus(job))]


def ports(job: Job) -> list[Part]:
    """The ports with any symptom that the job uses. NCCL opens the adapters even for a job on one node."""
    found = [Part(machine, port) for machine in job.machines for port in machine.ports if port.symptoms]
    return [part for part in found if part.device.is_used and spans_nodes(job) is not False]


def hosts(machines: Iterable[Machine]) -> list[str]:
    return sorted({machine.host for machine in machines} - {""})


def citations(machines: Iterable[Machine]) -> list[Citation]:
    return [cited for machine in machines for cited in machine.cited]
