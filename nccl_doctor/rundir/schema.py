"""The content of the run directory's files, which launchers and node agents exchange and `analyze` reads later.

Field names and literal values are stored on disk, so they must not change. docs/run-directory.md describes the files,
and `node.probe.layout` defines the probe's terms: signature, path, lane, ticket, mark and gap.
"""

from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from ..errors import DoctorError
from ..model import Arguments, Citation, OtherWait, Outcome, SilentNode, Splits, Topic
from ..node import rundir_paths
from ..node.rundir_paths import RunDir

FORMAT = 7

T = TypeVar("T")

Action = Literal["look", "glance", "close", "kill"]


class Manifest(Struct, frozen=True, omit_defaults=True):
    format: int
    tool: Literal["nccl-doctor"]
    run: str = ""
    """A random id, which tells this run from earlier ones in the same directory."""
    job: str = ""
    """An id shared by all the launchers of one job, when each node has its own launcher."""
    attached: bool = False
    """The directory was made by `attach`, not by `run`."""


class Request(Struct, frozen=True):
    """request.json: a request from the leading launcher to all node agents and other launchers.

    `look` asks for two samples and `glance` for one. `close` ends the agents, and `kill` ends the job as well.
    """

    number: int
    action: Action
    run: str = ""
    leader: str = ""
    """The name of the leading launcher's node directory; empty if that launcher has exited."""
    rank: int | None = None
    """The lowest rank on the leader's node."""
    beat: int = 0
    nodes: int = 1
    in_full: list[int] = []
    """The ranks whose whole call history should be in the snapshot."""


class Pulse(Struct, frozen=True):
    """A rank's thread that has made no progress for `quiet` seconds. `mark` changes when it makes progress."""

    process: str
    thread: int
    mark: int
    quiet: float


class Heartbeat(Struct, frozen=True):
    beat: int
    answered: int
    """The number of the last request that this agent has carried out."""
    ranks: int
    alive: int
    quiet: list[Pulse]
    timeout: float | None
    """The shortest process group timeout on this node, in seconds."""
    host: str = ""
    addresses: list[str] = []
    probed: int = 0
    """How many processes have imported torch.distributed, whether or not they are ranks."""
    members: list[int] = []
    """The ranks whose programs are still running."""
    size: int = 0
    under_way: bool = False
    steps: list[str] = []
    """The Slurm steps of the live ranks, in the form that scancel takes."""
    unprobed: tuple[str, str] | None = None
    """If a process has loaded torch without the probe: the reason, and a detail for the message."""
    warned: int = 0
    """The size of nccl-warnings.log."""
    has_launcher: bool = False
    closed: bool = False
    pids: list[int] = []
    """The pids of `members`."""
    slurm_node: str = ""
    reading: float = 0.0
    """After a rank's death: for how many more seconds it is worth waiting for the agent's reading of its node."""
    uses_ray: bool = False
    timing: str = ""
    """A `timing.NodeTiming` as JSON, or empty. It is most of the file, so it is decoded only when it is needed."""


# The types below make up a snapshot, which later releases must be able to read. A new field needs a default and a new
# FORMAT. A number that stands for a signature, path or error is a key in that table of the StoredProcess; 0 is "none".


class StoredFrame(Struct, frozen=True, array_like=True):
    file: str
    line: int
    function: str
    origin: Literal["user", "library", "runtime"]
    source: str
    loops: tuple[int, ...] | None
    loop: str = ""
    handler: str = ""
    branches: tuple[str, ...] = ()
    polls: bool = False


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
    program: str = ""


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
    stream: int = 0
    waited_on: int = 0
    joins: tuple[tuple[int, int], ...] = ()


class StoredStop(Struct, frozen=True, array_like=True, gc=False):
    """An event that transitions lead from and to: a call, or another part of a training step."""

    milestone: str
    """A name such as "batch" or "backward". Empty if the event is a call."""
    signature: int
    path: int


class StoredTurn(Struct, frozen=True, array_like=True, gc=False):
    """A `model.Transition`. Its events are given by their position in `StoredProcess.stops`, counted from 1."""

    source: int
    target: int
    calls: int
    steps: int
    usual: int
    habit: int
    count: int
    visits: int = 0


class StoredGroup(Struct, frozen=True):
    number: int
    name: str
    generation: int
    ranks: list[int] | None
    """None for the default group, which has every rank."""
    size: int
    desc: str | None
    eager: bool
    timeout: float | None
    path: int
    stride: int = 0
    """If set, `ranks` holds only the first of `size` evenly spaced ranks."""
    own_rank: int | None = None
    """For a group that the job made by hand: this process's number in it. Its peers are numbered the same way."""
    address: str = ""
    """For such a group: a hash of its store's address."""


class StoredCounters(Struct, frozen=True, omit_defaults=True):
    """See `model.Counters`."""

    group: int
    backend: str
    enqueued: int
    completed: int
    started: int | None = None
    unfinished: tuple[int, ...] | None = None
    window: int = 0


class StoredEvent(Struct, frozen=True, omit_defaults=True):
    fact: Literal["crash", "raised", "handling", "exit", "leave", "exiting", "finished"]
    time: float
    error: int = 0
    path: int = 0
    code: int | None = None


class StoredStack(Struct, frozen=True, omit_defaults=True):
    thread: int
    frames: list[int]
    holds_gil: bool = False
    active: bool | None = None
    may_call: bool = False
    label: str = ""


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
    framework: str = "torch"


class StoredGathering(Struct, frozen=True):
    """The process is a torchrun that is waiting for its other nodes."""

    address: str
    nodes: int
    node: int | None = None


class StoredRay(Struct, frozen=True, omit_defaults=True):
    """A process's part in a Ray job. `model.Actor` describes the fields that it shares."""

    role: Literal["driver", "actor", "worker"]
    kind: str = ""
    """An actor's class."""
    name: str = ""
    id: str = ""
    called: list[str] = []
    """The ids of the actors that it has called."""
    is_threaded: bool = False
    is_trainer: bool = False
    is_idle: bool = False
    method: str = ""
    counts: dict[str, int] = {}
    raised: int = 0
    """The error that `method` raised."""
    raised_at: float = 0.0
    out_of_memory: str = ""
    joined: float = 0.0
    """When it last called init_process_group."""
    left: float | None = None
    """When a driver disconnected from the cluster."""


class StoredProcess(Struct, omit_defaults=True):
    pid: int
    parent: int
    started: float
    environment: dict[str, str] = {}
    join: StoredJoin | None = None
    gathering: StoredGathering | None = None
    ended: float | None = None
    status: int | None = None
    groups: list[StoredGroup] = []
    signatures: dict[int, StoredSignature] = {}
    paths: dict[int, list[int]] = {}
    errors: dict[int, list[StoredError]] = {}
    calls: list[StoredCall] = []
    shortened: bool = False
    events: list[StoredEvent] = []
    loaders: dict[int, int] = {}
    stops: list[StoredStop] = []
    turns: list[StoredTurn] = []
    counters: list[StoredCounters] = []
    counted_calls: int = 0
    responsive: bool = True
    """The probe's thread ran a moment ago, so `counters` are up to date."""
    steps: int = 0
    in_backward: bool = False
    quiet: dict[int, float] = {}
    samples: list[StoredSample] = []
    unreached: list[str] = []
    """The addresses that have stopped acknowledging this process's TCP data."""
    workers: "list[StoredProcess]" = []
    version: str = ""
    gaps: list[str] = []
    splits: dict[int, Splits] = {}
    """By the index of the call."""
    other_waits: list[OtherWait] = []
    locks: list[str] = []
    store_keys: list[str] = []
    gpus: list[str] = []
    """The UUIDs and PCI addresses of its GPUs."""
    spawner: int = 0
    """The pid of the rank that started it, directly or not, from inside a world. It is then part of an engine."""
    ray: StoredRay | None = None


class StoredGpu(Struct, frozen=True, omit_defaults=True):
    bus: str
    index: int | None = None
    """Its number in nvidia-smi, which is only for people: CUDA numbers GPUs differently."""
    uuid: str = ""
    lost: bool = False
    action: str = ""
    """The recovery action that the driver asks for, if any."""
    ecc: int | None = None
    """The number of uncorrectable ECC errors since the driver was loaded."""
    remap_failed: bool = False
    nvlinks: int | None = None
    """How many of its NVLinks are up."""
    fabric: str = ""
    """What is wrong with its NVLink fabric, if anything."""
    throttled: str = ""
    """What slows its clocks down, if anything. The power cap is normal, and is left out."""
    pids: list[int] = []


class GpuReading(Struct, frozen=True, omit_defaults=True):
    gpus: list[StoredGpu] = []
    problem: str = ""
    is_whole: bool = False
    """A GPU that is not listed is gone."""
    took: float = 0.0
    is_old: bool = False
    """It was taken before the ranks stopped moving."""


class StoredPort(Struct, frozen=True, omit_defaults=True):
    """`node.machine.ports` lists the counters in each total."""

    adapter: str
    number: str
    state: str
    traffic: int = 0
    downs: int = 0
    errors: int = 0
    timeouts: int = 0


class PortReading(Struct, frozen=True):
    ports: list[StoredPort]
    age: float = 0.0


class NodeReadings(Struct, frozen=True, omit_defaults=True):
    """A node's GPUs and RDMA ports when the job began and now, and what its kernel has logged in between."""

    gpus_before: GpuReading | None = None
    gpus: GpuReading | None = None
    driver_wait: float = 0.0
    """The seconds that nvidia-smi took last time, or has taken so far, whichever is more."""
    ports_before: list[StoredPort] | None = None
    ports: list[PortReading] = []
    """The last two readings."""
    adapters: list[str] = []
    """The adapters that the ranks have open."""
    kernel: list[str] | None = None
    kernel_problem: str = ""
    oom_kills: int = 0
    full: list[str] = []


class Snapshot(Struct):
    host: str
    frames: list[StoredFrame]
    """Every other list of frames in the snapshot holds indexes into this one, innermost frame first."""
    processes: list[StoredProcess]
    notes: list[str] = []
    spy_problem: str = ""
    request: int = 0
    """The number of the request that this snapshot answers."""
    taken: float | None = None
    addresses: list[str] = []
    readings: NodeReadings | None = None


class Inspected(Struct):
    """A process that `attach` sampled."""

    pid: int
    joined: bool
    samples: list[StoredSample]
    call: Arguments | None
    hints: dict[str, int]
    """Values from its stack that may be its `rank`, its `world_size`, or its index in mp.spawn (`spawned`)."""
    moving: bool
    communicating: bool
    on_cpu: bool = False
    environment: dict[str, str] = {}
    unreached: list[str] = []
    workers: "list[Inspected]" = []
    gpus: list[str] = []


class Inspection(Struct):
    """What `attach` found on one node."""

    host: str
    frames: list[StoredFrame]
    processes: list[Inspected]
    spy_problem: str = ""
    addresses: list[str] = []
    silent: bool = False
    """The node did not answer."""
    node: str = ""
    """The node's name in Slurm. It is set only if every node of a Slurm job was inspected."""
    readings: NodeReadings | None = None


class LinkWarning(Struct, frozen=True):
    host: str
    pid: int
    peer: str
    text: str
    cited: Citation
    topic: Topic = "link"


class Part(Struct, omit_defaults=True):
    """Everything that one run directory says. A launcher that sees only part of its job also prints this."""

    format: int
    outcome: Outcome
    run: str = ""
    job: str = ""
    snapshots: list[Snapshot] = []
    warnings: list[LinkWarning] = []
    silent: list[SilentNode] = []
    hidden: list[int] = []
    """The ranks that a heartbeat lists, but of which there is no current snapshot."""
    addresses: dict[str, list[str]] = {}
    """The addresses of those ranks' hosts, by host."""
    notes: list[str] = []
    damaged: bool = False
    """Some of its files could not be read."""


def read_manifest(run: RunDir) -> Manifest:
    found = read(run.manifest, Manifest)
    if found.format > FORMAT:
        raise DoctorError(
            f"{run.path} is in format {found.format}, and this nccl-doctor reads up to {FORMAT}. Upgrade it."
        )
    return found


def write(path: Path, value: object, indent: int = 0, writer: str = "") -> None:
    data = msgspec.json.encode(value)
    rundir_paths.replace(path, msgspec.json.format(data, indent=indent) + b"\n" if indent else data, writer)


def read(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except OSError as error:
        raise DoctorError(f"cannot read {path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DoctorError(f"{path} is damaged: {error}") from error


def peek(path: Path, kind: type[T]) -> T | None:
    """Like `read`, but returns None for a file that is missing or damaged."""
    try:
        return read(path, kind)
    except DoctorError:
        return None
