"""What the tests and the benchmark expect of slow_job.py."""

from pathlib import Path

SLOW_JOB = Path(__file__).with_name("slow_job.py")
PARTS = {
    "loader": "in its DataLoader",
    "forward": "in its forward pass",
    "backward": "in its backward pass",
    "optimizer": "in its optimizer",
    "checkpoint": "in saving a checkpoint",
    "gc": "in garbage collection",
    "code": "in its own code",
}


def line_of(part):
    return next(n for n, text in enumerate(SLOW_JOB.read_text().splitlines(), 1) if text.endswith(f"# slow: {part}"))


def until_named(run, accept=lambda straggler: True):
    """Waits until the running job's verdict has such a straggler first, and returns it."""
    return run.until_verdict(lambda verdict: verdict["stragglers"] and accept(verdict["stragglers"][0]))["stragglers"][
        0
    ]
