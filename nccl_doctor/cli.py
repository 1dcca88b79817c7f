"""The command line. Each command imports its own modules when it runs, so that `run` starts the job quickly."""

import gc
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NoReturn

import typer

from . import cli_help
from .cli_help import directory_option, examples, option, seconds_option
from .errors import DoctorError

if TYPE_CHECKING:
    from .diagnosis import Case
    from .model import Verdict
    from .report.progress import ProgressLine

# pyproject.toml reads the version from here, so that a checkout that is not installed knows it too.
__version__ = "0.1.0"

MAX_ALIASES_SHOWN = 8

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,  # Plain help and errors: they read well in a job's log, and rich is slow to import.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(ctx: typer.Context, wanted: bool) -> None:
    if wanted and not ctx.resilient_parsing:  # Parsing is "resilient" during Tab completion.
        print(f"nccl-doctor {__version__}")
        raise typer.Exit


@app.callback(
    epilog=examples("""
    # Watch a job
    nccl-doctor run -- torchrun --nproc-per-node 8 train.py

    # Diagnose a Slurm job that is stuck now, or one that left a log
    nccl-doctor attach --job 8841
    nccl-doctor analyze slurm-8841.out

    # Set up Tab completion for bash, zsh or fish
    nccl-doctor --install-completion zsh

    # See a command's options and more examples
    nccl-doctor run --help
    """)
)
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Name the rank that made a distributed training job hang, its line and the reason."""


@app.command(
    context_settings={"allow_interspersed_args": False},
    options_metavar="[OPTIONS] --",
    epilog=examples(r"""
    # Report a hang, and leave the job running
    nccl-doctor run -- torchrun --nproc-per-node 8 train.py

    # On all nodes of a Slurm job: end it a minute after a proven hang
    nccl-doctor run --kill-after 60 --kill-on proven -- srun python train.py

    # Send each verdict by mail
    nccl-doctor run --on-verdict 'mail -s "Job stalled" "$USER"' -- \
        torchrun --nproc-per-node 8 train.py

    # On each node. If the nodes share no directory, first set
    # NCCL_DOCTOR_LINK=gpu-a01:29600 and NCCL_DOCTOR_SECRET on all of them
    nccl-doctor run -- torchrun --nnodes 4 --nproc-per-node 8 \
        --rdzv-backend c10d --rdzv-endpoint gpu-a01:29400 train.py
    """),
)
def run(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", hidden=True)],
    run_dir: Annotated[
        Path | None,
        directory_option("Where evidence goes. Default: nccl-doctor-runs/<job id or time>."),
    ] = None,
    stall_after: Annotated[
        float | None,
        seconds_option(
            "Report a rank that keeps others waiting this long. "
            "Default: 30, or more once the job has recovered from a long pause."
        ),
    ] = None,
    kill_after: Annotated[
        float | None,
        seconds_option("End the job if it is still stalled this long after the verdict. Default: never."),
    ] = None,
    kill_on: Annotated[
        Literal["proven", "any"],
        typer.Option(
            metavar="proven|any", help="Which verdicts end the job. `proven` spares one that may only be slow."
        ),
    ] = "any",
    grace: Annotated[
        float | None,
        seconds_option("Time that the job gets to end after Ctrl-C or SIGTERM. Default: 30, or 5 if it is stalled."),
    ] = None,
    on_verdict: Annotated[
        str | None,
        option(
            metavar="COMMAND",
            help="A shell command to run when a verdict is reported or withdrawn, and before any kill. "
            "$NCCL_DOCTOR_VERDICT names a file with the verdict as JSON, which is also its stdin.",
        ),
    ] = None,
    on_verdict_timeout: Annotated[float, seconds_option("Time limit for the --on-verdict command.")] = 60.0,
    job_id: Annotated[
        str | None,
        option(
            metavar="ID",
            help="Launchers with the same ID on several nodes watch one job. Default: from Slurm or torchrun.",
        ),
    ] = None,
    tui: Annotated[bool, typer.Option("--tui", help="Open the TUI over the job when it stalls.")] = False,
) -> None:
    """Run a job and diagnose it if it stalls or crashes.

    COMMAND is the job, as you would start it. Exits with the job's status, or 124 if it ended the job itself.
    """
    from .launch.hook import HookOptions
    from .launch.run import run as run_job
    from .launch.stall_policy import Policy

    policy = Policy(stall_after, kill_after, kill_on == "proven")
    hook = HookOptions(on_verdict, on_verdict_timeout)
    raise typer.Exit(run_job(command, run_dir, policy, grace, hook, job_id, tui))


# Arguments are described in each command's docstring. Typer's own list of them would show their Python types.
Paths = Annotated[list[Path], typer.Argument(metavar="PATH", hidden=True)]
WorldSize = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="The number of ranks, where the logs do not show it.")
]
AttemptNumber = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Which of several attempts. Default: the last that failed.")
]


@app.command(
    epilog=examples("""
    # A job's log and its Flight Recorder dumps
    nccl-doctor analyze slurm-8841.out dumps/

    # The directory of a `run`, as JSON and as a page
    nccl-doctor analyze nccl-doctor-runs/slurm-8841 --json --html hang.html

    # A log from a pipe
    kubectl logs trainer-0 | nccl-doctor analyze - --world-size 16
    """),
)
def analyze(
    paths: Paths,
    json: Annotated[bool, typer.Option("--json", help="Print the verdict as JSON.")] = False,
    html: Annotated[
        Path | None, option(metavar="FILE", help="Also write the findings as one self-contained page.")
    ] = None,
    world_size: WorldSize = None,
    attempt: AttemptNumber = None,
) -> None:
    """Diagnose a job from its logs, dumps or run directory.

    Each PATH is a run directory, a log, a dump, a bundle, an archive, or - for stdin.

    Exits 0 if the job was healthy, 1 if not, and 2 without usable evidence.
    """
    case = _diagnose(paths, world_size, attempt)
    if html is not None:
        from . import export

        export.save(export.checked(html, paths, export.PAGES), export.as_page(case))
    _report_and_exit(case.verdict, json)


@app.command(
    epilog=examples("""
    # The directory of a `run`, which may still be going
    nccl-doctor tui nccl-doctor-runs/slurm-8841

    # A job's log and its Flight Recorder dumps
    nccl-doctor tui slurm-8841.out dumps/
    """),
)
def tui(
    paths: Paths,
    world_size: WorldSize = None,
    attempt: AttemptNumber = None,
    over_job: Annotated[bool, typer.Option("--over-job", hidden=True)] = False,
) -> None:
    """Explore a stalled job, live or from its files.

    PATH is as for `analyze`. Without a terminal, this command prints what `analyze` prints.
    """
    from .diagnosis import open_case
    from .tui import terminal
    from .tui.session import Follower, shorten_collections

    follower = Follower(paths, lambda: open_case(paths, world_size, attempt))
    case = _diagnose(paths, world_size, attempt)
    if not terminal.claim():
        _report_and_exit(case.verdict, json=False)
    from .tui.app import DoctorApp

    screen = DoctorApp(follower.first(case), follower if case.run is not None else None, over_job)
    shorten_collections()
    screen.run()
    raise typer.Exit(screen.return_code or int(screen.session.case.verdict.kind != "healthy"))


@app.command(
    epilog=examples("""
    # The directory of a `run`
    nccl-doctor bundle nccl-doctor-runs/slurm-8841 -o hang.tar.gz

    # A log, without the names of hosts, users and the project
    nccl-doctor bundle slurm-8841.out -o hang.zip --anonymize --replace apollo
    """),
)
def bundle(
    paths: Paths,
    output: Annotated[Path, option("--output", "-o", metavar="FILE", help="The .tar.gz or .zip to write.")],
    anonymize: Annotated[
        bool, typer.Option("--anonymize", "--anonymise", help="Replace the names of hosts and users, and IP addresses.")
    ] = False,
    replace: Annotated[
        list[str] | None, option(metavar="NAME", help="Replace this word too. It implies --anonymize.")
    ] = None,
    world_size: WorldSize = None,
) -> None:
    """Write one archive for a bug report.

    PATH is as for `analyze`. `analyze` and `tui` read the archive, and give the same verdict.
    """
    from . import export
    from .evidence.load import gather
    from .model.text import plain

    target = export.checked(output, paths, export.BUNDLES)
    with _start_reading() as progress:
        gathered = gather(paths, world_size, progress)
        made = export.bundle.archive(gathered, output.suffix == ".zip", anonymize or bool(replace), replace or ())
    export.save(target, made.data)
    print(plain(f"Wrote {output} ({len(made.data) / 1024:,.0f} KiB). {made.verdict.summary}"), file=sys.stderr)
    if made.replaced:
        print(plain(_describe_aliases(made.replaced)), file=sys.stderr)
    if anonymize or replace:
        print("A name in free text may have been missed: read evidence.json, and add --replace.", file=sys.stderr)


def _describe_aliases(aliases: dict[str, str]) -> str:
    pairs = [f"{name} by {alias}" for name, alias in sorted(aliases.items())]
    shown = pairs[:MAX_ALIASES_SHOWN]
    if len(pairs) > len(shown):
        shown.append(f"and {len(pairs) - len(shown)} more")
    return f"Replaced {', '.join(shown)}."


def _diagnose(paths: list[Path], world_size: int | None, attempt: int | None) -> "Case":
    from .diagnosis import open_case

    with _start_reading() as progress:
        return open_case(paths, world_size, attempt, progress)


def _start_reading() -> "closing[ProgressLine]":
    from .report.progress import ProgressLine

    # Large evidence makes millions of objects and almost no reference cycles, so frequent collections only cost time.
    gc.set_threshold(100_000)
    return closing(ProgressLine(sys.stderr))


@app.command(
    epilog=examples("""
    # A Slurm job, on all its nodes
    nccl-doctor attach --job 8841

    # A job on this machine, by the pid of its torchrun
    nccl-doctor attach --pid 4100 --json
    """),
)
def attach(
    pid: Annotated[
        int | None,
        typer.Option("--pid", metavar="PID", min=1, help="torchrun, another launcher, or any rank, on this machine."),
    ] = None,
    job: Annotated[str | None, option(metavar="SLURM_JOB_ID", help="A running Slurm job.")] = None,
    run_dir: Annotated[Path | None, directory_option("Where evidence goes. Default: nccl-doctor-runs/<time>.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the verdict as JSON.")] = False,
    samples: Annotated[int, typer.Option(metavar="N", min=2, max=100, help="How many times to sample each rank.")] = 4,
    interval: Annotated[float, seconds_option("Time between samples.")] = 1.0,
) -> None:
    """Diagnose a running job started without nccl-doctor.

    Give --pid or --job. The job is left as it is. Exits 0 if it is healthy, 1 if not, and 2 without usable evidence.
    """
    from .launch.attach import Sampling
    from .launch.attach import attach as attach_to
    from .launch.console import shown

    verdict, run = attach_to(pid, job, run_dir, Sampling(samples, interval))
    _report_and_exit(verdict, json, f"nccl-doctor tui {shown(run.path)}")


@app.command(
    epilog=examples(r"""
    # This machine, with the job's own Python
    nccl-doctor check --python .venv/bin/python

    # Two nodes of a Slurm cluster
    srun --nodes 2 --ntasks-per-node 1 nccl-doctor check

    # Is it the code or the cluster? Find a bad node or link
    srun --nodes 16 --ntasks-per-node 1 --gpus-per-node 8 \
        nccl-doctor check --links

    # The same under torchrun, on each node
    torchrun --nnodes 4 --rdzv-backend c10d --rdzv-endpoint gpu-a01:29400 \
        --no-python nccl-doctor check --links
    """),
)
def check(
    python: Annotated[
        str | None, option(metavar="PATH", help="The job's Python. Default: the first on PATH that has torch.")
    ] = None,
    run_dir: Annotated[
        Path | None,
        directory_option(
            "The directory that `run` will get. With --links, one that all nodes share. Default: nccl-doctor-runs."
        ),
    ] = None,
    links: Annotated[
        bool, typer.Option("--links", help="Test collectives within each node and between nodes instead.")
    ] = False,
    backend: Annotated[
        Literal["nccl", "gloo"] | None,
        typer.Option(metavar="nccl|gloo", help="With --links: what to test. Default: nccl if there are GPUs."),
    ] = None,
    timeout: Annotated[
        float | None, seconds_option("With --links: the time limit of each test. Default: 60 on nccl, 20 on gloo.")
    ] = None,
    all_pairs: Annotated[
        bool, typer.Option("--all-pairs", help="With --links: test every pair, even of more than 8 nodes.")
    ] = False,
    json: Annotated[bool, typer.Option("--json", help="With --links: print the verdict as JSON.")] = False,
) -> None:
    """Test that diagnosis will work here, or find a bad node.

    Says what to fix, and exits 0 if diagnosis will work and 1 if not.

    With --links, it runs small collectives to single out a node or a link that fails or is slow. Start it with srun or
    torchrun, or alone for one node. Exits 0 if all is well, 1 if not, and 2 if it cannot run.
    """
    if links:
        from .links.command import Options, check_links

        if timeout == 0:
            raise typer.BadParameter("it must be more than 0", param_hint="'--timeout'")
        raise typer.Exit(check_links(Options(python, run_dir, backend, timeout, all_pairs, json)))
    given = {"--backend": backend, "--timeout": timeout is not None, "--all-pairs": all_pairs, "--json": json}
    if flag := next((flag for flag, value in given.items() if value), None):
        raise DoctorError(f"{flag} needs --links.")
    from .launch import check as checks

    results = checks.check(python, run_dir)
    print(checks.render(results), end="", flush=True)
    raise typer.Exit(int(any(result.state == "FAIL" for result in results)))


@app.command(
    epilog=examples("""
    # The runs that were started from this directory
    nccl-doctor history

    # Two projects' runs, as JSON
    nccl-doctor history /scratch/apollo /scratch/gemini --json
    """),
)
def history(
    directories: Annotated[list[Path] | None, typer.Argument(metavar="[DIR]...", hidden=True)] = None,
    json: Annotated[bool, typer.Option("--json", help="Print all runs and hosts as JSON.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="List every run, and not only the latest.")] = False,
) -> None:
    """List past runs, and the hosts that keep being implicated.

    Each DIR is searched for run directories, at any depth. The default is nccl-doctor-runs.

    Exits 0, or 2 if it finds no run.
    """
    import shutil

    import msgspec

    from .history import listing, text

    found = listing.history(directories or [Path("nccl-doctor-runs")])
    if json:
        print(msgspec.json.format(msgspec.json.encode(found), indent=2).decode())
    else:
        print(text.render(found, everything, shutil.get_terminal_size().columns if sys.stdout.isatty() else None))


def _report_and_exit(verdict: "Verdict", json: bool, more: str = "") -> NoReturn:
    if json:
        from .report import as_json

        print(as_json.render(verdict))
    else:
        from .report import text

        text.show(verdict, sys.stdout, more)
    raise typer.Exit(0 if verdict.kind == "healthy" else 1)


def main() -> None:
    try:
        cli_help.run_app(app)
    except DoctorError as error:
        from .model.text import plain

        print(f"nccl-doctor: {plain(str(error))}", file=sys.stderr)
        sys.exit(error.status)
