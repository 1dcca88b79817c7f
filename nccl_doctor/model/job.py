"""What the evidence says about one attempt of a job.

A `Job` has one `Process` per rank. A process has one `Op` for each collective, send or recv that it called, and each
`Op` refers to a `Call`, which holds the arguments and the Python stack. "P2p op" means a send or a recv. A "side
thread" is any Python thread but the main one.

Any field that the evidence may lack can be None or empty. Times are seconds on the clock of the process's own host, so
they can be compared on that host only.

Bundles store these types. Field names and literal values therefore must not change.
"""

from collections.abc import Sequence
from enum import Enum
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from .actors import Actor
from .machines import Machine
from .nodes import Gathering, Link, SilentNode
from .reports import Citation, Feature, Report, Tally
from .timing import Timing
from .worlds import Membership, World, world_of

MAIN_THREAD = 0
"""The id of the main thread, and of the native threads that work for it, such as autograd's."""

DEFAULT_STREAM = 1
"""The id of the default CUDA stream. Each process numbers its own streams."""

NOTICEABLE = 2.0
"""Seconds. A rank that keeps its peers waiting for less than this is never reported."""

COMMUNICATOR_SETUP = "ncclCommInit"
"""The `Call.name` for a communicator whose creation began, according to NCCL's log, and never completed."""

HANDMADE = "made by hand"
"""The `Group.desc` of a group that the job made outside torch's registry."""

Origin = Literal["user", "library", "runtime"]
"""Whose code a frame is in. `runtime` is torch, JAX or the standard library; `library` is another installed package."""


class Frame(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    file: str
    line: int
    function: str
    origin: Origin = "user"
    source: str = ""
    """The text of the line."""
    loops: tuple[int, ...] | None = None
    """The first line of each loop around this line in its function, or None if the source was not readable."""
    loop: str = ""
    """The text of the first line of the innermost of those loops."""
    handler: str = ""
    """`except` or `finally`, if the line is in such a block."""
    branches: tuple[str, ...] = ()
    """The condition on the rank under which the line runs, if there is one, such as `rank == 0`.

    The conditions of its function's other calls of the same function follow.
    """
    polls: bool = False
    """The innermost loop is a `while` loop that something outside the thread could end."""


class Stack(Struct, frozen=True, omit_defaults=True):
    frames: tuple[Frame, ...]
    """Innermost first, like every tuple of frames in the model."""
    thread: int = MAIN_THREAD
    holds_gil: bool = False
    active: bool | None = None
    """The thread is using a CPU. A thread that waits for a GPU spins, so it is active too."""
    may_call: bool = False
    """This is a side thread, and it is running user code that contains a collective or a p2p op."""
    label: str = ""
    """The thread's name."""


class OtherWait(Struct, frozen=True, omit_defaults=True):
    """A thread's wait for something other than a recorded operation."""

    kind: Literal["thread", "future", "lock", "store", "group"]
    """A thread's end, a future, a file lock, a key in a store, or a call on a hand-made group of unknown members."""
    thread: int = MAIN_THREAD
    target: int | None = None
    """The thread of the same process that it waits for, if that is known."""
    what: str = ""
    """The lock's file, the key, or the name of the call."""
    timed: bool = False
    """The wait has a time limit."""


class Sample(Struct, frozen=True, omit_defaults=True):
    """The state and the stacks of a live process at one moment."""

    time: float
    state: str = "S"
    """The main thread's state in /proc: R (running), S (sleeping), D (uninterruptible), T (stopped) and so on."""
    cpu: float = 0.0
    """CPU seconds that the main thread has used. Under JAX, the sum over all threads."""
    calls: int = 0
    """How many calls the process had made by then."""
    stacks: tuple[Stack, ...] = ()
    cited: Citation | None = None


class Failure(Struct, frozen=True, omit_defaults=True):
    """A Python exception."""

    type: str
    message: str = ""
    frames: tuple[Frame, ...] = ()
    cause: "Failure | None" = None


LeadKind = Literal["last-line", "error", "thread", "harmless", "survived"]
"""A process's last line, an error that did not end it, a thread's death, a harmless warning, or any other warning after
which the job made progress.
"""


class Lead(Struct, frozen=True, omit_defaults=True):
    """Something in a log, from before the job failed, that proves nothing."""

    kind: LeadKind
    text: str
    """The line or, for a thread, its name."""
    cited: Citation
    rank: int | None = None
    task: int | None = None
    """The label that srun or mpirun gave the line."""
    error: str = ""
    """The name of its entry in the table of known errors, if it has one."""
    failure: Failure | None = None


class Group(Struct, frozen=True, omit_defaults=True):
    """A process group."""

    id: str
    """Equal on all ranks that agree on the group's name and members."""
    name: str
    ranks: Sequence[int]
    """The global ranks that are known, in the group's own order."""
    partial: bool = False
    """The group may have more members than `ranks` lists."""
    guessed: bool = False
    """The logs do not name the group, so it is only assumed that these ranks mean the same one."""
    desc: str = ""
    generation: int = 1
    """Which init_process_group call the group belongs to, from 1. Torch reuses group names after each such call."""
    timeout: float | None = None
    eager: bool = False
    """The group is made by splitting the world's communicator. Ranks outside the group must take part in that too."""
    path: tuple[Frame, ...] = ()
    """The stack from which one of the members created the group."""
    world: int = 0
    """The number of the world that its known members are in. 0 if they span worlds, or the Job has only one."""


class Call(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """The arguments of an operation and the stack that called it. Repeated operations share one Call."""

    name: str
    """Such as `all_reduce`. Empty if only a counter shows that there was a call."""
    group: str
    backend: str = ""
    lane: str = ""
    """Sends and recvs between two ranks are matched in order, and only within the same lane.

    On gloo the lane is the tag. On NCCL it is the communicator: `pair` if the two ranks have one of their own.
    """
    peer: int | None = None
    """The root of a collective or the other end of a p2p op, as a global rank."""
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    numel: int | None = None
    reduce_op: str | None = None
    sync: bool = False
    """The call is known to have been made with `async_op=False`."""
    thread: int = MAIN_THREAD
    path: tuple[Frame, ...] = ()
    """The Python stack of the call."""
    inner: tuple[Frame, ...] = ()
    """Frames inside torch or JAX that show what the framework was doing. `path` leaves them out."""
    program: str = ""
    """Under JAX, the compiled function that was called. `name` is then that function's first collective."""
    given_peer: int | None = None
    """The number that the program gave for `peer`, where the Job may number that rank differently."""

    @property
    def root(self) -> int | None:
        """The root of a collective, by the number that the program knows it by."""
        return None if self.is_p2p else self.peer if self.given_peer is None else self.given_peer

    @property
    def frames(self) -> tuple[Frame, ...]:
        return (*self.inner, *self.path)

    @property
    def is_p2p(self) -> bool:
        return self.name in ("send", "recv")

    @property
    def is_creation(self) -> bool:
        return self.name in ("init_process_group", "new_group")

    @property
    def makes_subgroup(self) -> bool:
        """Includes split_group, which `is_creation` does not: it is a numbered collective of the parent `group`."""
        return self.name in ("new_group", "split_group")


class State(Enum):
    """How far an operation has got."""

    CALLED = "called"
    """The host is still inside the call, as while NCCL sets up a communicator."""
    ENQUEUED = "enqueued"
    """The operation is known to be unfinished."""
    COMPLETED = "completed"
    FAILED = "failed"
    UNKNOWN = "unknown"


class Wait(Enum):
    """Whether the program has waited for an operation."""

    NONE = "none"
    UNSEEN = "unseen"
    """Any wait happens in native code, where the probe cannot see it."""
    OVERTAKEN = "overtaken"
    """No wait was seen, and later work has finished. So the program did not wait for this operation at once."""
    POLLED = "polled"
    """The program has asked whether the operation is complete, or waits for it with a time limit of its own."""
    BLOCKED = "blocked"
    """The host is inside wait() now."""
    ASKED = "asked"
    """wait() has returned. On NCCL, wait() only makes the current CUDA stream wait."""


class Splits(Struct, frozen=True):
    """The sizes of an all_to_all, in elements, for each member in the group's own order."""

    row: int
    """The number of elements in a row of the input. Split sizes count rows."""
    sent: tuple[int, ...]
    expected: tuple[int, ...]


class Op(Struct, eq=False, gc=False, omit_defaults=True):
    """One call of a collective or a p2p op by one process."""

    call: Call
    index: int
    """The position among all operations of the process, from 1. Where numbers are skipped, history was dropped."""
    seq: int | None = None
    """The sequence number, from 1. Collectives are counted per group; p2p ops per sender, receiver and lane."""
    state: State = State.UNKNOWN
    wait: Wait = Wait.UNSEEN
    waited_at: int | None = None
    """Operations from this index on were called after the wait for this one."""
    ticket: int | None = None
    """The number that the Flight Recorder gave the operation. `Counters` refers to these numbers."""
    batch: int | None = None
    """For operations that were launched together, as by batch_isend_irecv: the index of the first of them."""
    step: int | None = None
    """How many backward passes the process had begun before the call."""
    error: Failure | None = None
    """What the operation raised, if it FAILED. Otherwise, the exception that was being handled at the call."""
    called_at: float | None = None
    ended_at: float | None = None
    aligned: bool = False
    """The true sequence number is lost. `seq` was chosen so that the ranks' oldest unfinished operations match."""
    cited: Citation | None = None
    stream: int | None = None
    """The CUDA stream that was current at the call. If it is unknown, each thread is assumed to use one stream."""
    waited_on: int | None = None
    """The stream that was current at the wait."""
    joins: tuple[tuple[int, int], ...] = ()
    """Each stream that later waited for `waited_on`, with the index of the first operation called after it did."""
    started: bool | None = None
    """Whether the GPU has begun the operation, or None if torch does not track that."""
    splits: Splits | None = None

    def is_launched_with(self, other: "Op") -> bool:
        """Whether `other`, an operation of the same process, is this one or is in the same batch."""
        return self is other or (self.batch is not None and self.batch == other.batch)


class Transition(Struct, frozen=True, gc=False):
    """How often, in its whole run, a rank went directly from one event to another.

    An event here is a Call. It is either an operation, whatever its size, or a point in the training loop. Those have
    no group, and are named `epoch` (a DataLoader begins), `batch`, `forward` (through DDP), `backward` or `update`
    (an optimizer's step).
    """

    source: Call | None
    """None for the first event, and for the calls of side threads."""
    target: Call
    count: int
    calls: int
    """How many calls the process had made when it first made this transition."""
    steps: int
    """How many backward passes it had begun by then."""
    usual: Call | None = None
    """The event that had most often followed `source` until then."""
    habit: int = 0
    """How often `usual` had occurred until then."""
    visits: int = 0
    """How often `source` had occurred until then."""


class Counters(Struct, frozen=True):
    """The Flight Recorder's status for one group: the `Op.ticket` last enqueued and last completed, or -1."""

    group: str
    backend: str
    enqueued: int
    completed: int
    calls: int
    """How many operations the process had called when this was read."""
    fresh: bool = True
    """False if the status may be out of date. It then cannot show that an operation is unfinished."""
    unfinished: tuple[int, ...] | None = None
    """From FlightRecorderHook: the tickets that have not completed. `completed` then says nothing of later ones."""
    window: int = 0
    """How many of the latest calls `unfinished` covers."""


class Event(Struct, frozen=True, omit_defaults=True):
    kind: Literal["crash", "raised", "handling", "exit", "leave", "exiting", "finished", "timeout", "waiting"]
    """What happened in the process:

    - `crash`: an exception was not caught.
    - `raised`: a backward pass raised an exception.
    - `handling`: an exception is being handled.
    - `exit`: the program called an exit function.
    - `leave`: the program destroyed the default process group.
    - `exiting`: the main thread's program has ended, and Python has yet to join threads and run atexit handlers.
    - `finished`: the program reached its end.
    - `timeout`: torch gave up on a wait, after `waited` seconds.
    - `waiting`: some other log message shows that the rank waited for its peers.
    """
    time: float | None = None
    error: Failure | None = None
    path: tuple[Frame, ...] = ()
    code: int | None = None
    waited: float | None = None
    cited: Citation | None = None


class Ending(Struct, frozen=True):
    """How a process ended."""

    time: float | None = None
    status: int | None = None
    """The exit code, or minus the signal's number."""
    imposed: bool = False
    """The launcher says that it ended this process."""
    cited: Citation | None = None


class Loader(Struct, frozen=True):
    """A DataLoader: where the program began to iterate over it, and its length."""

    path: tuple[Frame, ...]
    batches: int


class Arguments(Struct, frozen=True):
    """The torch.distributed function that a sampled stack is inside, and its arguments."""

    name: str
    peer: int | None
    """The root of a collective or the other end of a p2p op, as a global rank."""
    on_world: bool
    """The call is on the default group. If False, the group is unknown."""


Basis = Literal["probe", "dump", "calls", "fragments"]
"""Where the operations of a process come from:

- `probe`: our probe inside the rank. It records calls, waits and completion.
- `dump`: a Flight Recorder dump. It records calls and completion, but no waits.
- `calls`: NCCL's log of every call. It records neither waits nor completion.
- `fragments`: single log messages, such as timeouts. They say nothing about a group that they do not mention.
"""


class Process(Struct, eq=False, omit_defaults=True):
    host: str
    """Empty if unknown. An unknown `pid` is 0."""
    pid: int
    rank: int | None = None
    world_size: int | None = None
    address: str = ""
    """The rendezvous address that the process used, such as `gpu-a01:29500`."""
    joined: bool = True
    """Whether the process called init_process_group."""
    ops: list[Op] = []
    groups: list[str] = []
    """The id of every group that the process created or is creating, in order, whether or not it is a member."""
    counters: list[Counters] = []
    events: list[Event] = []
    ending: Ending | None = None
    samples: list[Sample] = []
    workers: "list[Process]" = []
    """Its DataLoader workers."""
    quiet: dict[int, float] = {}
    """For each thread, the seconds since it last made a call or saw one finish."""
    steps: int = 0
    """How many backward passes the process has begun."""
    in_backward: bool = False
    loaders: list[Loader] = []
    trail: list[Transition] = []
    """The transition counts, in the order in which each transition first occurred. The list is complete or empty."""
    framework: str = "torch"
    """`torch` or `jax`."""
    unresponsive: bool = False
    """The probe's thread does not get to run, as when another thread holds the GIL."""
    basis: Basis = "probe"
    blind: bool = False
    """The process may have made calls that `ops` cannot show."""
    overflowed: bool = False
    """The Flight Recorder's buffer may have dropped the oldest unfinished operations."""
    cited: Citation | None = None
    seen_at: float | None = None
    """When this evidence was taken."""
    shortened: bool = False
    """The node agent has a longer history of this process than `ops`."""
    inside: Arguments | None = None
    moving: bool = False
    """Between the samples of `attach`, the main thread changed lines or variables, or came out of a call."""
    communicating: bool = False
    """Between the samples of `attach`, the backend finished some work, for any thread."""
    on_cpu: bool = False
    """The process uses gloo and no GPU, so it sleeps while it waits."""
    version: str = ""
    """Such as `torch 2.4.1`."""
    gaps: tuple[str, ...] = ()
    """What the probe could not record. `analysis/incomplete_record.py` lists the names."""
    unknown_backends: tuple[str, ...] = ()
    """Backends that the process has used and whose matching rules are not known."""
    parent: int = 0
    """The pid of its parent."""
    other_waits: list[OtherWait] = []
    locks: list[str] = []
    """The files on which it holds a lock."""
    store_keys: list[str] = []
    """The keys that it has set in any store, with `#` in place of each number."""
    actor: Actor | None = None
    """The Ray actor that the process is, if it is one."""
    started: float | None = None
    world: int = 0
    """The number of its world, if the Job has several."""
    memberships: list[Membership] = []
    """The groups that it made by hand, as long as their members have not been worked out."""

    @property
    def killed_for_memory(self) -> str:
        """If Ray's memory monitor killed it: how much of the node's memory was in use. Otherwise empty."""
        return "" if self.actor is None else self.actor.out_of_memory

    # What the evidence can show. The analysis asks these, so a new source of operations only has to answer them.

    @property
    def lists_every_call(self) -> bool:
        """`ops` runs up to the latest call, so a call that is not there was not made."""
        return self.basis != "fragments"

    @property
    def records_completion(self) -> bool:
        """`ops` shows which operations have finished."""
        return self.basis in ("probe", "dump")

    @property
    def marks_unfinished_ops(self) -> bool:
        """The evidence says of at least some operations that they are unfinished, as a timeout message does."""
        return self.basis != "calls"

    @property
    def records_waits(self) -> bool:
        """`ops` shows which operations the process waited for."""
        return self.basis == "probe"

    @property
    def records_from_start(self) -> bool:
        """Calls were counted from the start of the process, so a group or peer that `ops` lacks was never used."""
        return self.basis == "probe"


class Outcome(Struct, frozen=True):
    """The state of the job as a whole."""

    state: Literal["running", "exited", "interrupted", "unknown"] = "running"
    """`unknown` is for a job that ran without the probe, unless its logs show that it ended well."""
    status: int | None = None
    patience: float = 30.0
    """The stall threshold: for how many seconds a rank may keep its peers waiting before that is reported."""
    explicit: bool = False
    """The user chose `patience`."""
    abandoned: bool = False
    """The run directory says that the job is running, but nothing updates the directory any more."""
    request: int = 0
    """The number of the launcher's latest request for snapshots. A snapshot that answers an earlier one is stale."""
    unheard: dict[str, tuple[float, float]] = {}
    """For each node directory that did not answer `request`: the least and the most seconds since its agent stopped."""
    final: bool = False
    """The launcher has closed the run, so a later death of a rank is not evidence."""
    stalled: bool = False
    """Ranks had stopped making calls when the evidence was taken."""
    reported: bool = False
    """The launcher's current verdict was not `healthy`."""
    peer: bool = False
    """Each node has its own launcher, so a rank with no record in this run directory may have one in another."""
    partial: bool = False
    """Some ranks of the job did not report to this run directory, or did so only over the link."""
    deadline: str = ""
    """The time of day, by the launcher's clock, at which it will end the job."""
    running: list[str] = []
    """The nodes in `unheard` whose ranks are known to be running, from a source other than the run directory."""
    device_errors: dict[int, str] = {}
    """By rank, the CUDA error for which torch's watchdog aborted it, according to the launcher's console."""
    timing: Timing | None = None
    """What the launcher has found by comparing the ranks' steps, once there have been enough."""

    def without_waiting(self) -> "Outcome":
        """Leaves out how much each rank has waited, which is most of the size and changes no verdict."""
        timing = self.timing and replace(self.timing, ranks=[], hosts=[], times=[], history=[])
        return replace(self, timing=timing)

    def interrupted(self) -> "Outcome":
        """The outcome after an interruption. The user has stopped waiting, so even a short stall is then reported."""
        return replace(self, state="interrupted", patience=min(self.patience, NOTICEABLE), abandoned=False)


class Job(Struct, eq=False):
    world_size: int
    processes: list[Process]
    groups: dict[str, Group] = {}
    launched: int | None = None
    """How many ranks the launcher is known to have started, including those of which there is no record."""
    outcome: Outcome = field(default_factory=Outcome)
    notes: list[str] = []
    """What the evidence lacks."""
    watched: bool = True
    """The evidence comes from the probe, and not from logs, dumps or `attach`."""
    size_is_known: bool = True
    """If False, `world_size` is only a lower bound."""
    provisional: bool = False
    """No process has a known rank. The ranks in this Job were made up, so that the processes can be compared."""
    muffled: bool = False
    """The output of some ranks was filtered out, so it means nothing that the logs lack them."""
    reports: list[Report] = []
    tallies: list[Tally] = []
    hidden: frozenset[int] = frozenset()
    """Ranks that are or may be running, and on which no node agent of this run reports."""
    silent_nodes: list[SilentNode] = []
    links: list[Link] = []
    gatherings: list[Gathering] = []
    tasks: int | None = None
    """How many processes srun or mpirun started, if each of them is a rank."""
    hosts: dict[str, str] = {}
    """Maps the names and addresses of every host with a node agent, the launcher's included, to that host."""
    attempt: int = 0
    """Which of torchrun's attempts, from 1, if it made several."""
    attached: bool = False
    """`attach` sampled the running job, which has no probe."""
    unanswering: list[str] = []
    """Hosts of the job that `attach` could not sample."""
    searched_everywhere: bool = False
    """`attach` searched every host of the job, so a rank that it did not find is not running."""
    lost_evidence: bool = False
    """Some files could not be read, so the job may have had more processes."""
    may_be_larger: bool = False
    """The size is not known, and something hints at more ranks than `world_size`."""
    features: frozenset[Feature] = frozenset()
    """What the logs show of the job's launcher, nodes and network."""
    leads: list[Lead] = []
    machines: list[Machine] = []
    superseded: bool = False
    """Some of this world's ranks have left it for a world of another size."""
    worlds: tuple[World, ...] = ()
    """Empty unless the analysis has joined several worlds into this Job. `world_size` is then the sum of theirs."""
    outsiders: frozenset[int] = frozenset()
    """Numbers beyond `world_size` that stand for the unknown members of groups that were made by hand."""

    @property
    def each_world(self) -> tuple[World, ...]:
        return self.worlds or (World(0, 0, self.world_size, self.launched, self.tasks),)

    def world_of(self, rank: int) -> World:
        return world_of(self.each_world, max(rank, 0))

    # What the evidence can show. The analysis asks these, and not where the evidence came from.

    @property
    def has_timestamps(self) -> bool:
        """Calls and exits have times, so a wait has a length, and deaths on one host have an order."""
        return self.watched

    @property
    def records_waits(self) -> bool:
        """Every call is recorded, with its thread and with the wait for it, if there was one."""
        return self.watched

    @property
    def records_group_creation(self) -> bool:
        """Every group that a rank made is known, and not only those that it used."""
        return self.watched

    @property
    def tracks_processes(self) -> bool:
        """Every process is followed to its end. A rank that has no record is not running, or is in `hidden`."""
        return self.watched

    @property
    def compares_samples(self) -> bool:
        """`Process.moving`, `communicating` and `inside` are known, from several samples of the running job."""
        return self.attached
