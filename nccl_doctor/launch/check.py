"""`nccl-doctor check`: tests, on this node, each thing that a diagnosis depends on."""

import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from ..errors import DoctorError
from ..evidence.run.directory import load
from ..model import Outcome, backends
from ..model.text import plain
from ..node.agent import spy
from ..rundir.schema import StoredProcess
from . import cluster, deploy, workspace
from .agents import Agents
from .environment import job_environment
from .leader_lease import LeaderLease
from .own_agent import OwnAgent
from .pooling import settings
from .sharing import shared_directory

# A job of one rank, which runs on the job's Python. It stays alive until its stdin closes, so that it can be sampled.
_TRIAL = """
import importlib.util, os, socket, sys
try:
    if importlib.util.find_spec("jax") and not importlib.util.find_spec("torch"):
        import jax
        print(jax.__version__, "jax", flush=True)
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = "127.0.0.1:%d" % server.getsockname()[1]
        jax.distributed.initialize(
            address, 1, 0, cluster_detection_method="deactivate", coordinator_bind_address=address
        )
    else:
        import torch, torch.distributed as dist
        backend = "gloo"
        if dist.is_available() and dist.is_nccl_available():
            is_rewritten = dist.ProcessGroupNCCL is getattr(dist, "ProcessGroupNCCL2", None)
            backend = "nccl2" if is_rewritten or os.environ.get("TORCH_DIST_USE_NCCL2") == "1" else "nccl"
        accelerator = getattr(torch._C, "_get_accelerator", lambda: torch.device("cpu"))().type
        usual = getattr(dist.Backend, "default_device_backend_map", {}).get(accelerator, "gloo")
        print(torch.__version__, backend if usual in ("gloo", "nccl") else usual, flush=True)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(1))
    print("done", flush=True)
except Exception as error:
    sys.exit(type(error).__name__ + ": " + str(error))
sys.stdin.read()
"""


class Result(NamedTuple):
    state: Literal["ok", "note", "FAIL"]
    topic: str
    text: str


def check(python: str | None, directory: Path | None) -> list[Result]:
    link = _link()  # This removes the secret from the environment, before any other process is started.
    interpreter = job_python(python)
    # This test comes early because the nodes wait for each other in it, and they all start at about the same time.
    shared = _result("directory", *shared_directory(directory or workspace.DEFAULT_PARENT, os.environ, bool(link)))
    try:
        with tempfile.TemporaryDirectory(prefix="nccl-doctor-check-") as scratch:
            return [*_trial(interpreter, Path(scratch)), shared, *link]
    except (OSError, DoctorError) as error:
        failure = Result("FAIL", "agent", f"{error}. Point TMPDIR at a local directory that you can write to.")
        return [failure, shared, *link]


def _result(topic: str, works: bool | None, text: str) -> Result:
    return Result("note" if works is None else "ok" if works else "FAIL", topic, text)


def _link() -> list[Result]:
    """Empty unless one of the link's variables is set."""
    try:
        if (link := settings.take(os.environ)) is None:
            return []
        from .pooling.trial import try_link

        return [_result("link", *try_link(link))]
    except DoctorError as error:
        return [Result("FAIL", "link", str(error))]
    except ImportError as error:
        return [Result("FAIL", "link", f"pyzmq cannot be imported ({error}).")]


def render(results: list[Result]) -> str:
    """Formats the results. Under srun the output of several nodes is interleaved, so each line gets its host."""
    host = os.uname().nodename
    lines = []
    for state, topic, text in results:
        first, *rest = textwrap.wrap(plain(text), 90, break_on_hyphens=False, break_long_words=False)
        lines += [f"{state:<5} {topic:<10} {first}", *(" " * 17 + line for line in rest)]
    states = {result.state for result in results}
    if "FAIL" in states:
        lines.append(f"Diagnosis will not work on {host} until what is marked FAIL is fixed.")
    elif "note" in states:
        lines.append(f"Diagnosis will work on {host}, with the limits noted above.")
    else:
        lines.append(f"Diagnosis will work on {host}.")
    prefix = f"{host}: " if "SLURM_STEP_ID" in os.environ else ""
    return "".join(f"{prefix}{line}\n" for line in lines)


def job_python(given: str | None, timeout: float | None = None) -> str:
    """The given Python, or else the first that has torch or JAX: `python`, `python3`, or the one that runs this."""
    if sys.platform != "linux":
        raise DoctorError("`run`, `attach` and `check` need Linux. `analyze` works anywhere.")
    if given:
        if path := given if os.path.isfile(given) else shutil.which(given):
            return path
        raise DoctorError(f"cannot run {given}: command not found")
    code = "import importlib.util, sys; sys.exit(not any(map(importlib.util.find_spec, ['torch', 'jax'])))"
    found = [path for path in (shutil.which("python"), shutil.which("python3"), sys.executable) if path]
    try:
        runs = (subprocess.run([path, "-c", code], capture_output=True, timeout=timeout) for path in found)
        return next((done.args[0] for done in runs if not done.returncode), found[0])
    except subprocess.TimeoutExpired as error:
        raise DoctorError(f"{error.cmd[0]} did not start in {timeout:g} s. Its file system may hang.") from error


def _trial(python: str, scratch: Path) -> Iterator[Result]:
    """Starts a job of one rank with the probe and a node agent, as `run` would, and checks each part."""
    run = workspace.create(scratch / "run", cluster.Role(), deploy.install)
    own = OwnAgent(run)
    environment = job_environment(os.environ, run, own.logs) | {"GLOO_SOCKET_IFNAME": "lo"}
    try:
        with (
            open(scratch / "errors", "w+") as errors,
            subprocess.Popen(
                [python, "-c", _TRIAL], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, env=environment
            ) as job,
        ):
            assert job.stdout is not None
            version, done = job.stdout.readline().decode().split(), job.stdout.readline()
            if not done:
                job.wait()
                errors.seek(0)
                yield Result("FAIL", "torch", _no_torch(python, errors.read()))
                return
            yield _torch(python, *version[-2:])
            agents = Agents(run, own.node, LeaderLease(run, own.node, peer=False), own.wake)
            agents.ask("look", 30.0)
            snapshots = load(run, Outcome(request=agents.request)).snapshots
            ranks = [process for snapshot in snapshots for process in snapshot.processes if process.join]
            yield _probe(python, ranks, bool(snapshots))
            yield _spy(next((snapshot.spy_problem for snapshot in snapshots), "") if ranks else _try_spy(job.pid))
            yield _attach(python)
    finally:
        own.stop()


def _no_torch(python: str, errors: str) -> str:
    said = next(reversed(errors.strip().splitlines()), "it printed no error")
    return f"{python} cannot use torch.distributed ({said}). Activate the job's environment, or give --python."


def _torch(python: str, version: str, backend: str) -> Result:
    if backend == "jax":
        return Result("ok", "JAX", f"{version} in {python}, without torch.")
    has = {"gloo": "without NCCL (gloo only)", "nccl": "with NCCL", "nccl2": "with NCCL (the nccl2 backend)"}
    text = f"{version} in {python}, {has.get(backend, f'with {backend}')}."
    if backend not in backends.KNOWN:
        return Result("note", "torch", f"{text} That backend is unknown, so verdicts name no culprit on it.")
    if backends.is_unknown_torch(f"torch {version}"):
        newest = ".".join(map(str, backends.NEWEST_TORCH))
        caution = "no deadlock on it counts as proven. Upgrade nccl-doctor."
        return Result("note", "torch", f"{text} That version is unknown: the newest known is {newest}, and {caution}")
    with suppress(ValueError):
        if tuple(map(int, version.split(".")[:2])) < (2, 6):
            return Result("note", "torch", f"{text} Before 2.6, torch shows less about which calls have finished.")
    return Result("ok", "torch", text)


def _probe(python: str, ranks: list[StoredProcess], has_agent: bool) -> Result:
    if not has_agent:
        return Result("FAIL", "probe", "The node agent did not answer. It needs /proc, /bin/sh and a writable $TMPDIR.")
    if not ranks:
        return Result(
            "FAIL", "probe", f"It did not load. {python} must be 3.9 or later, and must not be a script that adds -I."
        )
    if ranks[0].join and ranks[0].join.framework == "jax":
        return Result("ok", "probe", "It recorded the start of a trial JAX job, and the node agent read it.")
    if not any(signature.name == "all_reduce" for signature in ranks[0].signatures.values()):
        return Result("FAIL", "probe", "It loads, but cannot see this torch's collectives. Use `analyze` on its dumps.")
    return Result("ok", "probe", "It recorded a trial all_reduce, and the node agent read it.")


def _try_spy(pid: int) -> str:
    try:
        spy.dump(spy.find(), pid)
    except spy.SpyError as error:
        return str(error)
    return ""


def _spy(problem: str) -> Result:
    if not problem:
        return Result("ok", "py-spy", "It can read the ranks of a job that `run` starts.")
    return Result(
        "note",
        "py-spy",
        f"It cannot read the ranks ({problem.rstrip('.')}). `run` still names the culprit and its line, from the "
        f"ranks' own stacks, but cannot see into a stopped rank or a DataLoader worker. {_spy_remedy(problem, 1)}",
    )


def _attach(python: str) -> Result:
    """Checks that py-spy can read a process that is not its child and has not allowed tracing, as `attach` must."""
    code = "import sys; print(flush=True); sys.stdin.read()"
    with subprocess.Popen([python, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout is not None
        other.stdout.readline()
        problem = _try_spy(other.pid)
    if not problem:
        return Result("ok", "attach", "py-spy can also read a job that was started without nccl-doctor.")
    return Result(
        "note", "attach", f"It will have no stacks, only logs, dumps and process states. {_spy_remedy(problem, 0)}"
    )


def _spy_remedy(problem: str, allowed: int) -> str:
    """How to let py-spy read a process. `allowed` is the highest Yama ptrace_scope at which that works."""
    if "not installed" in problem or "No such file" in problem:
        return "To fix it: pip install py-spy, or point NCCL_DOCTOR_PY_SPY at one."
    with suppress(OSError, ValueError):
        if (scope := int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())) > allowed:
            return f"kernel.yama.ptrace_scope is {scope}; py-spy needs {allowed}, or root."
    return "In a container, --cap-add SYS_PTRACE fixes it. Elsewhere, ask the machine's administrator about ptrace."
