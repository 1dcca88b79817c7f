"""Reads the expected verdict from a scenario's docstring, and checks a run against it."""

import ast
import json
import re
from pathlib import Path

from tests.support.harness import SCENARIOS, analyze

# These depend on how torchrun starts ranks or ends them. On gloo the others are forked, which is much faster.
NEED_TORCHRUN = {"crash", "killed_rank", "never_joins", "uneven_batches", "different_shape", "stopped_rank"}


def expected(script):
    return dict(re.findall(r"^(\w+): (.*)$", ast.get_docstring(ast.parse(script.read_text())) or "", re.MULTILINE))


def ranks_in(text):
    return [int(rank) for rank in text.split()]


_JUDGED = sorted(script for script in SCENARIOS.glob("*.py") if "kind" in expected(script))
ONLY_ON_NCCL = [script for script in _JUDGED if script.stem.startswith("nccl_")]
SCRIPTS = [script for script in _JUDGED if script not in ONLY_ON_NCCL]
FAULTY = [script for script in SCRIPTS if expected(script)["kind"] != "healthy"]
HEALTHY = [script for script in SCRIPTS if expected(script)["kind"] == "healthy"]
WITH_FIX = [script for script in FAULTY if "fixed" in expected(script)]


def _is_absence(want):
    """Whether the fault is one that is reported only after --stall-after, so that a test must shorten that."""
    return want["kind"] in ("missing-rank", "rank-frozen", "rendezvous", "device-stall")


def flags_for(script):
    want = expected(script)
    if want.get("flags") == "none":
        return []
    return ["--stall-after", "5", "--kill-after", "0"] if _is_absence(want) else ["--kill-after", "0"]


def assert_fault_is_named(script, run):
    want, status = expected(script), run.wait()
    verdict = run.verdict
    assert (verdict["kind"], verdict["culprits"], verdict["suspects"]) == (
        want["kind"],
        ranks_in(want.get("culprits", "")),
        ranks_in(want.get("suspects", "")),
    ), run.stderr
    assert verdict["confidence"] == want.get("confidence", "likely" if _is_absence(want) else "proven")
    assert (verdict["blame"] == "undecided") == (not verdict["culprits"])
    lines = [Path(site["file"]).read_text().splitlines()[site["line"] - 1].strip() for site in verdict["sites"]]
    assert want["at"] in lines
    assert {site["rank"] for site in verdict["sites"]} == {*verdict["culprits"], *verdict["suspects"]}
    assert want.get("says", "") in verdict["summary"] + verdict["why"] + verdict["fix"]
    assert want.get("phase", "") in verdict["sites"][0]["phase"]
    assert want.get("phase", "") in run.stderr
    assert verdict["fix"]
    assert verdict["summary"] in run.stderr
    assert status != 0
    assert run.processes() == []


def check_fault(script, launch):
    run = launch(script, *flags_for(script))
    assert_fault_is_named(script, run)

    later = analyze(run.dir, "--json")
    assert (later.returncode, json.loads(later.stdout)) == (1, run.verdict)


def check_slow_rank(script, launch):
    run = launch(script, "--stall-after", "3", "--kill-after", "0", "--kill-on", "proven")
    slow = ranks_in(expected(script)["slow"])
    during = run.until_verdict(lambda verdict: verdict["culprits"] == slow)
    assert (during["confidence"], during["suspects"]) == ("likely", [])
    assert "may only be slow" in during["summary"]

    run.resume()
    assert run.wait() == 0, run.stderr
    assert (run.verdict["kind"], run.verdict["culprits"]) == ("healthy", [])
    assert "withdrawn" in run.stderr
    assert run.processes() == []
    assert analyze(run.dir).returncode == 0


def check_fixed_version(script, launch):
    run = launch(script, "--kill-after", "0", arguments=expected(script)["fixed"].split())
    assert run.wait() == 0, run.stderr
    assert (run.verdict["kind"], run.verdict["warnings"]) == ("healthy", [])
    # Tests that share a few cores do give each other's ranks pauses, so a job of many steps may get that note.
    said = [line for line in run.stderr.splitlines() if "nccl-doctor" in line]
    assert [line for line in said if "move from rank to rank" not in line] == []
