"""A job does and prints the same with nccl-doctor as without it."""

import os
import pty
import re
import signal
import sys

import pytest

from nccl_doctor.evidence.run.directory import read_run
from nccl_doctor.node.rundir_paths import RunDir
from tests.support.harness import forked, tampered, torchrun, write_script
from tests.support.workloads import TRAINS_UNTIL_RESUMED, TRAINS_WITH_DDP


@pytest.fixture
def both(doctor, bare, tmp_path):
    """Runs a command without and with nccl-doctor. Gives the status, stdout and stderr of each."""

    def run(command, **options):
        job = bare(command, ready=0, **options)
        without = job.wait(), job.stdout, job.stderr
        job = doctor(command, **options)
        return without, (job.wait(), job.stdout, job.stderr)

    return run


@pytest.fixture
def finishes(doctor, tmp_path):
    """Runs a healthy job that any proven hang would end."""

    def run(body, ranks=2):
        job = doctor(forked(ranks, write_script(tmp_path, body)), "--kill-after", "0")
        assert (job.wait(), job.verdict["kind"], job.verdict["warnings"]) == (0, "healthy", []), job.stderr
        assert "nccl-doctor" not in job.stderr
        return job

    return run


def test_training_gives_the_same_bits_and_the_same_output(both, tmp_path):
    without, watched = both(forked(2, write_script(tmp_path, TRAINS_WITH_DDP)))
    assert re.search(r"digests \w{64} \w{64}", without[1])
    assert watched[:2] == without[:2]
    assert len(watched[2].splitlines()) == len(without[2].splitlines())  # torch's warnings hold timestamps.


def test_fsdp1_is_no_more_talkative_although_the_debug_level_is_info(doctor, tmp_path):
    body = """
        from torch.distributed.fsdp import FullyShardedDataParallel
        start()
        assert dist.get_debug_level() == dist.DebugLevel.INFO
        model = FullyShardedDataParallel(torch.nn.Linear(2, 2), use_orig_params=True, device_id=torch.device("cpu"))
        model(torch.ones(2)).sum().backward()
        finish()
    """
    command = forked(2, write_script(tmp_path, body))
    run = doctor(command)
    assert (run.wait(), "FSDP firing" in run.stderr) == (0, False), run.stderr
    run = doctor(command, env={"TORCH_DISTRIBUTED_DEBUG": "INFO"})
    assert (run.wait(), "FSDP firing" in run.stderr) == (0, True)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="an older Python keeps the probe's frames")
def test_tracebacks_hold_no_frame_of_the_probe(both, tmp_path):
    body = """
        import traceback
        start()
        faults = (
            lambda: dist.all_gather([torch.ones(2)], torch.ones(1)),
            lambda: torch.ones(1).sum().backward(),
            lambda: list(torch.utils.data.DataLoader([None])),
            lambda: dist.new_group(backend="no such"),
        )
        for fault in faults:
            try:
                fault()
            except Exception:
                print(traceback.format_exc())
        finish()
    """
    without, watched = both(forked(1, write_script(tmp_path, body)))
    assert without[1].count("Traceback") >= 4
    assert watched == without


def test_the_process_starts_in_the_same_state(both):
    # The script reads its signal masks with builtins, since a shell blocks its signals while it starts a program.
    script = "while read -r line; do case $line in SigBlk*|SigIgn*) echo $line; esac; done < /proc/$$/status; "
    script += "umask; ulimit -a; ls /proc/$$/fd; echo $LC_CTYPE; exit 3"
    without, watched = both(["sh", "-c", script], env={"LC_ALL": "", "LC_CTYPE": "", "LANG": "C"})
    assert (watched[:2], without[0]) == (without[:2], 3)


def test_a_rank_has_the_terminal_and_reads_from_it(doctor, tmp_path):
    body = """
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        facts = [os.isatty(n) for n in range(3)], os.tcgetpgrp(0) == os.getpgrp(), input()
        open("facts", "w").write(repr(facts))
        finish()
    """
    master, slave = pty.openpty()
    try:
        take_terminal = ["setsid", "--wait", "--ctty"]
        command = [sys.executable, write_script(tmp_path, body)]
        run = doctor(command, prefix=take_terminal, stdin=slave, stdout=slave, stderr=slave)
        os.write(master, b"typed\n")
        assert run.wait() == 0
    finally:
        os.close(master)
        os.close(slave)
    assert (tmp_path / "facts").read_text() == repr(([True] * 3, True, "typed"))


def test_forks_and_spawned_workers_run_and_the_latter_do_not_depend_on_the_run_directory(finishes):
    finishes("""
        import multiprocessing, subprocess
        start()
        for step in range(5):
            work = dist.all_reduce(torch.ones(1), async_op=True)
            if (child := os.fork()) == 0:
                os._exit(step)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == step
            work.wait()
        loader = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
        assert sum(loader).item() == 6
        assert "/run/probe" not in subprocess.check_output("echo $PYTHONPATH", shell=True, text=True)
        finish()
        assert "/run/probe" in os.environ["PYTHONPATH"]
    """)


def test_many_threads_call_at_once_and_every_call_is_counted(finishes):
    run = finishes("""
        import threading
        sys.modules["_nccl_doctor_probe.probe.layout"].THREAD_SLOTS = 16
        start()
        sys.setswitchinterval(1e-5)
        totals = []
        def work(group):
            total = torch.ones(1)
            for _ in range(100):
                dist.all_reduce(total, dist.ReduceOp.MAX, group)
            dist.all_reduce(total, group=group)
            totals.append(total.item())
        threads = [threading.Thread(target=work, args=(dist.new_group(),)) for _ in range(40)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert totals == [2] * 40
        finish()
    """)
    (job,) = read_run(RunDir(run.dir))
    for process in job.processes:
        last = {op.call.group: op.seq for op in process.ops if op.call.name == "all_reduce"}
        assert (list(last.values()), process.gaps) == ([101] * 40, ())


def test_groups_and_worlds_are_destroyed_and_made_again(finishes):
    finishes("""
        for world in range(3):
            rank, _ = start(init_method=f"file://{os.getcwd()}/{world}", rank=int(os.environ["RANK"]), world_size=3)
            for turn in range(6):
                members = [turn % 3, (turn + world % 2 + 1) % 3]
                group = dist.new_group(members)
                if rank in members:
                    total = torch.tensor([rank])
                    dist.all_reduce(total, group=group)
                    assert total.item() == sum(members)
                    dist.destroy_process_group(group)
            finish()
    """, ranks=3)  # fmt: skip


def test_torch_compile_gains_no_graph_break_and_no_recompilation(both, tmp_path):
    body = """
        from torch._dynamo.utils import counters
        start()
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())

        @torch.compile(backend="aot_eager", fullgraph=True)
        def whole(x):
            total = x.clone()
            dist.all_reduce(total)
            return model(total).sum()

        @torch.compile(backend="aot_eager")
        def broken(x):
            dist.barrier()
            whole(x).backward()
            optimizer.step()

        for _ in range(3):
            whole(torch.ones(2)).backward()
            broken(torch.ones(2))
        print(sum(counters["graph_break"].values()), dict(counters["frames"]), counters["stats"]["unique_graphs"])
        finish()
    """
    without, watched = both(forked(1, write_script(tmp_path, body)))
    assert (without[0], watched[:2]) == (0, without[:2]), watched[2]


def test_sigusr1_reaches_the_ranks_own_handler_for_a_requeue(doctor, tmp_path):
    body = """
        asked = []
        signal.signal(signal.SIGUSR1, lambda *_: asked.append(1))
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        print("ready", flush=True)
        while not asked:
            dist.all_reduce(torch.ones(1))
        finish()
        sys.exit(84 + len(asked))
    """
    run = doctor([sys.executable, write_script(tmp_path, body)])
    run.until(lambda: "ready" in run.stdout)
    run.process.send_signal(signal.SIGUSR1)
    assert run.wait() == 85


COUNTS_SIGNALS = """
import os, signal, time
for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: os.write(1, f"{signal.Signals(number).name} ".encode()))
print("ready", flush=True)
while not os.path.exists(os.environ["SCENARIO_RESUME"]):
    time.sleep(0.05)
raise SystemExit(7)
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("sends", [(os.kill, os.killpg), (os.killpg, os.kill), (os.killpg, os.killpg)])
def test_a_warning_and_an_ending_signal_at_once_each_arrive_once(doctor, ending, sends):
    run = doctor([sys.executable, "-c", COUNTS_SIGNALS])
    run.until(lambda: "ready" in run.stdout)
    for send, number in zip(sends, (signal.SIGUSR1, ending), strict=True):
        send(run.process.pid, number)
    run.until(lambda: "to end" in run.stderr)
    run.process.send_signal(signal.SIGUSR2)  # This must not count as a second request to end.
    run.until(lambda: "SIGUSR2" in run.stdout)
    run.resume()
    assert (run.wait(), sorted(run.stdout.split()[1:])) == (7, [ending.name, "SIGUSR1", "SIGUSR2"])


def test_a_signal_to_the_launcher_and_then_its_group_is_one_request(doctor):
    run = doctor([sys.executable, "-c", COUNTS_SIGNALS], prefix=["timeout", "--preserve-status", "1000"])
    run.until(lambda: "ready" in run.stdout)
    run.process.terminate()
    run.until(lambda: "to end" in run.stderr and "SIGTERM" in run.stdout)
    run.resume()
    assert (run.wait(), run.stdout.split()[1:]) == (7, ["SIGTERM"])


def test_a_script_without_an_interpreter_line_runs_as_from_a_shell(doctor, tmp_path):
    (script := tmp_path / "start").write_text('echo "$1"; exit 3\n')
    script.chmod(0o755)
    run = doctor([str(script), "a b"])
    assert (run.wait(), run.stdout) == (3, "a b\n")


def test_what_a_signal_handler_raises_inside_the_probe_reaches_the_job(finishes):
    finishes("""
        start()
        class Deadline(Exception): pass
        def ring(number, frame):
            raise Deadline
        signal.signal(signal.SIGALRM, ring)
        paths = sys.modules["_nccl_doctor_probe.probe.recorder"].active.paths
        number = paths.number
        paths.number = lambda *given: (signal.raise_signal(signal.SIGALRM), number(*given))[1]
        caught = 0
        for inside in (lambda: dist.all_reduce(torch.ones(1)), lambda: torch.ones(1, requires_grad=True).backward()):
            try:
                inside()
            except Deadline:
                caught += 1
        paths.number = number
        assert caught == 2
        finish()
    """)


def test_a_checkpoint_after_sigterm_is_not_cut_short(doctor):
    code = """if True:
        import os, signal, time
        def save(*_):
            with open("checkpoint", "wb") as file:
                while not os.path.exists(os.environ["SCENARIO_RESUME"]):
                    os.pwrite(file.fileno(), bytes(1 << 20), 0)
                    os.fsync(file.fileno())
                    time.sleep(0.05)
            raise SystemExit(0)
        signal.signal(signal.SIGTERM, save)
        print("ready", flush=True)
        time.sleep(1000)
    """
    run = doctor(
        [sys.executable, "-c", code], prefix=tampered("import nccl_doctor.launch.supervisor as w; w.SIGNAL_GRACE = 1")
    )
    run.until(lambda: "ready" in run.stdout)
    run.process.terminate()
    run.until(lambda: "still writing files" in run.stderr)
    run.resume()
    assert run.wait() == 0


def test_two_jobs_on_one_node_do_not_see_each_other(doctor, tmp_path):
    (well := tmp_path / "well").mkdir()
    (ill := tmp_path / "ill").mkdir()
    first = doctor(forked(2, write_script(well, TRAINS_UNTIL_RESUMED)), "--kill-after", "0", directory=well)
    first.until(lambda: "training" in first.stdout)
    script = write_script(ill, "rank, _ = start(); dist.barrier() if rank == 1 else dist.all_reduce(torch.ones(1))")
    second = doctor(torchrun(3, script), "--kill-after", "0", directory=ill)
    assert (second.wait(), second.verdict["culprits"], second.processes()) == (124, [1], [])

    first.resume()
    assert (first.wait(), first.verdict["kind"], first.stderr) == (0, "healthy", "")
    pids = [{process.pid for job in read_run(RunDir(run.dir)) for process in job.processes} for run in (first, second)]
    assert (list(map(len, pids)), pids[0] & pids[1]) == ([2, 3], set())
