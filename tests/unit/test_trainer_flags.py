"""A callback that sets a flag of TrainerControl on some ranks only: what the probe counts, and the verdict."""

import dataclasses
import types

import pytest
from msgspec.structs import replace

from nccl_doctor import frameworks
from nccl_doctor.analysis.blame import flags
from nccl_doctor.model import Call, Event, Failure, Transition
from nccl_doctor.node.probe import trainer_control
from tests.support.jobs import call, job, rank, verdict
from tests.support.trainer_stacks import EPOCH, STEP_END, TRAIN, stack

TRAINING = replace(call(), path=stack(f"{EPOCH},training_step"))
ENDING = replace(call("all_gather"), path=stack(f"{TRAIN},_finalize_training,store_flos"))
SAVING = replace(call("all_gather"), path=stack(f"{EPOCH},_maybe_log_save_evaluate,_save_checkpoint,store_flos"))
STOP, SAVE = "should_training_stop", "should_save"


def was_set(flag, times=1, steps=40, frames=STEP_END):
    return Transition(None, Call(flag, "", path=stack(frames)), times, steps, steps)


def trainer(number, now, *settings, **fields):
    """A rank that is in this call after 40 steps."""
    trail = [Transition(None, TRAINING, 4, 1, 0), *settings]
    return rank(number, [TRAINING] * 4 + [now], completed=4, trail=trail, steps=40, **fields)


def test_of_two_ranks_the_one_whose_callback_stopped_is_named():
    found = verdict(job(trainer(0, TRAINING), trainer(1, ENDING, was_set(STOP))))
    assert (found.kind, found.culprits, found.blame) == ("uneven-steps", [1], "likely")
    assert "On rank 1, on_step_end at train.py:11 set control.should_training_stop after 40 backward" in found.why
    assert 11 in [site.line for site in found.sites]
    assert "on every rank in the same step" in found.fix


def test_the_one_rank_that_did_not_stop_is_named():
    found = verdict(job(trainer(0, ENDING, was_set(STOP)), trainer(1, ENDING, was_set(STOP)), trainer(2, TRAINING)))
    assert found.culprits == [2]
    assert "did not set control.should_training_stop, and the others did" in found.summary


def test_a_librarys_own_callback_is_named_by_its_file():
    early = was_set(STOP, frames=f"{EPOCH} transformers/trainer_callback.py:call_event,on_evaluate")
    found = verdict(job(trainer(0, TRAINING), trainer(1, ENDING, early)))
    assert "on_evaluate at trainer_callback.py:11 set" in found.why


def test_a_save_by_the_clock_that_came_a_step_early_on_one_rank():
    found = verdict(job(trainer(0, TRAINING, was_set(SAVE, 2, 10)), trainer(1, SAVING, was_set(SAVE, 3, 10))))
    assert (found.kind, found.culprits) == ("collective-mismatch", [1])
    assert "3 times there, and 2 times on rank 0" in found.why


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([was_set(STOP, frames=f"{STEP_END},agree")], [was_set(STOP)]),
        ([was_set(STOP + flags.UNREAD)], [was_set(STOP)]),
        ([], [was_set("should_log", steps=3)]),
    ],
    ids=["both set it", "one was given a tensor", "long ago"],
)
def test_a_flag_that_does_not_explain_the_hang_is_left_out(first, second):
    found = verdict(job(trainer(0, TRAINING, *first), trainer(1, ENDING, *second)))
    assert (found.culprits, found.suspects) == ([], [0, 1])
    assert "control." not in found.summary + found.why + found.fix


def test_a_rank_whose_counts_are_lost_is_not_said_to_have_left_the_flag_alone():
    found = verdict(job(replace(trainer(0, TRAINING), trail=[]), trainer(1, ENDING, was_set(STOP))))
    assert "control." not in found.summary + found.why


def test_an_exception_that_the_mismatch_caused_is_not_given_as_its_cause():
    """all_gather_object takes another call's data for a size, and cannot allocate that much."""
    gathering = replace(call("all_gather"), path=stack(STEP_END))
    frames = stack(f"{STEP_END} torch/distributed/distributed_c10d.py:all_gather_object")
    handling = Event("handling", 1.0, Failure("RuntimeError", "can't allocate memory", frames))
    found = verdict(job(trainer(0, gathering, events=[handling]), trainer(1, TRAINING), trainer(2, TRAINING)))
    assert "called all_gather where the others called all_reduce" in found.summary
    assert "each callback on every rank" in found.fix


class Unreadable:
    def __bool__(self):
        raise AssertionError("This would synchronise a GPU.")


def test_the_probe_counts_only_a_flag_that_the_users_code_switches_on(monkeypatch):
    @dataclasses.dataclass
    class Control:
        should_save: bool = False
        should_log: bool = False

    class DefaultFlow:
        def on_step_end(self, control):
            control.should_log = True

    counted = []
    monkeypatch.setattr(trainer_control, "_count", lambda flag, caller: counted.append((flag, caller.f_code)))
    trainer_control.install(types.SimpleNamespace(TrainerControl=Control, DefaultFlowCallback=DefaultFlow))
    control, tensor = Control(), Unreadable()

    def callback():
        DefaultFlow().on_step_end(control)
        control.should_log = control.should_save = control.other = True
        control.should_save = False
        control.should_save = tensor

    callback()
    assert counted == [(SAVE, callback.__code__), (SAVE + flags.UNREAD, callback.__code__)]
    assert vars(control) == {"should_save": tensor, "should_log": True, "other": True}


def test_the_probe_leaves_a_module_without_those_classes_alone(capsys):
    module = types.SimpleNamespace()
    trainer_control.install(module)
    assert (vars(module), capsys.readouterr().err) == ({}, "")


def test_the_probe_and_the_analysis_agree_on_the_names():
    assert (set(trainer_control.FLAGS), trainer_control.UNREAD) == (set(frameworks.FLAGS), flags.UNREAD)
