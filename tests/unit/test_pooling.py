"""The parts of NCCL_DOCTOR_LINK, with a real listener on loopback and no job."""

import json
import socket
import sys
import threading
from contextlib import closing
from types import SimpleNamespace

import msgspec
import pytest
import zmq
from msgspec.structs import replace

from nccl_doctor.errors import DoctorError
from nccl_doctor.launch import cluster
from nccl_doctor.launch.leader_lease import LeaderLease
from nccl_doctor.launch.pooling import answers, collector, messages, mirror, settings, sockets
from nccl_doctor.launch.pooling.connection import Broken, Connection
from nccl_doctor.launch.pooling.link_process import loopback_warning
from nccl_doctor.launch.pooling.listener import Listener
from nccl_doctor.launch.pooling.messages import Evidence, NodeUpdate, Update
from nccl_doctor.launch.pooling.settings import Address, Settings
from nccl_doctor.launch.pooling.trial import try_link
from nccl_doctor.node.rundir_paths import RunDir
from nccl_doctor.rundir import schema
from nccl_doctor.rundir.schema import FORMAT, Heartbeat, Manifest, Request, Snapshot
from tests.support.harness import wait_for

SECRET = "0123456789abcdef"
GOOD = {"NCCL_DOCTOR_LINK": "train-0.train:29600", "NCCL_DOCTOR_SECRET": SECRET}
KEYS, OTHER_KEYS = sockets.Keys.of(SECRET.encode()), sockets.Keys.of(b"the secret of another job")
BEAT = Heartbeat(1, 0, 1, 1, [], None, host="b")
NODE = NodeUpdate("b", BEAT)


def directory(path, id, job=""):
    run = RunDir(path / id)
    run.nodes.mkdir(parents=True)
    schema.write(run.manifest, Manifest(FORMAT, "nccl-doctor", id, job))
    schema.write(run.request, Request(0, "glance", id))
    return run


def snapshot(request):
    return msgspec.json.encode(Snapshot("b", [], [], request=request))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"NCCL_DOCTOR_LINK": ""}, "NCCL_DOCTOR_LINK is not. Set it"),
        ({"NCCL_DOCTOR_SECRET": ""}, "NCCL_DOCTOR_SECRET is not"),
        ({"NCCL_DOCTOR_SECRET": SECRET[1:]}, "at least 16 characters"),
        *(
            ({"NCCL_DOCTOR_LINK": text}, "not of the form HOST:PORT")
            for text in ("host", ":1", "host:", "host:http", "*:1", "tcp://host:1", "::1:1", "a;b:1", "a..b:1", SECRET)
        ),
        ({"NCCL_DOCTOR_LINK": "host:65536"}, "from 1 to 65535"),
        ({"NCCL_DOCTOR_LINK": "host:0"}, "from 1 to 65535"),
        ({"NCCL_DOCTOR_LINK": "0.0.0.0:1"}, "names no host"),
        ({"NCCL_DOCTOR_LINK": "[::]:1"}, "names no host"),
        ({"NCCL_DOCTOR_LINK": "host:29500"}, "rendezvous may need port 29500"),
        ({"PET_RDZV_ENDPOINT": "host:29600"}, "rendezvous may need port 29600"),
    ],
)
def test_bad_settings_are_named_and_the_secret_is_removed_all_the_same(change, said):
    environment = GOOD | change
    with pytest.raises(DoctorError, match=said) as raised:
        settings.take(environment)
    assert ("NCCL_DOCTOR_SECRET" in environment, SECRET[1:] in str(raised.value)) == (False, False)


def test_good_settings():
    assert settings.take({}) is None
    found = settings.take(GOOD | {"NCCL_DOCTOR_LINK": "[::1]:7", "NCCL_DOCTOR_SECRET": f"{SECRET}\n"})
    assert (found, SECRET in repr(found)) == (Settings(Address("::1", 7), SECRET.encode()), False)


def test_without_pyzmq_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "zmq", None)
    with pytest.raises(DoctorError, match=r"pip install 'nccl-doctor\[link\]'"):
        settings.take(dict(GOOD))


@pytest.mark.parametrize(
    ("command", "environment", "may_listen"),
    [
        ("./start.sh", {}, True),
        *(
            ("./start.sh", {name: value}, value == "0")
            for name in ("NODE_RANK", "PET_NODE_RANK", "RANK", "JOB_COMPLETION_INDEX", "SLURM_NODEID", "SLURM_PROCID")
            for value in "01"
        ),
        ("torchrun --node_rank=0 train.py", {"JOB_COMPLETION_INDEX": "1"}, True),
        ("accelerate launch --machine_rank 1 train.py", {"SLURM_NODEID": "0"}, False),
        ("torchrun --node-rank $INDEX train.py", {"JOB_COMPLETION_INDEX": "2"}, False),
    ],
)
def test_who_may_listen(command, environment, may_listen):
    assert settings.take(GOOD | environment, ["sh", "-c", command]).may_listen is may_listen


@pytest.mark.parametrize(
    ("command", "peer"), [("./start.sh", True), ("torchrun train.py", False), ("srun python train.py", False)]
)
def test_with_the_link_a_launcher_has_peers_unless_it_starts_the_whole_job(command, peer):
    assert cluster.identify(command.split(), {}, linked=True).peer is peer


def test_a_host_name_that_means_loopback_is_pointed_out():
    resolved = [Address("127.0.1.1", 1)]
    assert "no other node can reach" in loopback_warning(Address("gpu-a01", 1), resolved)
    assert loopback_warning(Address("localhost", 1), resolved) == loopback_warning(resolved[0], resolved) == ""


@pytest.fixture
def leader(tmp_path):
    run, stop = directory(tmp_path, "leader", "slurm-1"), threading.Event()
    with sockets.Context() as context:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = Address(*free.getsockname())
        with closing(sockets.Server(context, address, KEYS)) as server:
            thread = threading.Thread(target=Listener(server, collector.Collector(run)).serve, args=[stop.is_set])
            thread.start()
            yield SimpleNamespace(run=run, address=address, context=context)
            stop.set()
            thread.join()


def exchange(leader, update, keys=KEYS):
    with closing(Connection(leader.context, leader.address, keys)) as connection:
        connection.send(update)
        return wait_for(connection.receive)


def stored(leader):
    return sorted(str(path.relative_to(leader.run.nodes)) for path in leader.run.nodes.glob("*/*"))


def test_a_nodes_files_are_stored_privately_and_two_nodes_of_one_name_are_kept_apart(leader):
    evidence = Evidence(snapshot(1), snapshot(0), b"import os\nb:1:1 [0] NCCL WARN a link\n")
    assert exchange(leader, Update("one", node=replace(NODE, evidence=evidence))).request.run == "leader"
    assert stored(leader) == ["b/deaths.json", "b/heartbeat.json", "b/nccl-warnings.log", "b/origin", "b/snapshot.json"]
    assert (leader.run.nodes / "b" / "nccl-warnings.log").read_text() == "b:1:1 [0] NCCL WARN a link\n"
    assert {path.stat().st_mode & 0o077 for path in leader.run.nodes.rglob("*")} == {0}
    exchange(leader, Update("one", node=replace(NODE, evidence=Evidence())))
    exchange(leader, Update("two", node=NODE))
    assert stored(leader) == ["b+2/heartbeat.json", "b+2/origin", "b/heartbeat.json", "b/origin", "b/snapshot.json"]


@pytest.mark.parametrize("keys", [OTHER_KEYS, KEYS._replace(dialer=OTHER_KEYS.dialer)], ids=["secret", "own key"])
def test_a_peer_with_other_keys_is_told_nothing_and_stores_nothing(leader, keys):
    with pytest.raises(Broken, match="NCCL_DOCTOR_SECRET differs"):
        exchange(leader, Update("one", node=NODE), keys)
    assert stored(leader) == []


def test_a_peer_that_does_not_encrypt_is_dropped(leader):
    with leader.context.socket(zmq.DEALER) as plain, plain.get_monitor_socket(zmq.EVENT_DISCONNECTED) as events:
        plain.linger = 0
        plain.connect(f"tcp://{leader.address}")
        plain.send(messages.encode(Update("one", node=NODE)))
        wait_for(lambda: events.poll(0))
        plain.disable_monitor()
        assert (plain.poll(0), stored(leader)) == (0, [])


@pytest.mark.parametrize(
    ("update", "said"),
    [
        (Update("one", "slurm-2", NODE), "watches the job slurm-1, and this is slurm-2"),
        (Update("one", node=NODE, format=FORMAT + 1), "Install the same nccl-doctor"),
        *((Update("one", node=replace(NODE, name=name)), "cannot read") for name in ("../probe", "..", "b\n", "")),
        (Update("one", node=replace(NODE, evidence=Evidence(b"import os"))), "cannot read this node's snapshot"),
        (Update("one", node=replace(NODE, evidence=Evidence(warnings=bytes(2 << 20)))), "cannot read"),
        ("not an update", "cannot read"),
    ],
)
def test_an_unwelcome_update_is_refused_and_the_listener_goes_on(leader, update, said):
    with pytest.raises(Broken, match=said):
        exchange(leader, update)
    assert set(stored(leader)) <= {"b/origin"}
    assert exchange(leader, Update("one")).acknowledges


def test_a_message_above_the_limit_ends_its_connection(leader):
    with pytest.raises(Broken):
        exchange(leader, Update("one", node=replace(NODE, evidence=Evidence(bytes(messages.MAX_MESSAGE)))))
    assert (stored(leader), exchange(leader, Update("one")).acknowledges) == ([], True)


def test_the_number_of_nodes_is_bounded(leader, monkeypatch):
    monkeypatch.setattr(collector, "MAX_NODES", 1)
    exchange(leader, Update("one", node=NODE))
    with pytest.raises(Broken, match="already has 1 nodes"):
        exchange(leader, Update("two", node=NODE))


def test_evidence_that_comes_after_the_run_was_closed_is_left_out(tmp_path):
    run = directory(tmp_path, "leader")
    schema.write(run.request, Request(3, "kill", "leader"))
    collector.Collector(run).accept(Update("one", node=replace(NODE, evidence=Evidence(snapshot(2)))))
    assert sorted(path.name for path in run.nodes.glob("b/*")) == ["heartbeat.json", "origin"]


@pytest.mark.parametrize(
    ("secret", "node_rank", "works", "said"),
    [
        (SECRET, 1, True, "has the same secret"),
        (SECRET.upper(), 1, False, "NCCL_DOCTOR_SECRET differs"),
        (SECRET.upper(), 0, False, "in use by another program or job"),
    ],
)
def test_check_tries_the_listener(leader, secret, node_rank, works, said):
    found, text = try_link(Settings(leader.address, secret.encode(), node_rank))
    assert (found, said in text, stored(leader)) == (works, True, [])


@pytest.fixture
def follower(tmp_path):
    run = directory(tmp_path, "follower")
    node, copy = run.claim_node("b"), mirror.Mirror(run)
    lease = LeaderLease(run, node, peer=True)

    def hear(number, action="look", run="leader", leader="a", beat=0):
        copy.hear(Request(number, action, run, leader, 0, beat), None)
        copy.write()
        lease.refresh(1, now=True)
        return lease.request

    return SimpleNamespace(run=run, node=node, mirror=copy, lease=lease, hear=hear)


def test_the_launcher_follows_the_leader_and_takes_over_when_that_resigns(follower):
    first = follower.hear(5)
    assert (first.run, first.action, follower.lease.is_leader) == ("follower", "look", False)
    assert follower.hear(5, beat=1).number == first.number
    assert follower.hear(6).number > first.number
    follower.hear(6, leader="")
    follower.hear(6, leader="")
    assert follower.lease.is_leader


def test_a_kill_counts_only_from_a_run_that_was_followed(follower):
    assert follower.hear(9, "kill", run="earlier").action == "glance"
    follower.hear(1)
    assert follower.hear(2, "kill").action == "kill"


def test_a_snapshot_counts_only_for_the_leaders_request_that_it_answers(follower):
    def sent(number):
        follower.node.snapshot.write_bytes(snapshot(number))
        schema.write(follower.node.heartbeat, replace(BEAT, answered=number))
        found = answers.Answers(follower.run, pytest.fail)
        update = found.take(follower.mirror.numbers)
        assert found.take(follower.mirror.numbers) is None
        return update.heartbeat.answered, json.loads(update.evidence.snapshot)["request"]

    assert sent(follower.hear(5).number) == (5, 5)
    follower.hear(5, leader="")
    own = follower.lease.post("look", [])
    assert sent(own) == (0, answers.NOT_ASKED_FOR)
    anew = follower.hear(1, run="restarted").number
    assert (anew > own, sent(own), sent(anew)) == (True, (0, answers.NOT_ASKED_FOR), (1, 1))


def test_a_snapshot_above_the_limit_is_left_out_with_a_warning(follower):
    follower.node.snapshot.write_bytes(bytes(messages.MAX_FILE))
    schema.write(follower.node.heartbeat, BEAT)
    said = []
    assert answers.Answers(follower.run, said.append).take({}).evidence == Evidence()
    assert said == ["a snapshot of this node is larger than 14 MiB, so the link leaves it out."]
