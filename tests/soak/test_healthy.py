"""Every healthy scenario that needs only torch, and the jobs of `test_false_alarms`, again and again."""

import pytest

from ..expectations import HEALTHY, TWINNED, expected, ranks_in
from ..harness import forked
from ..test_false_alarms import (  # noqa: F401
    RECORDS_VERDICTS,
    reported,
    test_a_job_that_is_suspended_and_resumed_is_not_reported,
    test_a_job_that_works_on_without_visible_collectives_is_never_ended,
)


@pytest.mark.parametrize("script", [*HEALTHY, *TWINNED], ids=lambda script: script.stem)
def test_it_is_never_called_a_proven_hang(doctor, script):
    want = expected(script)
    command = forked(int(want.get("ranks", 4)), script, *want.get("twin", "").split())
    # So short a patience has the job looked at whenever it is held up at all.
    run = doctor(command, "--stall-after", "1", "--kill-after", "0", "--kill-on", "proven", *RECORDS_VERDICTS)
    if "slow" in want:
        run.until_verdict(lambda verdict: verdict["culprits"] == ranks_in(want["slow"]))
        run.resume()
    assert (run.wait(), run.verdict["kind"]) == (0, "healthy"), run.stderr
    assert [verdict for verdict in reported(run) if verdict["confidence"] == "proven"] == []
