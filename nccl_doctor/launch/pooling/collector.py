"""The listener's side of the run directory: stores what other nodes send, and reads what they are to be told."""

import msgspec

from ...errors import DoctorError
from ...model import Outcome
from ...node.rundir_paths import NodeDir, RunDir
from ...rundir import schema
from ...rundir.schema import FORMAT, Request, Snapshot
from . import files, messages
from .messages import MAX_FILE, Evidence, NodeUpdate, Result, Update

MAX_NODES = 8192


class Collector:
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._manifest = schema.read_manifest(run)
        # An earlier link process of this launcher may have made some of the directories.
        self._nodes = {origin: node for node in run.node_dirs() if (origin := files.tail(node.origin, 256))}
        self.request = schema.read(run.request, Request)
        self.result = Result()
        self._stamps: list[files.Stamp] = []

    def refresh(self) -> bool:
        """Reads the leader's files, and returns whether they have news for the other nodes."""
        before = self.request, self.result.verdict
        # The request is read first, because the leader stores its verdict before the request that closes the run.
        self.request = schema.peek(self._run.request, Request) or self.request
        paths = self._run.outcome, self._run.verdict
        if (stamps := [files.stamp(path) for path in paths]) != self._stamps:
            self._stamps = stamps
            outcome, verdict = (files.whole(path, MAX_FILE) or b"" for path in paths)
            parsed = messages.parse(outcome, Outcome)
            self.result = Result(msgspec.json.encode(parsed.without_waiting()) if parsed else b"", verdict)
        return before != (self.request, self.result.verdict)

    def accept(self, update: Update) -> None:
        """Stores an update. Raises DoctorError, with a reason for the sender, if it is not welcome."""
        if update.format != FORMAT:
            raise DoctorError(f"it writes format {FORMAT}, and this node {update.format}. Install the same nccl-doctor")
        if _are_different_jobs(self._manifest.job, update.job):
            raise DoctorError(f"it watches the job {self._manifest.job}, and this is {update.job}")
        if update.node is None or update.run == self._manifest.run:
            return
        try:
            self._store(self._directory(update.run, update.node.name), update.node)
        except OSError as error:
            raise DoctorError(f"it cannot write to its run directory: {error.strerror}") from error

    def _directory(self, run: str, name: str) -> NodeDir:
        origin = f"{run}/{name}".encode()
        if origin not in self._nodes:
            if len(self._nodes) >= MAX_NODES:
                raise DoctorError(f"it already has {MAX_NODES} nodes")
            node = self._run.claim_node(name.partition("+")[0])
            files.store(node.origin, origin)
            self._nodes[origin] = node
        return self._nodes[origin]

    def _store(self, node: NodeDir, update: NodeUpdate) -> None:
        """The heartbeat comes last, since it announces the rest. Once the run is closed, the evidence is final."""
        if update.evidence is not None and self.request.action not in ("close", "kill"):
            _store_evidence(node, update.evidence)
        schema.write(node.heartbeat, update.heartbeat, writer=files.WRITER)


def _store_evidence(node: NodeDir, evidence: Evidence) -> None:
    if any(data and messages.parse(data, Snapshot) is None for data in (evidence.snapshot, evidence.deaths)):
        raise DoctorError("it cannot read this node's snapshot")
    lines = evidence.warnings.split(b"\n")
    files.store(node.warnings, b"".join(line + b"\n" for line in lines if b" NCCL WARN " in line))
    if evidence.snapshot:
        files.store(node.snapshot, evidence.snapshot)
    files.store(node.deaths, evidence.deaths)


def _are_different_jobs(one: str, other: str) -> bool:
    """An id that is made from the rendezvous address proves nothing, since nodes may spell that address differently."""
    return one != other and all(name and not name.startswith("job-") for name in (one, other))
