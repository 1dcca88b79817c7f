"""NCCL_DOCTOR_LINK between real launchers on loopback, each with its own run directory.

tests/system/cluster/test_pooling.py cuts the link, and tests/unit/test_pooling.py has the peers that are refused.
"""

import contextlib
import json
import socket
import subprocess
import sys

import psutil
import pytest

from nccl_doctor.diagnosis import open_case
from nccl_doctor.rundir import control
from tests.support.harness import DOCTOR, LIMIT, analyze, tampered, write_script
from tests.support.slow_jobs import until_named

SECRET = "0f1e2d3c4b5a69788796a5b4c3d2e1f0"
WAITS = ["sh", "-c", 'until [ -e "$SCENARIO_RESUME" ]; do sleep 0.1; done; exit 7']


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def link():
    return {"NCCL_DOCTOR_LINK": f"127.0.0.1:{free_port()}", "NCCL_DOCTOR_SECRET": SECRET}


@pytest.fixture
def node(doctor, tmp_path, link):
    def start(name, command, *flags, prefix=(), **env):
        (tmp_path / name).mkdir()
        return doctor(command, *flags, directory=tmp_path / name, env=link | env, prefix=prefix)

    return start


@pytest.fixture
def job(node, tmp_path):
    """Starts a launcher for each rank, rank 0's last."""

    def start(size, body, *flags, flags_of=lambda rank: (), prefix=()):
        meet = f"init_method='file://{tmp_path}/store', rank=int(os.environ['RANK']), world_size={size}"
        command = [sys.executable, str(write_script(tmp_path, f"rank, _ = start({meet})\n{body}"))]
        return [
            node(str(rank), command, *flags, *flags_of(rank), prefix=prefix, RANK=str(rank), WORLD_SIZE=str(size))
            for rank in reversed(range(size))
        ][::-1]

    return start


def origins(run):
    return list(run.dir.glob("nodes/*/origin"))


def of_each(run, read):
    """What `read` gives for each of the run's processes but the launcher. Some end at any moment."""
    found = {}
    for process in run.processes():
        with contextlib.suppress(psutil.Error, OSError):
            found |= {} if process.pid == run.process.pid else {process: read(process)}
    return found


def link_process(run):
    return next((p for p, words in of_each(run, psutil.Process.cmdline).items() if "link_process" in str(words)), None)


def ports(run):
    found = (one for connections in of_each(run, psutil.Process.net_connections).values() for one in connections)
    return [tuple(one.laddr) for one in found if one.status == psutil.CONN_LISTEN]


def test_a_deadlock_gets_one_whole_verdict_and_the_secret_stays_in_the_launchers(job, tmp_path):
    body = "print(dict(os.environ), flush=True)\ndist.all_reduce(torch.ones(1)) if rank == 2 else finish()"
    # Ranks 1 and 2 have one directory, as two launchers on one node do.
    flags_of = lambda rank: ["--run-dir", str(tmp_path / "others")] if rank else []  # noqa: E731
    runs = job(3, body, "--on-verdict", "env > hook", flags_of=flags_of)
    verdict = runs[0].until_verdict()
    assert (verdict["culprits"], verdict["confidence"]) == ([2], "proven")
    runs[0].until((tmp_path / "0" / "hook").exists)
    seen = str([of_each(run, lambda process: (process.environ(), process.cmdline())) for run in runs])
    assert ("link_process" in seen, SECRET in seen) == (True, False)
    control.make(open_case([runs[0].dir]).run, "kill")  # As the TUI does.
    assert [run.wait() for run in runs] == [124] * 3
    assert ["Deadlock: rank 2" in run.stderr for run in runs] == [True, False, False]
    assert [path.parent.name for path in tmp_path.glob("*/hook")] == ["0"]
    assert json.loads(analyze(runs[0].dir, "--json").stdout) == runs[0].verdict
    assert json.loads((tmp_path / "others" / "verdict.json").read_text()) == runs[0].verdict
    assert [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []
    assert [run.processes() for run in runs] == [[]] * 3


def test_a_crash_on_another_node_is_named_and_each_launcher_keeps_its_status(job):
    first, second = job(2, "dist.barrier()\ndist.barrier() if rank == 0 else sys.exit(5)")
    assert (first.wait(), second.wait()) == (1, 5)
    assert (first.verdict["kind"], first.verdict["culprits"]) == ("rank-died", [1])
    assert "the job has failed" in second.stderr


def test_a_healthy_job_is_healthy_even_if_rank_0_finishes_first(job):
    first, second = job(2, "finish()\nrank and pause()")
    first.until(lambda: (request := first.dir / "request.json").exists() and '"look"' in request.read_text())
    second.resume()
    assert (first.wait(), second.wait(), first.verdict["kind"], len(origins(first))) == (0, 0, "healthy", 1)
    assert first.stderr == ""


def test_a_leader_that_exits_first_leaves_its_evidence_for_the_node_that_fails_later(job, tmp_path):
    body = "dist.barrier()\nif rank == 1:\n    pause()\n    dist.barrier()"
    first, second = job(2, body, prefix=tampered("import nccl_doctor.launch.supervisor as s; s.LINKED_WAIT = 0"))
    assert first.wait() == 0
    second.resume()
    assert (second.wait(), second.verdict["culprits"]) == (1, [])
    for paths in ([first.dir, second.dir], list(tmp_path.glob("*/stderr"))):
        verdict = json.loads(analyze(*paths, "--json").stdout)
        assert (verdict["kind"], verdict["culprits"]) == ("collective-mismatch", [1])


def test_restarted_launchers_and_link_processes_reconnect_and_other_jobs_stay_out(node, link):
    follower = node("follower", WAITS, JOB_COMPLETION_INDEX="1")
    leader = node("leader", WAITS, JOB_COMPLETION_INDEX="0")
    stranger = node("stranger", WAITS, JOB_COMPLETION_INDEX="1", NCCL_DOCTOR_SECRET=SECRET.upper())
    stranger.until(lambda: "NCCL_DOCTOR_SECRET differs" in stranger.stderr)
    leader.until(lambda: origins(leader))
    assert ([f"{host}:{port}" for host, port in ports(leader)], ports(follower)) == ([link["NCCL_DOCTOR_LINK"]], [])

    link_process(leader).kill()
    restarted = node("restarted", WAITS, JOB_COMPLETION_INDEX="1")
    leader.until(lambda: len(origins(leader)) >= 2)
    ids = {json.loads((run.dir / "run.json").read_text())["run"] for run in (follower, restarted)}
    assert {path.read_text().partition("/")[0] for path in origins(leader)} == ids

    leader.clean_up()
    successor = node("successor", WAITS, JOB_COMPLETION_INDEX="0")
    successor.until(lambda: len(origins(successor)) == 2)
    for run in (everyone := (follower, restarted, stranger, successor)):
        run.resume()
    assert [(run.wait(), run.processes()) for run in everyone] == [(7, [])] * 4


def test_launchers_that_do_share_their_directory_are_not_counted_twice(node, tmp_path):
    shared = tmp_path / "shared"
    first, second = (node(str(n), WAITS, "--run-dir", str(shared), NODE_RANK=str(n)) for n in range(2))
    second.until(lambda: link_process(second))
    second.until(lambda: ports(first) and not link_process(second))
    assert (len(list(shared.glob("nodes/*"))), list(shared.glob("nodes/*/origin"))) == (2, [])


def test_without_the_variables_no_port_is_opened_and_pyzmq_is_not_imported(doctor):
    run = doctor(WAITS, "--job-id", "mine", prefix=tampered("import sys; sys.modules['zmq'] = None"))
    run.until((run.dir / "outcome.json").exists)
    assert link_process(run) is None
    assert psutil.Process(run.process.pid).net_connections() == []
    run.resume()
    assert (run.wait(), "link" in run.stderr) == (7, False)


def test_bad_settings_are_named_and_the_job_runs_without_the_secret(node):
    run = node("0", ["sh", "-c", "env; exit 7"], NCCL_DOCTOR_LINK="no port")
    assert run.wait() == 7
    assert "the link is off: NCCL_DOCTOR_LINK is not of the form HOST:PORT" in run.stderr
    assert SECRET not in run.stdout + run.stderr


def test_a_port_in_use_is_named_and_taken_once_it_is_free(node, link):
    with socket.create_server(("127.0.0.1", int(link["NCCL_DOCTOR_LINK"].partition(":")[2]))):
        run = node("0", WAITS, NODE_RANK="0")
        run.until(lambda: "is in use by another program" in run.stderr)
    run.until(lambda: "is up." in run.stderr)
    run.resume()
    assert run.wait() == 7


def test_check_reports_on_the_link(link, tmp_path):
    command = [*DOCTOR, "check", "--python", "false"]
    done = subprocess.run(command, env=link, cwd=tmp_path, capture_output=True, text=True, timeout=LIMIT)
    assert f"ok    link       This node can listen at {link['NCCL_DOCTOR_LINK']}." in done.stdout
    assert "ok    directory" in done.stdout


def test_a_straggler_on_another_node_is_named(job):
    body = "while True:\n    time.sleep(0.25 if rank == 1 else 0.05)\n    dist.all_reduce(torch.ones(4))"
    leader, _ = job(2, body)
    assert until_named(leader)["rank"] == 1
