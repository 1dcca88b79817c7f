"""A trainer's world and an inference world, with a group across both, on NCCL."""

import pytest

from tests.support.several_worlds import CASES, FLAGS


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.on_nccl])
def test_the_verdict(name, launch, tmp_path):
    case = CASES[name]
    case.check(launch(case.script(tmp_path), *FLAGS, ranks=case.processes))
