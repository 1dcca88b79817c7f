"""What the analysis concludes. `Verdict`, as JSON, is the public verdict.json.

The descriptions, and the docstrings of the classes in it, are published in docs/verdict.schema.json.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .reports import Citation
from .timing import Straggler

Kind = Literal[
    "collective-mismatch",
    "uneven-steps",
    "p2p-mismatch",
    "group-order",
    "missing-rank",
    "rank-died",
    "rank-frozen",
    "device-stall",
    "network",
    "rendezvous",
    "inconclusive",
    "healthy",
]
Confidence = Literal["proven", "likely", "unknown"]
Certainty = Literal["certain", "likely", "undecided"]
Cause = Literal["code", "machine", "unknown"]
Role = Literal["now", "diverged", "thread", "worker"]
_World = Annotated[
    int | None,
    Meta(description="If the job has several worlds: the `number` of the one in which these ranks are numbered."),
]


class Site(Struct, frozen=True):
    """A line of a culprit's or a suspect's code."""

    rank: Annotated[int, Meta(description="The global rank.")]
    file: Annotated[str, Meta(description="The path, as the rank knew it.")]
    line: Annotated[int, Meta(description="The line's number, from 1.")]
    function: Annotated[str, Meta(description="The function that holds the line.")]
    source: Annotated[str, Meta(description="The line's text, if known.")] = ""
    role: Annotated[
        Role,
        Meta(
            description="`now` is the rank's innermost user frame, or where it was last seen; `diverged` is where it "
            "first differed from its peers, if elsewhere; `thread` holds the GIL; `worker` is a loader worker."
        ),
    ] = "now"
    phase: Annotated[str, Meta(description="What a framework is doing for that line, if known.")] = ""
    world: _World = None


class Position(Struct, frozen=True):
    """Ranks that are in the same state at the same line."""

    ranks: Annotated[list[int], Meta(description="Global ranks.")]
    role: Annotated[Literal["culprit", "suspect", "other"], Meta(description="Their part in the fault.")]
    doing: Annotated[str, Meta(description="The call that they are in, or their state, for a person.")]
    file: Annotated[str | None, Meta(description="The path of their innermost user frame, if known.")] = None
    line: Annotated[int | None, Meta(description="That frame's line, if known.")] = None
    source: Annotated[str, Meta(description="The line's text, if known.")] = ""
    phase: Annotated[str, Meta(description="What a framework is doing for that line, if known.")] = ""
    world: _World = None


class Finding(Struct, frozen=True):
    """One fault that makes ranks wait or fail."""

    kind: Annotated[Kind, Meta(description="The kind of fault.")]
    confidence: Annotated[Confidence, Meta(description="As the verdict's, for this finding alone.")]
    summary: Annotated[str, Meta(description="What happened, for a person.")]
    culprits: Annotated[list[int], Meta(description="Global ranks at fault.")] = []
    suspects: Annotated[list[int], Meta(description="Global ranks that may be at fault.")] = []
    cause: Annotated[Cause, Meta(description="Where to look for the fault.")] = "unknown"
    why: Annotated[str, Meta(description="The reason, for a person.")] = ""
    fix: Annotated[str, Meta(description="What to do, for a person.")] = ""
    hosts: Annotated[list[str], Meta(description="Hosts that it implicates without naming a rank.")] = []
    evidence: Annotated[
        list[Citation],
        Meta(description="What it rests on: a log's `file` and `line`, or a dump's `file` and `entry` (a record_id)."),
    ] = []
    rule: Annotated[str, Meta(description="The stable name of the rule that made it. docs/rules.md lists them.")] = ""
    blame: Annotated[Certainty, Meta(description="As the verdict's, for this finding alone.")] = "undecided"
    world: _World = None


class Pointer(Struct, frozen=True):
    """A lead: something in a log that proves nothing, but shows where to look."""

    text: Annotated[str, Meta(description="What the log shows, for a person.")]
    evidence: Annotated[list[Citation], Meta(description="The log's `file` and `line`.")]


class Attempt(Struct, frozen=True):
    """One of the attempts or jobs that the evidence holds."""

    number: Annotated[int, Meta(description="What --attempt takes, from 1.")]
    name: Annotated[str, Meta(description="Where it was found, for a person.")]
    kind: Annotated[Kind, Meta(description="The kind of its own verdict.")]
    summary: Annotated[str, Meta(description="The summary of its own verdict.")]
    chosen: Annotated[bool, Meta(description="Whether this verdict is about it.")]


class WorldSummary(Struct, frozen=True):
    """One of the worlds that a job runs at once. Each call of init_process_group makes a world."""

    number: Annotated[int, Meta(description="What `world` refers to, from 1. It may differ in the job's next run.")]
    size: Annotated[int, Meta(description="How many ranks it has.")]
    hosts: Annotated[list[str], Meta(description="The hosts of its ranks.")]
    description: Annotated[str, Meta(description="What tells it from the others, for a person.")]


class Verdict(Struct, frozen=True, kw_only=True):
    """What nccl-doctor concludes about a job. Later releases may add fields, here and in any object within."""

    schema: Annotated[int, Meta(description="The version of this format.")] = 1
    kind: Annotated[Kind, Meta(description="The kind of fault, or `healthy`. With several findings, the main one's.")]
    confidence: Annotated[
        Confidence,
        Meta(
            description="`proven` is a cycle of waiting ranks, a mismatch or a dead member, unchanged over two "
            "samples or ended by an error. It is about the hang: a proven one may have suspects only."
        ),
    ]
    blame: Annotated[
        Certainty,
        Meta(description="How sure the naming of `culprits` is. It is `undecided` where there is no culprit."),
    ] = "undecided"
    summary: Annotated[str, Meta(description="What happened, for a person. Its wording may change.")]
    culprits: Annotated[list[int], Meta(description="Global ranks at fault, over all findings.")] = []
    suspects: Annotated[
        list[int], Meta(description="Global ranks that may be at fault, where the evidence does not decide.")
    ] = []
    hosts: Annotated[
        list[str],
        Meta(description="The culprits' hosts or, with no culprit, the suspects'; and any implicated without a rank."),
    ] = []
    cause: Annotated[Cause, Meta(description="Where to look for the fault.")] = "unknown"
    sites: Annotated[list[Site], Meta(description="Where each culprit and suspect stands, and where it diverged.")] = []
    why: Annotated[str, Meta(description="The reason, for a person. Its wording may change.")] = ""
    fix: Annotated[str, Meta(description="What to do, for a person. Its wording may change.")] = ""
    positions: Annotated[list[Position], Meta(description="All ranks, merged by what they are doing and where.")] = []
    findings: Annotated[list[Finding], Meta(description="Each fault that was found, the main one first.")] = []
    notes: Annotated[
        list[str], Meta(description="What the evidence lacks, what was assumed, and which files were skipped.")
    ] = []
    attempts: Annotated[list[Attempt], Meta(description="Empty unless the evidence holds several.")] = []
    warnings: Annotated[list[str], Meta(description="Faults that did not stop the job.")] = []
    leads: Annotated[
        list[Pointer],
        Meta(description="From logs: errors, warnings and last lines that prove nothing, but show where to look."),
    ] = []
    worlds: Annotated[
        list[WorldSummary],
        Meta(description="Empty unless the job runs several at once. `findings` then say which one a rank is in."),
    ] = []
    stragglers: Annotated[
        list[Straggler],
        Meta(description="Ranks that slow the job, worst first. They change neither `kind` nor `culprits`."),
    ] = []


class Assessment(Struct, frozen=True):
    """A verdict, and what the stall policy needs to know beside it."""

    verdict: Verdict
    waits: frozenset[tuple[int, int]] = frozenset()
    """The (rank, index) of the calls in which ranks wait for the culprit. When one is gone, the job has moved."""
    paused: float = 0.0
    """How long ranks have been waiting with nothing advancing."""
    due_in: float | None = None
    """Seconds until the verdict would change if nothing moved."""
    silent: bool = False
    """Nothing is pending at all."""
    deserted: bool = False
    """The command still runs, and its ranks have ended in failure. That is no progress."""
