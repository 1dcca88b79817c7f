"""One launcher around srun or mpirun, with ranks on both nodes."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.support.harness import ROOT, SCENARIOS, analyze, wait_for, write_script
from tests.system.cluster.lab import KILL, ONE_PER_NODE, SOON, TWO_BY_TWO, gist, read_verdict, sources, torchrun

MISMATCH = SCENARIOS / "different_op.py"
SLEEPS = """
    rank, _ = start()
    for step in range(5):
        if (rank, step) == (1, 3):
            time.sleep(1000)
        dist.all_reduce(torch.ones(1))
"""
# Kills the node agent when a task ends, as a cluster with cgroups does.
END_AGENT = "#!/bin/sh\nkill -9 $(cat /tmp/nccl-doctor-*/agent.lock)\n"


def stacks_by_host(run):
    snapshots = [json.loads(path.read_text()) for path in run.glob("nodes/*/snapshot.json")]
    assert not any(snapshot["spy_problem"] for snapshot in snapshots)
    ranks = [(snapshot["host"], p) for snapshot in snapshots for p in snapshot["processes"] if p.get("join")]
    return sorted(host for host, process in ranks if process["samples"][-1]["stacks"])


def test_srun_from_the_login_node_gives_one_verdict_and_frees_the_allocation(lab):
    run = lab.doctor(KILL, *TWO_BY_TWO, "python", MISMATCH)
    assert run.wait() == 124, run.output
    assert gist(lab.verdict) == ("collective-mismatch", [3], [], ["node2"])
    assert stacks_by_host(lab.run) == ["node1", "node1", "node2", "node2"]
    assert json.loads(analyze(lab.run, "--json").stdout) == lab.verdict
    assert lab.processes() == []
    lab.wait_until_idle()


def test_srun_and_torchrun_inside_sbatch_use_the_jobs_id_for_the_directory(lab):
    command = " ".join([*ONE_PER_NODE, *torchrun(MISMATCH)])
    job = lab.sbatch(f'nccl-doctor run --kill-after 0 -- {command}\necho "status $?"')
    wait_for(lambda: "status" in lab.batch_output(job))
    run = lab.shared / "nccl-doctor-runs" / f"slurm-{job}"
    assert "status 124" in lab.batch_output(job)
    assert gist(read_verdict(run)) == ("collective-mismatch", [3], [], ["node2"])
    assert stacks_by_host(run) == ["node1", "node1", "node2", "node2"]
    lab.wait_until_idle()


@pytest.mark.parametrize("cgroups", [False, True], ids=["agents outlive the step", "agents end with the step"])
def test_two_healthy_steps_in_a_row_are_healthy_and_nothing_is_said(lab, cgroups):
    script = write_script(lab.shared, "start()\ndist.all_reduce(torch.ones(1))\nfinish()")
    step = " ".join([*ONE_PER_NODE, *epilog(lab, cgroups), "python", str(script)])
    run = lab.doctor([], "sh", "-c", f"{step} && {step}")
    assert (run.wait(), lab.verdict["kind"]) == (0, "healthy"), run.output
    assert "nccl-doctor" not in run.output
    assert analyze(lab.run).returncode == 0
    if not cgroups:
        lab.wait_until_idle()


def epilog(lab, wanted):
    path = lab.shared / "end-agent"
    path.write_text(END_AGENT)
    path.chmod(0o755)
    return [f"--task-epilog={path}"] if wanted else []


@pytest.mark.parametrize("cgroups", [False, True], ids=["agents outlive the step", "agents end with the step"])
def test_a_crash_is_not_pinned_on_the_rank_that_slurm_kills_on_the_other_node(lab, cgroups):
    body = """
        rank, _ = start()
        dist.barrier()
        time.sleep(1000) if rank == 0 else {}["mine"]
    """
    script = write_script(lab.shared, body)
    run = lab.doctor([], *ONE_PER_NODE, "--kill-on-bad-exit", *epilog(lab, cgroups), "python", script)
    assert run.wait() != 0
    assert gist(lab.verdict) == ("rank-died", [1], [], ["node2"]), run.output
    assert "KeyError" in lab.verdict["summary"]


def test_a_rank_that_the_oom_killer_takes_is_told_from_those_that_slurm_ends(lab):
    body = """
        rank, _ = start()
        dist.barrier()
        time.sleep(1 if rank == 2 else 1000)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    run = lab.doctor([], *TWO_BY_TWO, "--kill-on-bad-exit", "python", write_script(lab.shared, body))
    assert run.wait() != 0
    assert gist(lab.verdict) == ("rank-died", [2], [], ["node2"]), run.output


def test_torchrun_restarts_keep_their_evidence_apart(lab):
    body = """
        rank, _ = start()
        dist.barrier()
        if not os.path.exists("crashed"):
            dist.barrier()
            if rank == 0:
                open("crashed", "w").close()
                raise KeyError("the first attempt")
            dist.barrier()
        dist.barrier()
        time.sleep(1000) if rank == 1 else dist.barrier()
    """
    # With a store of its own for each attempt, a new rank cannot read the address of an old one.
    script, env = write_script(lab.shared, body), {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    run = lab.doctor([*SOON, *KILL], *ONE_PER_NODE, *torchrun(script, "--max-restarts=3", ranks=1), env=env)
    assert run.wait() == 124, run.output
    assert gist(lab.verdict) == ("missing-rank", [1], [], ["node2"]), run.output
    assert [attempt["chosen"] for attempt in lab.verdict["attempts"]] == [False, True]
    first = json.loads(analyze(lab.run, "--json", "--attempt", "1").stdout)
    assert (gist(first), "the first attempt" in first["summary"]) == (("rank-died", [0], [], ["node1"]), True)


def test_mpirun_across_the_nodes(lab):
    mpirun = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "-np", "4", "python", MISMATCH]
    doctor = ["nccl-doctor", "run", "--run-dir", lab.run, *KILL, "--", *mpirun]
    run = lab.start("salloc", "--nodes=2", "--ntasks-per-node=2", *doctor)
    assert run.wait() == 124, run.output
    assert gist(lab.verdict) == ("collective-mismatch", [3], [], ["node2"])
    lab.wait_until_idle()


def test_an_image_without_the_tool_needs_only_the_run_directory(lab):
    packages = next(Path(sys.prefix).glob("lib/python*/site-packages"))
    hidden = [ROOT / "nccl_doctor", packages / "msgspec", packages / "psutil", packages / "typer"]
    enter = lab.shared / "enter"
    enter.write_text(
        "#!/bin/sh -e\n"
        + "".join(f"mount -t tmpfs tmpfs {path}\n" for path in hidden)
        + f"mount --bind /dev/null {Path(sys.executable).with_name('py-spy')}\n"
        + "python -c 'import nccl_doctor.cli' 2>/dev/null && exit 9\n"
        + 'exec "$@"\n'
    )
    enter.chmod(0o755)
    contained = ["unshare", "--mount", enter, "python", write_script(lab.shared, SLEEPS)]
    # The launcher's temporary directory does not exist on the nodes either.
    run = lab.doctor([*SOON, *KILL], *ONE_PER_NODE, *contained, env={"TMPDIR": str(lab.private_tmp("login"))})
    assert run.wait() == 124, run.output
    assert (gist(lab.verdict), sources(lab.verdict)) == (("missing-rank", [1], [], ["node2"]), ["time.sleep(1000)"])
    assert stacks_by_host(lab.run) == ["node1", "node2"]
    assert not (lab.run / "probe" / "py-spy").exists()
    lab.wait_until_idle()


def test_the_documented_sbatch_recipe_excludes_a_frozen_host_and_requeues(lab):
    text = (ROOT / "docs" / "clusters.md").read_text()
    recipe = re.search(r"```bash\n#!/bin/bash\n(.*?)```", text, re.DOTALL)[1]
    recipe = re.sub(r"#SBATCH --(nodes|gpus|cpus).*\n", "", recipe).replace("--nproc-per-node 8", "--nproc-per-node 1")
    recipe = re.sub(r"--kill-after \d+", "--stall-after 5 --kill-after 0", recipe)
    body = """
        rank, _ = start()
        while True:
            dist.all_reduce(torch.ones(1))
            open("training", "w").close()
            time.sleep(0.05)
    """
    write_script(lab.shared, body)
    job = lab.sbatch(recipe)
    wait_for((lab.shared / "training").exists)
    beat = lab.shared / "nccl-doctor-runs" / f"slurm-{job}" / "nodes" / "node2" / "heartbeat.json"
    wait_for(lambda: beat.exists() and json.loads(beat.read_text())["under_way"], "node2's agent to know its rank")
    lab.do("freeze", "node2")
    wait_for(lambda: "ExcNodeList=node2" in lab.do("exec", "scontrol", "show", "job", job), "node2 to be excluded")
    lab.do("thaw", "node2")
    assert "Restarts=1" in lab.do("exec", "scontrol", "show", "job", job)
    assert gist(read_verdict(lab.shared / "nccl-doctor-runs" / f"slurm-{job}")) == ("rank-frozen", [1], [], ["node2"])


def test_a_requeued_job_keeps_the_earlier_attempt(lab):
    body = """
        rank, _ = start()
        time.sleep(1000) if rank == int(os.environ.get("SLURM_RESTART_COUNT", 0)) else dist.barrier()
    """
    command = " ".join([*ONE_PER_NODE, "python", str(write_script(lab.shared, body))])
    job = lab.sbatch(f"exec nccl-doctor run --stall-after 3 -- {command}", "--requeue")
    run = lab.shared / "nccl-doctor-runs" / f"slurm-{job}"
    wait_for(lambda: read_verdict(run))
    lab.do("exec", "scontrol", "requeue", job)
    wait_for(lambda: "JobState=PENDING" in lab.do("exec", "scontrol", "show", "job", job))
    # slurmd refuses a job that comes back within the second in which it was killed.
    lab.do("exec", "scontrol", "update", f"job={job}", "StartTime=now+2")
    wait_for(lambda: read_verdict(run / "earlier" / "1") and read_verdict(run))
    assert gist(read_verdict(run / "earlier" / "1")) == ("missing-rank", [0], [], ["node1"])
    assert gist(read_verdict(run)) == ("missing-rank", [1], [], ["node2"])
    both = json.loads(analyze(run, "--json").stdout)
    assert ([attempt["kind"] for attempt in both["attempts"]], both["culprits"]) == (["missing-rank"] * 2, [1])


def test_the_deepspeed_launcher(lab):
    deepspeed = ["deepspeed", "--num_accelerators=4", "--master_addr=node1", MISMATCH]
    run = lab.doctor(KILL, *deepspeed, on="node1", env={"DS_ACCELERATOR": "cpu"})
    assert run.wait() == 124, run.output
    assert gist(lab.verdict) == ("collective-mismatch", [3], [], ["node1"])
    lab.wait_until_idle()


def test_export_none_is_pointed_out_before_the_job_starts(lab):
    run = lab.doctor([], "srun", "--export=NONE", "/bin/echo", "started")
    assert run.wait() == 0
    assert 0 <= run.output.index("--export=ALL") < run.output.index("started")


def test_a_run_directory_that_no_node_sees_is_pointed_out(lab, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("login-only")
    command = [*ONE_PER_NODE, "python", write_script(lab.shared, SLEEPS)]
    run = lab.start("nccl-doctor", "run", "--run-dir", elsewhere, "--", *command)
    run.until_said("give --run-dir on a shared file system")
    assert "nothing is watched" in run.output


def test_a_run_directory_that_one_node_sees_is_pointed_out_and_no_unseen_rank_is_blamed(lab):
    command = " ".join([*ONE_PER_NODE, "python", str(write_script(lab.shared, SLEEPS))])
    job = lab.sbatch(f"nccl-doctor run --run-dir /tmp/own --stall-after 5 -- {command}")
    verdict = wait_for(lambda: read_verdict(lab.private_tmp("node1") / "own"))
    assert gist(verdict) == ("inconclusive", [], [], [])
    wait_for(lambda: "only rank 0 of 2, on node1, can be seen" in lab.batch_output(job))


def test_a_wrapper_that_overwrites_pythonpath_on_the_nodes_is_pointed_out(lab):
    wrapper = lab.shared / "wrapper"
    wrapper.write_text(f"#!/bin/sh\nPYTHONPATH={SCENARIOS} exec python {write_script(lab.shared, SLEEPS)}\n")
    wrapper.chmod(0o755)
    run = lab.doctor([], *ONE_PER_NODE, *torchrun(wrapper, "--no-python", ranks=1))
    run.until_said("is not watched: its PYTHONPATH has been overwritten")
