"""NCCL_DOCTOR_LINK between nodes that share no run directory."""

import json

import psutil

from tests.support.harness import SCENARIOS, analyze, wait_for, write_script
from tests.system.cluster.lab import KILL, ONE_PER_NODE, SOON, gist, read_verdict, torchrun

NODES = ("node1", "node2")
LINK = {"NCCL_DOCTOR_LINK": "node1:29600", "NCCL_DOCTOR_SECRET": "0f1e2d3c4b5a69788796a5b4c3d2e1f0"}
OWN = ["nccl-doctor", "run", "--run-dir", "/tmp/own"]
STALLS_ON_REQUEST = """
    rank, _ = start()
    for step in range(10**9):
        dist.all_reduce(torch.ones(1))
        step == 3 and print("training", flush=True)
        time.sleep(1000 if os.path.exists(f"stall-{rank}") else 0.05)
"""


def own(lab, node):
    return lab.private_tmp(node) / "own"


def start(lab, *flags, link=LINK):
    """The job uses the second network, so that `cut` cuts only the link."""
    lab.do("add-network")
    script = write_script(lab.shared, STALLS_ON_REQUEST)
    job = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "10.77.1.11", "GLOO_SOCKET_IFNAME": "eth1"}
    return [
        lab.start(*OWN, *flags, "--", "python", script, on=node, env=link | job | {"RANK": str(rank)})
        for rank, node in enumerate(NODES)
    ]


def until_pooled(lab, leader):
    beat = own(lab, "node1") / "nodes" / "node2" / "heartbeat.json"
    leader.until(lambda: beat.exists() and json.loads(beat.read_text())["under_way"])


def test_under_srun_rank_0s_node_gives_the_whole_verdict_and_ends_the_job_everywhere(lab):
    flags = [*KILL, "--on-verdict", "hostname >> hooks"]
    run = lab.start(*ONE_PER_NODE, *OWN, *flags, "--", *torchrun(SCENARIOS / "different_op.py"), env=LINK)
    assert run.wait() == 124, run.output
    verdict = read_verdict(own(lab, "node1"))
    assert gist(verdict) == ("collective-mismatch", [3], [], ["node2"])
    assert (run.output.count("Verdict  "), (lab.shared / "hooks").read_text()) == (1, "node1\n")
    for nodes in (NODES[:1], NODES):
        assert json.loads(analyze(*(own(lab, node) for node in nodes), "--json").stdout) == verdict
    lab.wait_until_idle()


def test_a_node_whose_link_is_cut_as_the_job_stalls_is_not_blamed_and_is_heard_again(lab):
    first, second = start(lab, *SOON)
    until_pooled(lab, first)
    listening = lab.do("on", "node1", "ss", "--no-header", "-ltn", "sport = 29600")
    assert [line.split()[3] for line in listening.splitlines()] == ["10.77.0.11:29600"]
    lab.do("cut")
    (lab.shared / "stall-1").touch()
    verdict = first.until(lambda: read_verdict(own(lab, "node1")))
    assert (gist(verdict), verdict["cause"]) == (("inconclusive", [], [], []), "unknown")
    assert "link from node2" in verdict["why"]
    assert gist(json.loads(analyze(own(lab, "node1"), "--json").stdout)) == gist(verdict)
    second.until_said("the link at node1:29600 is lost")
    second.until_said("nccl-doctor: evidence")
    expected = ("missing-rank", [1], [], ["node2"])
    assert gist(json.loads(analyze(first.log, second.log, "--json").stdout)) == expected
    lab.do("heal")
    first.until(lambda: gist(read_verdict(own(lab, "node1"))) == expected)
    second.until_said("the link at node1:29600 is up")


def test_a_name_may_resolve_late_and_with_the_leader_killed_the_other_node_acts_alone(lab):
    first, second = start(lab, *SOON, *KILL, link=LINK | {"NCCL_DOCTOR_LINK": "train-0:29600"})
    for run in (first, second):
        run.until_said("the name train-0 does not resolve")
    lab.add_name("train-0", "10.77.0.11")
    until_pooled(lab, first)
    (leader,) = psutil.Process(first.process.pid).children()  # The parent is nsenter.
    leader.kill()
    second.until_said("the link at train-0:29600 is lost")
    wait_for(lambda: json.loads((own(lab, "node2") / "request.json").read_text())["leader"] == "node2")
    assert (read_verdict(own(lab, "node2")), "Error" in first.output + second.output) == (None, False)
    (lab.shared / "stall-0").touch()
    assert second.wait() == 124, second.output
    assert gist(read_verdict(own(lab, "node2"))) == ("inconclusive", [], [], [])
    assert "nccl-doctor: evidence" in second.output
