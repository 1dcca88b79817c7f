"""Usage: simulated_nodes.py NODES STALL_FILE. Simulates a job's node agents, under a real launcher.

Each simulated agent writes heartbeats and reads requests as often as a real one, and answers with a snapshot of 8 ranks
on NCCL. Once STALL_FILE exists, one rank stops before a tensor-parallel all_reduce and calls a barrier on the world
instead. The snapshots are made in advance, since real agents make theirs in parallel on their own machines.
"""

import functools
import heapq
import json
import os
import random
import sys
import time
from pathlib import Path
from typing import Any

from nccl_doctor.node import rundir_paths
from nccl_doctor.node.agent import heartbeat, history
from nccl_doctor.node.agent.history import RawCall
from nccl_doctor.node.probe.layout import RING_SLOTS

RANKS = 8
CULPRIT = 4099
RUN_AHEAD = 12
STEPS = 777_777
WORLD, TENSOR, DATA = 1, 2, 3
REQUEST = b'"request":0,'
FRAMES = [["/work/train.py", line, "train", "user", f"call_{line}()", [10]] for line in range(11, 16)]
SIGNATURES: dict[int, dict[str, Any]] = {
    1: {"name": "all_reduce", "group": TENSOR, "backend": "nccl", "dtype": "bfloat16", "shape": [4096]},
    2: {"name": "all_reduce", "group": DATA, "backend": "nccl", "dtype": "float32", "shape": [4096]},
    3: {"name": "barrier", "group": WORLD, "backend": "nccl", "dtype": "uint8", "shape": [1]},
}
STEP = (1, 1, 1, 2)


def calls_of(role: str, size: int) -> tuple[list[RawCall], list[dict[str, Any]]]:
    """A full buffer of calls, shortened as an agent would.

    Calls finish up to the first that needs the culprit's node.
    """
    stop = RING_SLOTS - RUN_AHEAD - (RING_SLOTS - RUN_AHEAD) % len(STEP)
    stuck = stop + (0 if role in ("culprit", "neighbour") else len(STEP) - 1)
    plan = [STEP[at % len(STEP)] for at in range(stop if role == "culprit" else RING_SLOTS)]
    if role == "culprit":
        plan.append(3)  # The barrier.
    counts, completed, calls = dict.fromkeys(SIGNATURES, 0), dict.fromkeys(SIGNATURES, -1), []
    for at, signature in enumerate(plan):
        seq = counts[signature] = counts[signature] + 1
        completed[signature] = seq if at < stuck else completed[signature]
        path, when = 5 if signature == 3 else at % len(STEP) + 1, 1000.123456789 + at / 7
        fields = (at + 1, seq, seq, 4096, 0, 0, at + 2, at // len(STEP), when, when, signature, path, 0, 0)
        calls.append(RawCall(*fields, "unknown", "asked"))
    counters = [
        {"group": SIGNATURES[n]["group"], "backend": "nccl", "enqueued": counts[n] or -1, "completed": completed[n]}
        for n in SIGNATURES
    ]
    return history.shortened(calls, history.depth(size), SIGNATURES, counters), counters


def snapshot(node: int, size: int, histories: dict[str, Any]) -> bytes:
    processes = []
    for rank in range(node * RANKS, (node + 1) * RANKS):
        role = "culprit" if rank == CULPRIT % size else "neighbour" if node == CULPRIT % size // RANKS else "other"
        calls, counters = histories[role]
        members = {
            WORLD: (None, size, 0),
            TENSOR: ([node * RANKS], RANKS, 1),
            DATA: ([rank % RANKS], size // RANKS, RANKS),
        }
        names = {WORLD: 0, TENSOR: 1 + node, DATA: 1 + size // RANKS + rank % RANKS}
        groups = [
            {"number": n, "name": str(names[n]), "generation": 1, "ranks": ranks, "size": count, "stride": stride}
            | {"desc": "world" if n == WORLD else None, "eager": False, "timeout": 600.0, "path": 0}
            for n, (ranks, count, stride) in members.items()
        ]
        sample = {"state": "R", "cpu": 0.0, "calls": calls[-1].position, "stacks": [{"thread": 0, "frames": [3]}]}
        processes.append(
            {"pid": 100 + rank % RANKS, "parent": 99, "started": 1.0, "groups": groups, "signatures": SIGNATURES}
            | {"join": {"rank": rank, "size": size, "address": "node0:29500"}, "quiet": {0: 4.0}, "calls": calls}
            | {"paths": {n + 1: [n] for n in range(len(FRAMES))}, "shortened": True, "counters": counters}
            | {"counted_calls": calls[-1].position, "samples": [sample | {"time": t} for t in (2000.0, 2001.0)]}
        )
    found = {"request": 0, "host": f"node{node}", "frames": FRAMES, "processes": processes}
    return json.dumps(found, separators=(",", ":")).encode()


class Node:
    def __init__(self, run: rundir_paths.RunDir, number: int, nodes: int, answer: bytes) -> None:
        self.run, self.number, self.nodes, self.answer = run, number, nodes, answer
        self.files = run.claim_node(f"node{number}")
        self.beats = self.steps = self.answered = self.asked = self.operations = 0
        self.beat_at = self.polled_at = self.answer_at = 0.0
        self.closed = False

    def step(self, now: float, quiet: float) -> float:
        """Does what is due, and gives the time of its next step."""
        pace = rundir_paths.pace(self.nodes, quiet >= heartbeat.ALERT_AFTER)
        if self.asked > self.answered and now >= self.answer_at:
            rundir_paths.replace(self.files.snapshot, self.answer.replace(REQUEST, b'"request":%d,' % self.asked, 1))
            self.answered, self.beat_at = self.asked, 0.0
        if now - self.polled_at >= pace.poll and self.asked == self.answered:
            self.polled_at = now
            self.operations += 1
            request = json.loads(self.run.request.read_bytes())
            if request["number"] > self.answered:
                self.closed = request["action"] in ("close", "kill")
                self.asked, self.answer_at = request["number"], now + rundir_paths.SAMPLE_GAP + 0.5
                self.answered, self.beat_at = (self.asked, 0.0) if self.closed else (self.answered, self.beat_at)
        if now - self.beat_at >= pace.beat:
            self.beat_at = now
            self.beat(quiet)
        return now + 0.4

    @functools.cached_property
    def timing(self) -> str:
        """Three windows of a healthy job, which differ a little from rank to rank."""
        ranks = range(self.number * RANKS, (self.number + 1) * RANKS)

        def window(rank: int, steps: int) -> list[Any]:
            shares = {
                "loader": 0.02,
                "backward": 0.2 + rank % 7 / 1000,
                "forward": 0.11,
                "optimizer": 0.04,
                "code": 0.03,
            }
            spots = [[activity, line, share, False] for line, (activity, share) in enumerate(shares.items())]
            times = [STEPS - steps, STEPS, 1.000123, 1.000045, [1.000123] * 3]
            return [*times, [0.402] * 3, 0.011, 0.598, shares, spots, None, [0, 0]]

        found = [[rank, "1/1", 1, [], True, [1.0, 0.4], "", [window(rank, n) for n in (18, 54, 216)]] for rank in ranks]
        return json.dumps({"ranks": found, "lines": [frame[:3] for frame in FRAMES]}, separators=(",", ":"))

    def beat(self, quiet: float) -> None:
        self.beats += 1
        self.steps += 0 if quiet else 15
        self.operations += 2  # A write and a rename.
        ranks = range(self.number * RANKS, (self.number + 1) * RANKS)
        # Even in a healthy job, ranks are between two calls at most heartbeats.
        mark, seconds = (0, quiet) if quiet else (self.beats, 0.5)
        beat = {
            "beat": self.beats, "answered": self.answered, "ranks": RANKS, "alive": RANKS, "probed": RANKS + 1,
            "quiet": [{"process": f"{rank}-1", "thread": 0, "mark": mark, "quiet": seconds} for rank in ranks],
            "timeout": 600.0, "host": f"node{self.number}", "members": list(ranks), "size": self.nodes * RANKS,
            "under_way": True, "closed": self.closed,
            "timing": self.timing.replace(str(STEPS), str(STEPS + self.steps)),
        }  # fmt: skip
        rundir_paths.replace(self.files.heartbeat, json.dumps(beat).encode())


def main() -> None:
    count, stall = int(sys.argv[1]), Path(sys.argv[2])
    run = rundir_paths.RunDir(Path(os.environ["PYTHONPATH"].split(os.pathsep)[0]).parent)
    histories = {role: calls_of(role, count * RANKS) for role in ("culprit", "neighbour", "other")}
    answers = [snapshot(number, count * RANKS, histories) for number in range(count)]
    nodes = [Node(run, number, count, answer) for number, answer in enumerate(answers)]
    began, usual = time.monotonic(), rundir_paths.pace(count, False)
    for node in nodes:  # Agents start at different moments.
        node.step(began, 0.0)
        node.polled_at, node.beat_at = began - random.random() * usual.poll, began - random.random() * usual.beat
        node.operations = 0
    queue = sorted((began + random.random() * 0.4, number) for number in range(count))
    print("ready", flush=True)
    stalled_at = checked_at = 0.0
    while queue:
        due, number = heapq.heappop(queue)
        now = time.monotonic()
        if due > now:
            time.sleep(due - now + 0.01)
        if not stalled_at and now - checked_at > 0.05:
            checked_at, stalled_at = now, now * stall.exists()
            if stalled_at:
                print(sum(node.operations for node in nodes) / count / (now - began) * 60, flush=True)
        following = nodes[number].step(now, now - stalled_at if stalled_at else 0.0)
        if not nodes[number].closed:
            heapq.heappush(queue, (following, number))


if __name__ == "__main__":
    main()
