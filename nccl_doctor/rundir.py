"""The run directory: where agents and the launcher meet, and what `analyze` reads later.

Every file has one writer and is replaced atomically. docs/run-directory.md describes the format.
"""

import os
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from .errors import DoctorError
from .model import Outcome

FORMAT = 1

T = TypeVar("T")


class Manifest(Struct, frozen=True):
    format: int
    tool: Literal["nccl-doctor"]


class Request(Struct, frozen=True):
    """From the launcher to all agents. `look` samples twice, `glance` once; `close` ends the agents."""

    number: int
    action: Literal["look", "glance", "close"]


class Pulse(Struct, frozen=True):
    """A quiet thread of a rank. `mark` changes when the thread moves."""

    process: str
    thread: int
    mark: int
    quiet: float


class Heartbeat(Struct, frozen=True):
    beat: int
    answered: int
    """The last request that this agent has carried out."""
    ranks: int
    alive: int
    quiet: list[Pulse]
    timeout: float | None
    """The shortest of torch's timeouts on this node."""


# A snapshot is stored evidence, so its types change only together with FORMAT. Numbers in records refer to
# the process's tables; 0 is "none".


class StoredFrame(Struct, frozen=True, array_like=True):
    file: str
    line: int
    function: str
    origin: Literal["user", "library", "runtime"]
    source: str
    loops: tuple[int, ...] | None


class StoredError(Struct, frozen=True):
    type: str
    message: str
    frames: list[int]


class StoredSignature(Struct, frozen=True, omit_defaults=True):
    name: str
    group: int
    backend: str = ""
    lane: str = ""
    peer: int | None = None
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    reduce_op: str | None = None
    sync: bool = False


class StoredCall(Struct, frozen=True, array_like=True, gc=False):
    index: int
    seq: int
    ticket: int
    numel: int
    thread: int
    batch: int
    waited_at: int
    step: int
    called_at: float
    ended_at: float
    signature: int
    path: int
    handling: int
    failure: int
    state: str
    wait: str


class StoredGroup(Struct, frozen=True):
    number: int
    name: str
    generation: int
    ranks: list[int] | None
    """None for the world."""
    size: int
    desc: str | None
    eager: bool
    timeout: float | None
    path: int


class StoredCounters(Struct, frozen=True):
    group: int
    backend: str
    enqueued: int
    completed: int


class StoredEvent(Struct, frozen=True, omit_defaults=True):
    fact: Literal["crash", "raised", "handling", "exit", "leave", "finished"]
    time: float
    error: int = 0
    path: int = 0
    code: int | None = None


class StoredStack(Struct, frozen=True, omit_defaults=True):
    thread: int
    frames: list[int]
    holds_gil: bool = False


class StoredSample(Struct, frozen=True):
    time: float
    state: str
    cpu: float
    calls: int
    stacks: list[StoredStack]


class StoredJoin(Struct, frozen=True):
    rank: int
    size: int
    address: str


class StoredProcess(Struct, omit_defaults=True):
    pid: int
    parent: int
    started: float
    environment: dict[str, str] = {}
    join: StoredJoin | None = None
    ended: float | None = None
    status: int | None = None
    groups: list[StoredGroup] = []
    signatures: dict[int, StoredSignature] = {}
    paths: dict[int, list[int]] = {}
    errors: dict[int, list[StoredError]] = {}
    calls: list[StoredCall] = []
    events: list[StoredEvent] = []
    loaders: dict[int, int] = {}
    counters: list[StoredCounters] = []
    counted_calls: int = 0
    responsive: bool = True
    """The probe's thread ran a moment ago, so `counters` are fresh."""
    steps: int = 0
    in_backward: bool = False
    quiet: dict[int, float] = {}
    samples: list[StoredSample] = []
    workers: "list[StoredProcess]" = []


class Snapshot(Struct):
    host: str
    frames: list[StoredFrame]
    """Lists of frames elsewhere hold positions in this one, innermost first."""
    processes: list[StoredProcess]
    notes: list[str] = []


class RunDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "run.json"
        self.outcome = path / "outcome.json"
        self.verdict = path / "verdict.json"
        self.request = path / "request.json"
        self.probe = path / "probe"
        self.dumps = path / "dumps"
        self.nodes = path / "nodes"

    def parts(self) -> list[Path]:
        return [self.manifest, self.outcome, self.verdict, self.request, self.probe, self.dumps, self.nodes]

    def node(self, host: str) -> "NodeDir":
        return NodeDir(self.nodes / host.replace(os.sep, "_"))

    def node_dirs(self) -> "list[NodeDir]":
        try:
            return [NodeDir(path) for path in sorted(self.nodes.iterdir()) if path.is_dir()]
        except OSError:
            return []

    def check_format(self) -> None:
        found = read(self.manifest, Manifest).format
        if found > FORMAT:
            raise DoctorError(
                f"{self.path} is in format {found}, and this nccl-doctor reads up to {FORMAT}. Upgrade it."
            )

    def read_outcome(self) -> Outcome:
        return read(self.outcome, Outcome)


class NodeDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.heartbeat = path / "heartbeat.json"
        self.snapshot = path / "snapshot.json"
        self.deaths = path / "deaths.json"
        self.warnings = path / "nccl-warnings.log"
        self.nccl = path / "nccl"
        self.log = path / "agent.log"


def private(path: str, flags: int) -> int:
    """An opener for files that only their owner may read."""
    return os.open(path, flags, 0o600)


def write(path: Path, value: object, indent: int = 0) -> None:
    data = msgspec.json.encode(value)
    temporary = path.with_name(f".{path.name}.new")
    with open(temporary, "wb", opener=private) as file:
        file.write(msgspec.json.format(data, indent=indent) + b"\n" if indent else data)
    temporary.replace(path)


def read(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except OSError as error:
        raise DoctorError(f"cannot read {path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DoctorError(f"{path} is damaged: {error}") from error


def peek(path: Path, kind: type[T]) -> T | None:
    """Read a file that may not have been written yet."""
    try:
        return read(path, kind)
    except DoctorError:
        return None
