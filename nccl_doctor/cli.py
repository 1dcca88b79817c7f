"""The command line. Each command imports what it needs, so that none waits for the imports of another."""

import gc
import math
import sys
from contextlib import closing
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from .errors import DoctorError

if TYPE_CHECKING:
    from .model import Verdict

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


class KillOn(str, Enum):
    proven = "proven"
    any = "any"


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"nccl-doctor {version('nccl-doctor')}")
        raise typer.Exit


def _seconds(value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise typer.BadParameter("give a number of seconds, 0 or more")
    return value


def _seconds_option(help: str) -> object:
    return typer.Option(metavar="SECONDS", help=help, callback=_seconds, show_default=False)


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Name the rank that made a distributed training job hang, its line and the reason."""


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The job, as you would start it.")],
    run_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where evidence goes. Default: nccl-doctor-runs/<job id or time>."),
    ] = None,
    stall_after: Annotated[
        float | None,
        _seconds_option("Report a rank that is absent this long. Default: 30, growing with pauses survived."),
    ] = None,
    kill_after: Annotated[
        float | None,
        _seconds_option("End the job if it is still stalled this long after the verdict. Default: never."),
    ] = None,
    kill_on: Annotated[KillOn, typer.Option(help="`proven` spares a job that may only be slow.")] = KillOn.any,
    grace: Annotated[
        float | None,
        _seconds_option("Time that the job gets to end after Ctrl-C or SIGTERM. Default: 30, or 5 if it is stalled."),
    ] = None,
    on_verdict: Annotated[
        str | None,
        typer.Option(
            metavar="COMMAND",
            help="A shell command to run on each verdict or withdrawal, and before any kill. "
            "$NCCL_DOCTOR_VERDICT names a file with the verdict as JSON, which is also its stdin.",
        ),
    ] = None,
    on_verdict_timeout: Annotated[float, _seconds_option("Time that this command gets. Default: 60.")] = 60.0,
    job_id: Annotated[
        str | None,
        typer.Option(
            metavar="ID", help="Makes launchers on several nodes parts of one job. Default: from Slurm or torchrun."
        ),
    ] = None,
) -> None:
    """Run a job and diagnose it if it stalls or crashes.

    Example: nccl-doctor run --kill-after 60 -- torchrun --nproc-per-node 8 train.py
    """
    from .launch.hook import HookOptions
    from .launch.run import run as run_job
    from .launch.watchdog import Policy

    policy = Policy(stall_after, kill_after, kill_on is KillOn.proven)
    raise typer.Exit(run_job(command, run_dir, policy, grace, HookOptions(on_verdict, on_verdict_timeout), job_id))


@app.command()
def analyze(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH", help="Logs, dumps, archives, directories, or - for stdin.")
    ],
    json: Annotated[bool, typer.Option("--json", help="Print the verdict as JSON.")] = False,
    world_size: Annotated[
        int | None, typer.Option(metavar="N", help="The number of ranks, where the logs do not show it.")
    ] = None,
    attempt: Annotated[
        int | None, typer.Option(metavar="N", help="Which of several attempts, from 1. Default: the last that failed.")
    ] = None,
) -> None:
    """Diagnose a job from what it left behind. Exits 0 if it was healthy, 1 if not, and 2 without usable evidence.

    Example: nccl-doctor analyze slurm-123.out dumps/
    """
    from . import api
    from .report.progress import ProgressLine

    gc.set_threshold(100_000)  # Large evidence is millions of objects, and almost no cycles.
    with closing(ProgressLine(sys.stderr)) as progress:
        verdict = api.analyze(paths, world_size=world_size, attempt=attempt, progress=progress)
    _print(verdict, json)


@app.command()
def attach(
    pid: Annotated[
        int | None,
        typer.Option("--pid", metavar="PID", help="torchrun, another launcher, or any rank, on this machine."),
    ] = None,
    job: Annotated[str | None, typer.Option(metavar="SLURM_JOB_ID", help="A running Slurm job.")] = None,
    run_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where evidence goes. Default: nccl-doctor-runs/<time>.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the verdict as JSON.")] = False,
    samples: Annotated[int, typer.Option(metavar="N", min=2, max=100, help="How often to sample each rank.")] = 4,
    interval: Annotated[float, _seconds_option("Time between samples. Default: 1.")] = 1.0,
) -> None:
    """Diagnose a running job that was not started under nccl-doctor, and leave it as it is. Exits as `analyze` does.

    Example: nccl-doctor attach --job 8841
    """
    from .launch.attach import Sampling
    from .launch.attach import attach as attach_to
    from .launch.console import shown

    verdict, run = attach_to(pid, job, run_dir, Sampling(samples, interval))
    _print(verdict, json, f"nccl-doctor analyze {shown(run.path)}")


@app.command()
def check(
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="The job's Python. Default: the first on PATH that has torch.")
    ] = None,
    run_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The directory that `run` will get. Default: nccl-doctor-runs.")
    ] = None,
) -> None:
    """Say whether diagnosis will work here, and how to mend what will not. Exits 0 if it will, and 1 if not.

    Example: srun --nodes 2 --ntasks-per-node 1 nccl-doctor check
    """
    from .launch import check as checks

    results = checks.check(python, run_dir)
    print(checks.render(results), end="", flush=True)
    raise typer.Exit(int(any(result.state == "FAIL" for result in results)))


def _print(verdict: "Verdict", json: bool, more: str = "") -> NoReturn:
    if json:
        from .report import as_json

        print(as_json.render(verdict))
    else:
        from .report import text

        text.show(verdict, sys.stdout, more)
    raise typer.Exit(0 if verdict.kind == "healthy" else 1)


def main() -> None:
    try:
        app(prog_name="nccl-doctor")
    except DoctorError as error:
        from .report.text import plain

        print(f"nccl-doctor: {plain(str(error))}", file=sys.stderr)
        sys.exit(error.status)
