"""Jobs of a trainer's world and an inference world, each with the verdict that it must get on gloo and on NCCL.

Processes 0 and 1 are world 1, the trainer's. The others are world 2. A rank is given as (world, rank).
"""

import textwrap
from typing import NamedTuple

from tests.support.harness import write_script

FLAGS = ("--stall-after", "4", "--kill-after", "0")
START = """
import datetime, multiprocessing.connection as pipes, socket
from torch.distributed import distributed_c10d as c10d
process, processes = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
trains = process < 2
size = 2 if trains else processes - 2
file = f"file://{os.getcwd()}/world-{trains}"
while not trains and not os.path.exists("trainer-started"):  # Worlds are numbered in the order of their starts.
    time.sleep(0.01)
rank, device = start(init_method=file, rank=process if trains else process - 2, world_size=size)
open("trainer-started", "w").close()
x, own = torch.ones(4, device=device), torch.ones(4, device=device)
def meet(number, size, prefix="sync"):
    store, timeout = dist.PrefixStore(prefix, dist.FileStore("meeting", -1)), datetime.timedelta(minutes=5)
    backend = dist.Backend(dist.get_backend())
    dist.group.WORLD.bound_device_id = None
    group, _ = c10d._new_process_group_helper(size, number, [], backend, store, group_name=prefix, timeout=timeout)
    c10d._world.pg_group_ranks[group] = {member: member for member in range(size)}
    return group
def meet_all():
    return None if process == 1 else meet(max(process - 1, 0), processes - 1)
def step(sync):
    if sync:
        dist.broadcast(x, 0, group=sync)
    dist.all_reduce(own)
    own.sum().item()
"""


class Case(NamedTuple):
    body: str
    rule: str
    culprits: tuple[tuple[int, int], ...] = ()
    suspects: tuple[tuple[int, int], ...] = ()
    says: str = ""
    processes: int = 4
    on_nccl: bool = False

    def script(self, directory):
        return script(directory, self.body)

    def check(self, run):
        status, verdict = run.wait(), run.verdict
        found = verdict["findings"][0]["rule"], named(verdict, "culprits"), named(verdict, "suspects")
        assert found == (self.rule, list(self.culprits), list(self.suspects)), run.stderr
        assert verdict["culprits"] == sorted({rank for _, rank in self.culprits})
        assert self.says in " ".join(verdict[field] for field in ("summary", "why", "fix")), run.stderr
        shown = [(row["world"], rank) for row in verdict["positions"] for rank in row["ranks"]]
        assert sorted(shown) == [(1, 0), (1, 1), *((2, rank) for rank in range(self.processes - 2))]
        assert (status != 0, run.processes()) == (True, [])


def script(directory, body):
    return write_script(directory, START + textwrap.dedent(body))


def named(verdict, role):
    return sorted({(finding["world"], rank) for finding in verdict["findings"] for rank in finding[role]})


CASES = {
    "the engine waits for a trainer that waits for its own peer": Case(
        """
        sync = meet_all()
        for at in range(6):
            if (process, at) == (1, 3):
                time.sleep(999)
            step(sync)
        """,
        "missing-rank",
        culprits=((1, 1),),
        on_nccl=True,
    ),
    "a cycle runs through both worlds": Case(
        """
        sync = meet_all()
        for at in range(9):
            if (process, at) == (3, 7):
                dist.all_reduce(own)
                own.sum().item()
            if sync:
                dist.all_reduce(x, group=sync)
            step(None)
        """,
        "deadlock-cycle",
        culprits=((2, 1),),
        says="on world 2",
        processes=5,
        on_nccl=True,
    ),
    "an engine's many ranks do not outvote the trainer": Case(
        """
        sync = meet_all()
        if process == 0:
            dist.broadcast(x, 0, group=sync)
            dist.broadcast(x, 0, group=sync)
        elif sync:
            dist.all_reduce(x, group=sync)
        step(None)
        time.sleep(999)
        """,
        "mismatched-call",
        suspects=((1, 0), (2, 0), (2, 1), (2, 2)),
        processes=5,
    ),
    "groups at one store are told apart by their prefixes": Case(
        """
        groups = [meet(int(not trains), 2, f"engine{engine}") for engine in (0, 1) if process in (0, engine + 2)]
        for at in range(6):
            if (process, at) == (3, 3):
                time.sleep(999)
            for group in groups:
                dist.send(x, 1, group=group) if trains else dist.recv(x, 0, group=group)
            step(None)
        """,
        "missing-rank",
        culprits=((2, 1),),
    ),
    "a backend made directly spans both worlds": Case(
        """
        gloo = dist.ProcessGroupGloo(dist.FileStore("meeting", 4), 3 - process, 4)
        for at in range(6):
            if (process, at) == (2, 3):
                time.sleep(999)
            gloo.allreduce([torch.ones(4)]).wait()
            step(None)
        """,
        "missing-rank",
        culprits=((2, 0),),
        says="across worlds 1-2",
    ),
    "an engine's rank raises": Case(
        """
        sync = meet_all()
        for at in range(6):
            assert (process, at) != (3, 3), "no cache"
            step(sync)
        """,
        "rank-died",
        culprits=((2, 1),),
        says="AssertionError (no cache)",
        on_nccl=True,
    ),
    "an engine's rank never comes to make the group": Case(
        """
        step(None)
        if process == 3:
            time.sleep(999)
        step(meet_all())
        """,
        "missing-rank",
        suspects=((1, 0), (2, 0), (2, 1)),
    ),
    "the trainer waits on a pipe for an engine that is deadlocked": Case(
        """
        step(None)
        if process == 0:
            ours, theirs = pipes.Pipe()
            ours.recv()
        for at in range(6):
            dist.barrier() if (process, at) == (3, 3) else step(None)
        """,
        "mismatched-call",
        culprits=((2, 1),),
        suspects=((1, 0),),
        processes=5,
    ),
    "a trainer sends its weights to a server that it has not asked to receive them": Case(
        """
        sync = meet_all()
        for number in range(5):
            if process == 2 and number == 4:
                socket.create_server(("127.0.0.1", 0)).accept()
            if not trains:
                dist.broadcast(own, 0)
            step(sync)
        """,
        "missing-rank",
        suspects=((1, 0), (2, 0)),
    ),
    "a server whose other rank waits for its next command is no suspect": Case(
        """
        step(None)
        if process == 2:
            socket.create_server(("127.0.0.1", 0)).accept()
        if not trains:
            dist.broadcast(own, 0)
        for _ in range(40):  # Twice the stall threshold.
            time.sleep(0.2)
            step(None)
        if process == 1:
            time.sleep(3600)
        step(None)
        """,
        "missing-rank",
        culprits=((1, 1),),
    ),
    "an idle engine is no suspect": Case(
        """
        step(None)
        if not trains:
            socket.create_server(("127.0.0.1", 0)).accept()
        if process == 1:
            ours, theirs = pipes.Pipe()
            torch.ones(1, requires_grad=True).sum().backward()
            ours.recv()
        step(None)
        """,
        "missing-rank",
        culprits=((1, 1),),
    ),
}
