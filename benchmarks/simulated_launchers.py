"""Usage: simulated_launchers.py NODES STALL_FILE. Simulates the other nodes of a job that uses NCCL_DOCTOR_LINK.

Each has its own run directory, a simulated agent from `simulated_nodes`, and the link's real code and real connection.
"""

import os
import random
import resource
import sys
import time
from pathlib import Path

import zmq

from benchmarks.simulated_nodes import RANKS, Node, calls_of, snapshot
from nccl_doctor.launch.pooling import settings, sockets
from nccl_doctor.launch.pooling.connection import Broken, Connection
from nccl_doctor.launch.pooling.dialer import Dialer
from nccl_doctor.launch.pooling.mirror import Mirror
from nccl_doctor.node.rundir_paths import RunDir, pace
from nccl_doctor.rundir import schema
from nccl_doctor.rundir.schema import FORMAT, Manifest, Request

SECRET = "only for the benchmark, on loopback"
ROUND = 0.4


class Launcher:
    def __init__(self, path: Path, number: int, nodes: int, answer: bytes) -> None:
        self.run, self.manifest = RunDir(path), Manifest(FORMAT, "nccl-doctor", f"run{number}")
        self.run.nodes.mkdir(parents=True)
        schema.write(self.run.request, Request(0, "glance", self.manifest.run))
        self.agent, self.mirror = Node(self.run, number, nodes, answer), Mirror(self.run)

    def dial(self, connection: Connection) -> None:
        self.connection, self.dialer = connection, Dialer(self.run, self.manifest, self.mirror, connection, sys.exit)


def main() -> None:
    count, stall = int(sys.argv[1]), Path(sys.argv[2])
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    link = settings.take({**os.environ, settings.SECRET_VARIABLE: SECRET})
    assert link is not None
    context, keys = sockets.Context(), sockets.Keys.of(link.secret)
    context.set(zmq.MAX_SOCKETS, 8 * count)
    histories = {role: calls_of(role, count * RANKS) for role in ("culprit", "neighbour", "other")}
    launchers = [
        Launcher(stall.with_name("others") / str(number), number, count, snapshot(number, count * RANKS, histories))
        for number in range(count)
    ]
    for launcher in launchers:
        launcher.dial(Connection(context, link.address, keys))
        launcher.agent.step(time.monotonic(), 0.0)
        launcher.agent.beat_at -= random.random() * pace(count, False).beat  # Agents start at different moments.
    is_ready, stalled_at = False, 0.0
    while not all(launcher.agent.closed and not launcher.connection.is_waiting for launcher in launchers):
        began = time.monotonic()
        stalled_at = stalled_at or began * stall.exists()
        for launcher in launchers:
            if not launcher.agent.closed:
                launcher.agent.step(now := time.monotonic(), now - stalled_at if stalled_at else 0.0)
            try:
                launcher.dialer.step()
            except Broken:
                launcher.connection.close()
                launcher.dial(Connection(context, link.address, keys))
        if not is_ready and (is_ready := all(launcher.connection.has_answered for launcher in launchers)):
            print("ready", flush=True)
        time.sleep(max(0.0, began + ROUND - time.monotonic()))
    os._exit(0)


if __name__ == "__main__":
    main()
