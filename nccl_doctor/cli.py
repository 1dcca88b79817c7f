"""The command line. Each command imports what it needs, so that none waits for the imports of another."""

import gc
import math
import sys
from contextlib import closing
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from .errors import DoctorError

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
        typer.Option(metavar="DIR", help="Where evidence goes. Default: nccl-doctor-runs/<time>."),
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
) -> None:
    """Run a job and diagnose it if it stalls or crashes.

    Example: nccl-doctor run --kill-after 60 -- torchrun --nproc-per-node 8 train.py
    """
    from .launch.run import run as run_job
    from .launch.watchdog import Policy

    raise typer.Exit(run_job(command, run_dir, Policy(stall_after, kill_after, kill_on is KillOn.proven), grace))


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
    if json:
        from .report import as_json

        print(as_json.render(verdict))
    else:
        from .report import text

        text.show(verdict, sys.stdout)
    raise typer.Exit(0 if verdict.kind == "healthy" else 1)


def main() -> None:
    try:
        app(prog_name="nccl-doctor")
    except DoctorError as error:
        from .report.text import plain

        print(f"nccl-doctor: {plain(str(error))}", file=sys.stderr)
        sys.exit(error.status)
