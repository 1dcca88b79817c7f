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
    from .case import Case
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
    tui: Annotated[bool, typer.Option("--tui", help="Open the TUI over the job when it stalls.")] = False,
) -> None:
    """Run a job and diagnose it if it stalls or crashes.

    Example: nccl-doctor run --kill-after 60 -- torchrun --nproc-per-node 8 train.py
    """
    from .launch.hook import HookOptions
    from .launch.run import run as run_job
    from .launch.watchdog import Policy

    policy = Policy(stall_after, kill_after, kill_on is KillOn.proven)
    hook = HookOptions(on_verdict, on_verdict_timeout)
    raise typer.Exit(run_job(command, run_dir, policy, grace, hook, job_id, tui))


Paths = Annotated[
    list[Path],
    typer.Argument(metavar="PATH", help="Run directories, logs, dumps, bundles, archives, or - for stdin."),
]
WorldSize = Annotated[int | None, typer.Option(metavar="N", help="The number of ranks, where the logs do not show it.")]
AttemptNumber = Annotated[
    int | None, typer.Option(metavar="N", help="Which of several attempts, from 1. Default: the last that failed.")
]


@app.command()
def analyze(
    paths: Paths,
    json: Annotated[bool, typer.Option("--json", help="Print the verdict as JSON.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the findings as one self-contained page.")
    ] = None,
    world_size: WorldSize = None,
    attempt: AttemptNumber = None,
) -> None:
    """Diagnose a job from what it left behind. Exits 0 if it was healthy, 1 if not, and 2 without usable evidence.

    Example: nccl-doctor analyze slurm-123.out dumps/
    """
    case = _open(paths, world_size, attempt)
    if html is not None:
        from . import export

        export.save(export.checked(html, paths, export.PAGES), export.as_page(case))
    _print(case.verdict, json)


@app.command()
def tui(
    paths: Paths,
    world_size: WorldSize = None,
    attempt: AttemptNumber = None,
    over_job: Annotated[bool, typer.Option("--over-job", hidden=True)] = False,
) -> None:
    """Explore a stalled job, live or from what it left behind. Without a terminal, this is `analyze`.

    Example: nccl-doctor tui nccl-doctor-runs/2026-03-02T101507
    """
    from .case import open_case
    from .tui import terminal
    from .tui.session import Follower, shorten_collections

    follower = Follower(paths, lambda: open_case(paths, world_size, attempt))
    case = _open(paths, world_size, attempt)
    if not terminal.claim():
        _print(case.verdict, json=False)
    from .tui.app import DoctorApp

    screen = DoctorApp(follower.first(case), follower if case.run is not None else None, over_job)
    shorten_collections()
    screen.run()
    raise typer.Exit(screen.return_code or int(screen.session.case.verdict.kind != "healthy"))


@app.command()
def bundle(
    paths: Paths,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="A .tar.gz, or a .zip.")],
    anonymize: Annotated[
        bool, typer.Option("--anonymize", "--anonymise", help="Replace the names of hosts and users, and IP addresses.")
    ] = False,
    replace: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Replace this word too. It implies --anonymize.")
    ] = None,
    world_size: WorldSize = None,
) -> None:
    """Write one archive for a bug report. `analyze` and `tui` read it, and give the same verdict.

    Example: nccl-doctor bundle nccl-doctor-runs/slurm-123 -o hang.tar.gz --anonymize
    """
    from . import export
    from .report.text import plain

    target = export.checked(output, paths, export.BUNDLES)
    gathered = _open(paths, world_size, None).gathered
    made = export.bundle.archive(gathered, output.suffix == ".zip", anonymize or bool(replace), replace or ())
    export.save(target, made.data)
    print(plain(f"Wrote {output} ({len(made.data) / 1024:,.0f} KiB). {made.verdict.summary}"), file=sys.stderr)
    if made.replaced:
        pairs = [f"{name} by {alias}" for name, alias in sorted(made.replaced.items())]
        print(
            plain(f"Replaced {', '.join(pairs[:8])}{f', and {len(pairs) - 8} more' * (len(pairs) > 8)}."),
            file=sys.stderr,
        )
    if anonymize or replace:
        print("A name in free text may have been missed: read evidence.json, and add --replace.", file=sys.stderr)


def _open(paths: list[Path], world_size: int | None, attempt: int | None) -> "Case":
    from .case import open_case
    from .report.progress import ProgressLine

    gc.set_threshold(100_000)  # Large evidence is millions of objects, and almost no cycles.
    with closing(ProgressLine(sys.stderr)) as progress:
        return open_case(paths, world_size, attempt, progress)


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
    _print(verdict, json, f"nccl-doctor tui {shown(run.path)}")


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
