"""A launcher on each node, with and without a directory that they share."""

import json
import signal

import pytest

from tests.support.harness import SCENARIOS, analyze, wait_for, write_script
from tests.system.cluster.lab import (
    KILL,
    ONE_PER_NODE,
    SOON,
    TRAINS,
    TWO_BY_TWO,
    gist,
    read_verdict,
    sources,
    static_torchrun,
    torchrun,
)

MISMATCH = SCENARIOS / "different_op.py"
NODES = ("node1", "node2")


def on_each_node(lab, script, *flags, ranks=2, prefix=()):
    return [
        lab.start(*prefix, "nccl-doctor", "run", *flags, "--", *static_torchrun(script, number, ranks), on=node)
        for number, node in enumerate(NODES)
    ]


def only_run(lab):
    (run,) = (lab.shared / "nccl-doctor-runs").iterdir()
    return run


def test_the_launcher_on_rank_0s_node_gives_the_one_verdict(lab):
    first, second = on_each_node(lab, MISMATCH, *KILL, "--on-verdict", "hostname >> hooks")
    assert (first.wait(), second.wait()) == (124, 124), first.output + second.output
    assert gist(read_verdict(only_run(lab))) == ("collective-mismatch", [3], [], ["node2"])
    assert ("Verdict" in first.output, "Verdict" in second.output) == (True, False)
    assert (lab.shared / "hooks").read_text() == "node1\n"
    lab.wait_until_idle()


@pytest.mark.parametrize(
    "command",
    [
        [*ONE_PER_NODE, "nccl-doctor", "run", *KILL, "--", *torchrun(MISMATCH)],
        [*TWO_BY_TWO, "nccl-doctor", "run", *KILL, "--", "python", MISMATCH],
    ],
    ids=["around torchrun", "around each rank"],
)
def test_srun_may_start_the_launchers(lab, command):
    run = lab.start(*command)
    assert run.wait() == 124, run.output
    assert only_run(lab).name == "slurm-1.0"
    assert gist(read_verdict(only_run(lab))) == ("collective-mismatch", [3], [], ["node2"])
    assert run.output.count("Verdict  ") == 1
    lab.wait_until_idle()


def test_a_healthy_job_is_healthy_and_a_second_run_keeps_the_first(lab):
    script = write_script(lab.shared, "start()\nfinish()")
    for _ in range(2):
        runs = on_each_node(lab, script, ranks=1)
        assert [run.wait() for run in runs] == [0, 0]
        assert "nccl-doctor" not in runs[0].output + runs[1].output
    assert [read_verdict(run)["kind"] for run in (only_run(lab), only_run(lab) / "earlier" / "1")] == ["healthy"] * 2
    assert sorted(path.name for path in (only_run(lab) / "nodes").iterdir()) == list(NODES)
    lab.wait_until_idle()


def test_a_crash_on_the_second_node_is_named_by_the_first(lab):
    body = """
        rank, _ = start()
        dist.barrier()
        dist.barrier() if rank == 0 else {}["mine"]
    """
    first, second = on_each_node(lab, write_script(lab.shared, body), ranks=1)
    assert (first.wait(), second.wait()) == (1, 1)
    assert gist(read_verdict(only_run(lab))) == ("rank-died", [1], [], ["node2"])
    assert "Crash: rank 1" in first.output
    assert "verdict.json" in second.output


def test_two_nodes_with_one_node_rank(lab):
    command = static_torchrun(write_script(lab.shared, "start()"), 0, ranks=1)
    runs = [lab.doctor([*SOON, *KILL], *command, on=node) for node in NODES]
    assert [run.wait() for run in runs] == [124, 124]
    assert gist(lab.verdict) == ("rendezvous", [], [], [])
    assert "2 of them have --node-rank 0" in lab.verdict["why"]


def test_another_launcher_takes_over_when_rank_0s_node_freezes(lab):
    first, second = on_each_node(lab, write_script(lab.shared, TRAINS), *SOON, *KILL, ranks=1)
    first.until_said("training")
    wait_for(lambda: json.loads((only_run(lab) / "nodes" / "node1" / "heartbeat.json").read_text())["under_way"])
    lab.do("freeze", "node1")
    assert second.wait() == 124, second.output
    assert gist(read_verdict(only_run(lab))) == ("rank-frozen", [0], [], ["node1"])
    lab.do("thaw", "node1")
    first.process.send_signal(signal.SIGCONT)  # nsenter stops when its child does.
    assert first.wait() == 124
    assert gist(read_verdict(only_run(lab))) == ("rank-frozen", [0], [], ["node1"])


@pytest.mark.parametrize(
    ("scenario", "kind", "culprit", "line"),
    [
        ("different_op", "collective-mismatch", 3, "dist.broadcast(value, src=0)"),
        ("mesh_stall", "missing-rank", 3, "time.sleep(3600)"),
        ("early_exit", "rank-died", 3, "sys.exit(0)"),
    ],
)
def test_without_a_shared_directory_the_nodes_evidence_adds_up(lab, scenario, kind, culprit, line):
    # As the first process of a container: in a namespace of pids that ends with it.
    container = ["unshare", "--pid", "--fork", "--mount-proc"]
    runs = on_each_node(lab, SCENARIOS / f"{scenario}.py", "--run-dir", "/tmp/own", *SOON, *KILL, prefix=container)
    assert all(run.wait() for run in runs)
    directories = [lab.private_tmp(node) / "own" for node in NODES]
    assert [set(read_verdict(directory)["culprits"]) <= {culprit} for directory in directories] == [True, True]
    assert read_verdict(directories[0])["culprits"] == []
    assert set(read_verdict(directories[0])["suspects"]) <= {0, 1}
    mixed = lab.shared / "kubectl.log"
    lines = [[f"[pod/job-{at}/main] {line}\n" for line in run.output.splitlines()] for at, run in enumerate(runs)]
    mixed.write_text("".join(line for _, line in sorted([*enumerate(lines[0]), *enumerate(lines[1])])))
    for paths in (directories, [run.log for run in runs], [mixed], [directories[0], runs[1].log]):
        verdict = json.loads(analyze(*paths, "--json").stdout)
        assert gist(verdict) == (kind, [culprit], [], ["node2"]), paths
        assert (line in sources(verdict), verdict["attempts"]) == (True, [])
