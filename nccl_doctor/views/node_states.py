"""What each node's GPUs, RDMA ports and kernel show."""

from collections.abc import Sequence
from typing import NamedTuple

from ..analysis import words
from ..analysis.explain import machines
from ..model import Device, Job, Machine, World, name_ranks


class Row(NamedTuple):
    """A device, or a remark on the whole node."""

    name: str
    users: str
    state: str
    is_fault: bool = False


class NodeState(NamedTuple):
    name: str
    summary: str
    rows: list[Row]
    is_faulty: bool


def node_states(job: Job) -> list[NodeState]:
    """The nodes with a fault come first, and then those with anything odd. Those with nothing to show are left out."""
    shown = (machine for machine in job.machines if machine.gpus or machine.ports or _remarks(machine))
    return [_state(machine, job.worlds) for machine in sorted(shown, key=lambda m: (not _is_faulty(m), not _is_odd(m)))]


def _state(machine: Machine, worlds: Sequence[World]) -> NodeState:
    checked = machines.checked(machine)
    compared = ", against an earlier reading" if machine.has_baseline else ", with no earlier reading to compare"
    rows = [_row(machine, gpu, "gpus" in machine.checked, worlds) for gpu in machine.gpus]
    rows += [_row(machine, port, True, worlds) for port in machine.ports]
    rows += [Row("node", "", remark) for remark in _remarks(machine)]
    summary = words.sentence(f"checked the {checked}{compared}") if checked else ""
    return NodeState(machines.node(machine), summary, rows, _is_faulty(machine))


def _row(machine: Machine, device: Device, was_read: bool, worlds: Sequence[World]) -> Row:
    use = {True: "used", False: "unused", None: ""}[device.is_used]
    users = name_ranks(device.ranks, worlds) if device.ranks else use
    state = machines.condition(machine, device) or ("no fault" if was_read else "not read")
    return Row(device.name, users, state, device.is_faulty and device.is_used is not False)


def _remarks(machine: Machine) -> list[str]:
    return [*machines.troubles(machine), *machine.notes]


def _is_faulty(machine: Machine) -> bool:
    devices = (device for device in (*machine.gpus, *machine.ports) if device.is_used is not False)
    return bool(machine.driver_wait) or any(device.is_faulty for device in devices)


def _is_odd(machine: Machine) -> bool:
    return bool(machines.troubles(machine)) or any(device.symptoms for device in (*machine.gpus, *machine.ports))
