"""Works out from the command and the environment which job this is, and whether the job has other launchers."""

import itertools
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

REMOTE_STARTERS = frozenset({"srun", "mpirun", "mpiexec", "salloc", "pdsh"})
_TORCHRUN = ("torchrun", "torch.distributed.run")
_NOT_A_STEP = 0xFFFFFFF0  # Slurm's numbers for the batch script, and for salloc's shell.
_NODE_RANK_OPTIONS = ("--node-rank", "--machine-rank")
# The job's own numbering comes before the scheduler's. Each of these is 0 on rank 0's node.
_NODE_RANK_VARIABLES = (
    "PET_NODE_RANK", "NODE_RANK", "GROUP_RANK", "RANK", "OMPI_COMM_WORLD_RANK", "SLURM_NODEID", "SLURM_PROCID",
    "JOB_COMPLETION_INDEX",
)  # fmt: skip
_DEFAULT_PORTS = {29400, 29500}  # Those of torchrun's c10d and static rendezvous.


class Role(NamedTuple):
    job: str = ""
    """A name for the job that the launcher on every node computes alike. It is empty if there is no such name."""
    peer: bool = False
    """Whether this launcher is one of several, each of which runs a part of the job."""


def words_of(command: Sequence[str]) -> list[str]:
    """The words of a command. An argument that is itself a script, as after `sh -c`, is split into words too."""
    found = []
    for argument in command:
        try:
            found += shlex.split(argument) if " " in argument else [argument]
        except ValueError:
            found += argument.split()
    return found


def option(words: Sequence[str], *names: str) -> str:
    """The value of a long option, spelt with hyphens or underscores."""
    for at, word in enumerate(words):
        name, equals, value = word.partition("=")
        if name.replace("_", "-") in names:
            return value if equals else next(iter(words[at + 1 : at + 2]), "")
    return ""


def starts_remotely(words: Sequence[str]) -> bool:
    return any(os.path.basename(word) in REMOTE_STARTERS for word in words)


def identify(
    command: Sequence[str], environment: Mapping[str, str], given: str | None = None, linked: bool = False
) -> Role:
    """Names the job and decides whether it has other launchers. `given` is the value of --job-id.

    With `linked`, the user has said that there are others, so only a command that starts the whole job has none.
    """
    if given is not None:
        return Role(_file_name(given), True)
    words, variable = words_of(command), environment.get
    job = f"slurm-{_file_name(environment['SLURM_JOB_ID'])}" if variable("SLURM_JOB_ID") else ""
    nodes = option(words, "--nnodes", "--num-machines") or variable("PET_NNODES", "")
    if "--no_ssh" in words:  # DeepSpeed, started on each node.
        nodes = "2"
    is_torchrun = any(os.path.basename(word) in _TORCHRUN for word in words)
    if is_torchrun and not nodes and not _may_hide_options(words):
        nodes = "1"
    if starts_remotely(words) or "--standalone" in words or nodes in ("1", "1:1"):
        return Role(job)
    # mpirun is tested before Slurm's step. Under Slurm that step holds only mpirun's daemons, on all nodes but one.
    if _number(variable("OMPI_COMM_WORLD_SIZE")) > 1:
        return Role(
            job or f"mpi-{_file_name(variable('PMIX_NAMESPACE') or _rendezvous_name(words, environment))}", True
        )
    if job and _number(variable("SLURM_STEP_NUM_TASKS")) > 1 and _number(variable("SLURM_STEP_ID")) < _NOT_A_STEP:
        return Role(f"{job}.{_number(variable('SLURM_STEP_ID'))}", True)
    is_rank = _number(variable("WORLD_SIZE")) > 1 and "RANK" in environment and "MASTER_ADDR" in environment
    if nodes or is_rank:
        return Role(job or f"job-{_file_name(_rendezvous_name(words, environment))}", True)
    return Role(job, linked)


def node_rank(command: Sequence[str], environment: Mapping[str, str]) -> int | None:
    """A number that is 0 only on rank 0's node, or None if nothing numbers the nodes."""
    values = [option(words_of(command), *_NODE_RANK_OPTIONS), *map(environment.get, _NODE_RANK_VARIABLES)]
    return next((int(value) for value in values if value and value.isdecimal()), None)


def rendezvous_ports(command: Sequence[str], environment: Mapping[str, str]) -> set[int]:
    """The ports at which the job's ranks may meet."""
    words = words_of(command)
    values = [option(words, name) for name in ("--master-port", "--main-process-port", "--rdzv-endpoint")]
    values += [environment.get(name, "") for name in ("MASTER_PORT", "PET_MASTER_PORT", "PET_RDZV_ENDPOINT")]
    return {_number(value.rpartition(":")[2]) for value in values} - {0} or set(_DEFAULT_PORTS)


def _may_hide_options(words: Sequence[str]) -> bool:
    """Whether a shell variable stands between torchrun and its script. Such a variable may hold --nnodes."""
    after = itertools.dropwhile(lambda word: os.path.basename(word) not in _TORCHRUN, words)
    return any(word.startswith("$") for word in itertools.takewhile(lambda word: not word.endswith(".py"), after))


def _rendezvous_name(words: Sequence[str], environment: Mapping[str, str]) -> str:
    """The job's rendezvous id and address, which identify a job that runs outside a scheduler."""

    def setting(*names: str) -> str:
        variables = (prefix + name.upper().replace("-", "_") for name in names for prefix in ("PET_", ""))
        return option(words, *(f"--{name}" for name in names)) or next(
            filter(None, map(environment.get, variables)), ""
        )

    address = [setting("master-addr", "main-process-ip"), setting("master-port", "main-process-port")]
    return "-".join(filter(None, [setting("rdzv-id"), setting("rdzv-endpoint") or "-".join(filter(None, address))]))


def _number(text: str | None) -> int:
    return int(text) if text and text.isdecimal() else 0


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text).strip(".-")[:120] or "unnamed"
