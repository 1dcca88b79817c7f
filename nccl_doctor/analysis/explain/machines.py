"""Puts the state of a job's nodes into words."""

import re
from collections.abc import Collection, Iterable

from ...model import Device, Job, Machine, Symptom, joined, name_hosts, name_ranks
from .. import words
from ..detection import Part
from ..queries.machines import may_use_gpus

MAX_SENTENCES = 4
_CHECKED = {"gpus": "GPUs", "ports": "RDMA ports", "kernel": "kernel log"}


def node(machine: Machine) -> str:
    return machine.host or f"the node in {machine.cited[0].file if machine.cited else 'the report'}"


def device(part: Part) -> str:
    """`GPU 2 of gpu-a07 (rank 50)`."""
    ranks = f" ({name_ranks(part.device.ranks, part.worlds)})" if part.device.ranks else ""
    return f"{part.device.name} of {node(part.machine)}{ranks}"


def condition(machine: Machine, of: Device) -> str:
    """A predicate, such as `is lost and asks for a reboot`, or nothing."""
    shown = sorted(of.symptoms, key=lambda symptom: not symptom.is_fault)
    return joined(_symptom(symptom, machine, len(shown) == 1) for symptom in shown[: words.MAX_LISTED])


def fault(part: Part) -> str:
    return f"{device(part)} {condition(part.machine, part.device)}"


def _symptom(symptom: Symptom, machine: Machine, is_alone: bool) -> str:
    since = "since the earlier report" if machine.cited else "since the job began"
    count, text = symptom.count, symptom.text[: words.MAX_MESSAGE].rstrip(".")
    xid = None if is_alone else re.search(r"(S?Xid) \([^)]*\): (\d+)", text)
    ecc = f"has had {words.count(count, 'uncorrectable ECC error')}"
    nvlinks = words.count(count, "NVLink")
    return {
        "lost": "no longer answers the driver",
        "recovery": f"asks for a {'reboot' if 'Reboot' in text else 'reset' if 'Reset' in text else 'drain'}",
        "ecc": f"{ecc} {since if symptom.is_fault else 'since the driver was loaded'}",
        "remap": "has failed to remap a row of its memory",
        "nvlink": f"has lost {nvlinks} {since}"
        if symptom.is_fault
        else f"has {nvlinks} down that other GPUs there have up",
        "fabric": f"has a fault in its NVLink fabric ({text})",
        "throttled": f"is throttled by {text}",
        "message": f"has logged {xid[1]} {xid[2]}" if xid else f'has logged "{text}"',
        "down": "has gone down" if machine.has_baseline else "is down",
        "flapped": f"has gone down and come back {words.count(count, 'time')} {since}",
        "errors": f"has had {words.count(count, 'link error')} {since}",
        "timeouts": f"has had {words.count(count, 'acknowledgement timeout')} {since}",
    }[symptom.sign]


def oom_kills(count: int) -> str:
    return f"the kernel has killed {words.count(count, 'process', 'processes')} for lack of memory"


def troubles(machine: Machine) -> list[str]:
    """Clauses about the node as a whole."""
    found = [f"{path} is full" for path in machine.full]
    if machine.oom_kills:
        found.append(oom_kills(machine.oom_kills))
    if machine.driver_wait:
        found.append(f"nvidia-smi did not answer for {words.seconds(machine.driver_wait)}")
    return found


def checked(machine: Machine) -> str:
    """`GPUs and kernel log`, or nothing."""
    return joined(text for name, text in _CHECKED.items() if name in machine.checked)


def warnings(job: Job, in_findings: Collection[Part] = ()) -> list[str]:
    """The faults that no finding rests on."""
    others = _other_parts(job, in_findings)
    return _few(fault(part) for part in others if part.device.is_faulty and _may_be_used(job, part))


def notes(job: Job, in_findings: Collection[Part] = (), told: str = "") -> list[str]:
    """What was checked, what could not be, and what is odd but no fault of the job's devices.

    `told` is the findings' text, which may already say what is wrong with a node as a whole.
    """
    odd = [part for part in _other_parts(job, in_findings) if not (part.device.is_faulty and _may_be_used(job, part))]
    remarks = [
        fault(part) + ("" if _may_be_used(job, part) else _use(part))
        for part in odd
        if part.device.is_used is not False or part.device in part.machine.gpus
    ]
    by_clause: dict[str, list[Machine]] = {}
    sound: dict[str, list[Machine]] = {}
    implicated = {part.machine for part in in_findings}
    for machine in job.machines:
        for clause in (*troubles(machine), *machine.notes):
            by_clause.setdefault(clause, []).append(machine)
        is_faulty = any(of.is_faulty for of in (*machine.gpus, *machine.ports))
        if checked(machine) and not is_faulty and machine not in implicated:
            sound.setdefault(checked(machine), []).append(machine)
    clauses = (f"on {_nodes(where)}, {clause}" for clause, where in by_clause.items() if clause not in told)
    fine = (f"no hardware fault shows in the {what} of {_nodes(where)}" for what, where in sound.items())
    return [*_few(remarks), *_few(clauses), *_few(fine)]


def _other_parts(job: Job, in_findings: Collection[Part]) -> list[Part]:
    """The devices with any symptom that no finding describes."""
    described = {(part.machine, part.device) for part in in_findings}
    devices = ((machine, of) for machine in job.machines for of in (*machine.gpus, *machine.ports) if of.symptoms)
    return [Part(machine, of, job.worlds) for machine, of in devices if (machine, of) not in described]


def _may_be_used(job: Job, part: Part) -> bool:
    is_unknown_gpu = part.device.is_used is None and part.device in part.machine.gpus
    return bool(part.device.is_used) or (is_unknown_gpu and may_use_gpus(job))


def _use(part: Part) -> str:
    return ", but the job does not use it" if part.device.is_used is False else ", but the job may not use it"


def _nodes(machines: Collection[Machine]) -> str:
    return name_hosts(map(node, machines))


def _few(clauses: Iterable[str]) -> list[str]:
    found = list(map(words.sentence, clauses))
    if len(found) <= MAX_SENTENCES:
        return found
    return [
        *found[: MAX_SENTENCES - 1],
        f"The TUI's Nodes tab and the page list {len(found) - MAX_SENTENCES + 1} more.",
    ]
