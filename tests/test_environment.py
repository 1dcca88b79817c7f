from pathlib import Path

import pytest

from nccl_doctor.launch.environment import job_environment
from nccl_doctor.runfiles import RunDir


def environment(**given):
    return job_environment({"HOME": "/nonexistent", **given}, RunDir(Path("/runs/1")), Path("/local/log-1"))


def test_logging_and_the_flight_recorder_are_on():
    found = environment()
    assert (found["NCCL_DEBUG"], found["TORCH_DISTRIBUTED_DEBUG"]) == ("INFO", "INFO")
    assert found["TORCH_FR_BUFFER_SIZE"] == found["TORCH_NCCL_TRACE_BUFFER_SIZE"] == "2000"
    assert found["NCCL_DEBUG_FILE"] == "/local/log-1/nccl.%h.%p.log"
    assert not {"NCCL_DEBUG_SUBSYS", "TORCH_NCCL_DEBUG_INFO_PIPE_FILE"} & found.keys()


@pytest.mark.parametrize(
    "name", ["NCCL_DEBUG", "NCCL_DEBUG_FILE", "TORCH_DISTRIBUTED_DEBUG", "TORCH_NCCL_DUMP_ON_TIMEOUT"]
)
def test_the_users_value_wins(name):
    assert environment(**{name: "mine"})[name] == "mine"


def test_a_user_who_set_nccl_debug_keeps_it_on_the_console():
    assert "NCCL_DEBUG_FILE" not in environment(NCCL_DEBUG="WARN")


def test_a_value_under_the_old_name_is_not_overridden_by_the_new_name():
    assert environment(TORCH_NCCL_TRACE_BUFFER_SIZE="0")["TORCH_FR_BUFFER_SIZE"] == "0"


def test_the_users_nccl_conf_wins(tmp_path):
    (tmp_path / ".nccl.conf").write_text("NCCL_DEBUG=WARN\n")
    assert "NCCL_DEBUG" not in environment(HOME=str(tmp_path))


@pytest.mark.parametrize(
    ("subsystems", "level"), [("ALL", "WARN"), ("init,coll", "WARN"), ("^INIT", "WARN"), ("NET,ALLOC", "INFO")]
)
def test_a_dormant_choice_of_subsystems_does_not_begin_to_log_every_call(subsystems, level):
    assert environment(NCCL_DEBUG_SUBSYS=subsystems)["NCCL_DEBUG"] == level


def test_the_probe_goes_before_the_users_pythonpath():
    assert environment(PYTHONPATH="/a:/b")["PYTHONPATH"] == "/runs/1/probe:/a:/b"
    assert environment()["PYTHONPATH"] == "/runs/1/probe"
