"""The paths in a run directory, and how often the node agents read and write them.

`rundir.schema` defines the files' content. This module is separate because the agents need it on the nodes.
"""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from typing import NamedTuple

PACKAGE = "_nccl_doctor_probe"
"""The name under which the probe and the agent are copied into the run directory."""


class RunDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "run.json"
        self.outcome = path / "outcome.json"
        self.verdict = path / "verdict.json"
        self.metrics = path / "metrics.prom"
        self.request = path / "request.json"
        self.probe = path / "probe"
        self.spy = self.probe / "py-spy"
        self.reached = self.probe / "reached"
        self.dumps = path / "dumps"
        self.nodes = path / "nodes"

    def parts(self) -> list[Path]:
        return [
            self.manifest,
            self.outcome,
            self.verdict,
            self.metrics,
            self.request,
            self.probe,
            self.dumps,
            self.nodes,
        ]

    def control_request(self, name: str) -> Path:
        """The file with which a TUI asks the launcher to do something. See `rundir.control`."""
        return self.path / f"wish-{name}"

    def claim_node(self, host: str) -> NodeDir:
        """Creates a directory for one agent. A host can have several agents: in containers, or in successive steps."""
        name = host.replace(os.sep, "_")
        for number in itertools.count(1):
            path = self.nodes / (name if number == 1 else f"{name}+{number}")
            try:
                path.mkdir(0o700)
                break
            except FileExistsError:
                continue
        return NodeDir(path)

    def node_dirs(self) -> list[NodeDir]:
        try:
            return [NodeDir(path) for path in sorted(self.nodes.iterdir()) if path.is_dir()]
        except OSError:
            return []


class NodeDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.heartbeat = path / "heartbeat.json"
        self.snapshot = path / "snapshot.json"
        self.deaths = path / "deaths.json"
        self.warnings = path / "nccl-warnings.log"
        self.nccl = path / "nccl"
        self.log = path / "agent.log"
        self.attached = path / "attached.json"
        self.logs = path / "logs"
        self.origin = path / "origin"
        """It exists only if this directory is a copy that came over the link, and names the original."""


SAMPLE_GAP = 0.8
"""The seconds between the two samples of each process that a snapshot has."""


class Pace(NamedTuple):
    """The seconds between reads of request.json, and between heartbeats."""

    poll: float
    beat: float


def slowdown(nodes: int) -> float:
    """The factor by which each agent slows down above 200 nodes, so that the file system's load stops growing."""
    return min(max(nodes / 200, 1.0), 10.0)


def pace(nodes: int, alert: bool) -> Pace:
    """`alert` asks for the faster pace of a node on which a rank is starting, ending or making no calls."""
    slow = slowdown(nodes)
    return Pace(0.2 * slow, 0.5 * slow) if alert else Pace(0.5 * slow, max(4.0, timing_pace(nodes)))


def timing_pace(nodes: int) -> float:
    """The seconds between the heartbeats of a node whose ranks have finished more steps."""
    return 1.5 * slowdown(nodes)


def private(path: str, flags: int) -> int:
    """An opener for files that only their owner may read."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def replace(path: Path, data: bytes, writer: str = "") -> None:
    """Replaces a file atomically. If several processes may write it, `writer` keeps their temporary files apart."""
    temporary = path.with_name(f".{path.name}{writer}.new")
    try:
        file = open(temporary, "xb", opener=private)  # noqa: SIM115
    except FileExistsError:  # Never write into an existing file, which could be a link to something else.
        temporary.unlink()
        file = open(temporary, "xb", opener=private)  # noqa: SIM115
    with file:
        file.write(data)
    temporary.replace(path)
