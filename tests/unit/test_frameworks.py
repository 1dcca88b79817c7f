"""The frameworks' tables, on stacks whose files and functions are those of the real packages."""

import pytest
from msgspec.structs import replace

from nccl_doctor import analyze, frameworks
from nccl_doctor.analysis import assess, phases
from nccl_doctor.analysis.waitgraph.stacks import place
from nccl_doctor.evidence.frames import origin
from nccl_doctor.model import Call, Loader, Outcome, Sample, Stack, Transition
from tests.support.jobs import asleep, call, job, rank, verdict
from tests.support.trainer_stacks import EPOCH, FSDP, GATHER, STEP_END, TRAIN, stack

TRAIN_4 = TRAIN  # In version 4, that function holds the whole loop.
BETWEEN_STEPS = f"{EPOCH},_maybe_log_save_evaluate"
EVALUATE = f"{BETWEEN_STEPS},_evaluate,evaluate"
GENERATE = "transformers/generation/utils.py:generate,_sample transformers/models/llama/modeling_llama.py:forward"
GRPO = f"{EPOCH} trl/trainer/grpo_trainer.py:training_step transformers/trainer.py:training_step"
SCORE = f"{GRPO} trl/trainer/grpo_trainer.py:_prepare_inputs,_generate_and_score_completions"
SAVE = f"{BETWEEN_STEPS},_save_checkpoint,save_model,_save transformers/modeling_utils.py:save_pretrained"
GOES_FIRST = "accelerate/state.py:main_process_first,_goes_first,wait_for_everyone"
PREPARE = "train.py:main trl/trainer/sft_trainer.py:__init__,_prepare_dataset"
DCP = "train.py:main torch/distributed/checkpoint/state_dict_saver.py:save"
TITAN = "train.py:main torchtitan/trainer.py:train"


@pytest.mark.parametrize(
    ("frames", "text"),
    [
        (f"{EPOCH},training_step accelerate/accelerator.py:backward", "Transformers: training step"),
        (
            f"{TRAIN_4},training_step,compute_loss {FSDP}",
            "Transformers: training step; FSDP: gathering parameters for forward",
        ),
        (f"{TRAIN_4},get_batch_samples,_get_num_items_in_batch {GATHER}", "Transformers: loading a batch"),
        (f"{TRAIN_4},_maybe_log_save_evaluate,_nested_gather", "Transformers: logging"),
        (f"{TRAIN_4},store_flos", "Transformers: training"),
        (f"{TRAIN},_finalize_training,store_flos", "Transformers: end of training"),
        (f"{TRAIN},_prepare_for_training accelerate/accelerator.py:prepare", "Transformers: start-up"),
        (f"{EVALUATE},evaluation_loop {GATHER}", "Transformers: evaluation"),
        (
            f"{EVALUATE},evaluation_loop train.py:compute_metrics {GATHER}",
            "Transformers: evaluation; Accelerate: gathering metrics",
        ),
        (
            f"{EVALUATE},evaluation_loop train.py:compute_metrics torchmetrics/metric.py:wrapped_func,sync",
            "Transformers: evaluation; torchmetrics: syncing a metric",
        ),
        (
            f"{EVALUATE},evaluation_loop transformers/trainer_seq2seq.py:prediction_step {GENERATE}",
            "Transformers: generation",
        ),
        (
            f"{EVALUATE} transformers/trainer_callback.py:on_evaluate,call_event train.py:on_evaluate",
            "Transformers: callback on_evaluate",
        ),
        (f"{STEP_END} transformers/trainer.py:evaluate,evaluation_loop", "Transformers: evaluation"),
        (f"{STEP_END} {GENERATE}", "Transformers: generation"),
        (SAVE, "Transformers: saving"),
        (f"{SCORE},_calculate_rewards train.py:reward", "TRL: computing rewards; Transformers: training step"),
        (
            f"{SCORE},_generate trl/generation/vllm_generation.py:sync_weights",
            "TRL: sending weights to vLLM; Transformers: training step",
        ),
        (
            f"{EPOCH},training_step trl/trainer/dpo_trainer.py:compute_loss,_compute_loss {GATHER}",
            "TRL: computing the loss; Transformers: training step",
        ),
        (f"{PREPARE} {GOES_FIRST}", "TRL: preparing the dataset; Accelerate: main_process_first"),
        (
            "train.py:main torchmetrics/metric.py:forward,_forward_full_state_update,wrapped_func,sync",
            "torchmetrics: syncing a step",
        ),
        (f"{TITAN},train_step torchtitan/distributed/utils.py:dist_sum_tensor", "torchtitan: training step"),
        (f"{TITAN},train_step,microbatch_generator train.py:__iter__", "torchtitan: loading a batch"),
    ],
)
def test_the_phase_of_a_stack(frames, text):
    assert phases.text(stack(frames)) == text


@pytest.mark.parametrize(
    "file",
    [
        "/home/ann/project/trainer.py",
        "/home/ann/experiments/transformers/trainer.py",
        "/home/ann/my_transformers/trainer_callback.py",
        "/home/ann/transformers/examples/pytorch/question-answering/trainer_qa.py",
        "/home/ann/trl/examples/scripts/grpo.py",
        "/home/ann/torchtitan/torchtitan/models/llama3/model.py",
    ],
)
def test_the_users_own_file_is_the_place_and_has_no_phase(file):
    frames = stack(f"train.py:main {file}:evaluate")
    assert (place(frames).file, phases.text(frames)) == (file, "")
    assert frameworks.owners(frames) == set()


@pytest.mark.parametrize("file", ["/home/ann/transformers/src/transformers/trainer.py", "transformers/trainer.py"])
def test_a_checkout_and_a_path_that_py_spy_shortened_are_the_frameworks(file):
    assert origin(file) == "library"


def absent_in(frames, awaited=f"{EPOCH},training_step", **outcome):
    """Rank 0 has been on this stack for a minute, and two others wait for it."""
    samples = [Sample(time, calls=4, stacks=(Stack(stack(frames)),)) for time in (1.0, 2.0)]
    calls = [replace(call(), path=stack(awaited))] * 5
    waiters = (rank(number, calls, completed=4) for number in (1, 2))
    return job(asleep(0, samples=samples), *waiters, outcome=Outcome(**outcome))


@pytest.mark.parametrize(
    ("frames", "awaited"),
    [
        (SAVE, f"{EPOCH},training_step"),
        (f"{STEP_END} {GENERATE}", f"{EPOCH},training_step"),
        (f"{SCORE},_generate {GENERATE}", f"{SCORE},_generate {GATHER}"),
        (f"{PREPARE} datasets/arrow_dataset.py:map", f"{PREPARE} {GOES_FIRST}"),
        (f"{DCP},_save_state_dict,write_data", f"{DCP},_save_state_dict"),
        ("train.py:tokenize", "train.py:main transformers/training_args.py:main_process_first"),
    ],
)
def test_a_phase_that_is_slow_by_design_is_reported_late(frames, awaited):
    by_default = assess(absent_in(frames, awaited))
    assert (by_default.verdict.kind, by_default.due_in) == ("healthy", 540)

    asked = verdict(absent_in(frames, awaited, patience=10, explicit=True))
    assert (asked.culprits, asked.confidence) == ([0], "likely")
    assert "If it is only slow, all is well" in asked.fix


@pytest.mark.parametrize("awaited", [f"{BETWEEN_STEPS},_save_checkpoint", f"{STEP_END} {GENERATE}"])
def test_that_the_others_save_or_generate_does_not_excuse_a_rank(awaited):
    assert verdict(absent_in(STEP_END, awaited)).culprits == [0]


@pytest.mark.parametrize(
    ("frames", "fix"),
    [(STEP_END, "what that callback waits for"), (f"{SCORE},_calculate_rewards train.py:reward", "reward function")],
)
def test_a_rank_that_stays_in_the_users_function_gets_advice_for_it(frames, fix):
    assert fix in verdict(absent_in(frames)).fix


@pytest.mark.parametrize(
    ("frames", "line", "text"),
    [
        (f"{EVALUATE},evaluation_loop", "metrics = self.compute_metrics(", "Transformers: compute_metrics"),
        (BETWEEN_STEPS, "self._save_checkpoint(model, trial)", "Transformers: saving"),
        (f"{SCORE},_calculate_rewards", "rewards_per_func = gather(rewards_per_func)", "TRL: gathering rewards"),
    ],
)
def test_a_phase_that_only_the_line_shows(frames, line, text):
    innermost, *rest = stack(frames)
    assert phases.text([replace(innermost, source=line), *rest]).startswith(text)


def stepping(number, *calls):
    """A rank that made these calls, each given as its name, stack and step, and waits in the last."""
    made = [replace(call(name), path=stack(frames)) for name, frames, _ in calls]
    process = rank(number, made, completed=len(made) - 1, steps=calls[-1][2])
    return replace(process, ops=[replace(op, step=step) for op, (*_, step) in zip(process.ops, calls, strict=True)])


@pytest.mark.parametrize(
    ("loop", "earlier_step", "unit"),
    [
        (
            f"{EVALUATE},evaluation_loop transformers/trainer_seq2seq.py:prediction_step {GENERATE}",
            3,
            "evaluation batches",
        ),
        (f"{STEP_END} {GENERATE}", 3, "generation steps"),
        (f"{SCORE},_generate {GENERATE}", 2, "steps"),
    ],
    ids=["Seq2SeqTrainer", "generate", "a further step of GRPO"],
)
def test_what_a_rank_with_a_longer_loader_ran_more_of(loop, earlier_step, unit):
    earlier = [("all_gather", loop, earlier_step)] * 3
    last = [("barrier", "train.py:main", 3)] * 2 + [("all_gather", loop, 3)]
    ranks = [stepping(number, *earlier, now) for number, now in enumerate(last)]
    batch, inside = Call("batch", "", path=stack(loop)), ranks[2].ops[-1].call
    trail = [Transition(batch, inside, 3, 1, 0), Transition(inside, batch, 3, 1, 0)]
    ranks = [replace(one, trail=trail, loaders=[Loader(stack(loop), 3 + (one.rank == 2))]) for one in ranks]
    assert f"ran more {unit} than the others" in verdict(job(*ranks)).summary


def test_of_two_ranks_that_generate_different_lengths_neither_is_blamed():
    training, generating = ("all_gather", f"{EPOCH},training_step"), ("all_gather", f"{STEP_END} {GENERATE}", 6)
    both = [*((*training, step) for step in range(6)), generating, generating]
    found = verdict(job(stepping(0, *both, ("reduce_scatter", training[1], 7)), stepping(1, *both, generating)))
    assert (found.kind, found.culprits, found.suspects) == ("uneven-steps", [], [0, 1])
    assert "ran different numbers of generation steps" in found.summary
    assert found.why.startswith("Rank 0 has finished generation; rank 1 is still in it")
    assert "synced_gpus=True" in found.fix


def test_a_call_that_was_skipped_before_generating_is_not_put_down_to_generating():
    training, generating = ("all_gather", f"{EPOCH},training_step", 6), ("all_gather", f"{STEP_END} {GENERATE}", 6)
    short = stepping(0, training, generating, generating, ("reduce_scatter", training[1], 7))
    found = verdict(job(short, stepping(1, training, training, generating, generating)))
    assert found.kind != "healthy"
    assert "generation steps" not in found.summary
    assert "finished generation" not in found.why


def test_stacks_from_py_spy_show_the_reward_function_and_the_phases(tmp_path):
    waiting = f"{SCORE},_calculate_rewards {GATHER} torch/distributed/distributed_c10d.py:all_gather"
    for number, frames in enumerate([waiting, waiting, f"{SCORE},_calculate_rewards trainer.py:judge"]):
        lines = [f"Process {100 + number}: python train.py", "Python v3.11.7", "", 'Thread 1 (idle): "MainThread"']
        lines += [f"    {f.function} ({f.file.split('-packages/')[-1]}:{f.line})" for f in stack(frames)]
        (tmp_path / f"rank{number}.txt").write_text("\n".join(lines) + "\n")
    row = analyze(tmp_path).positions[0]
    assert (row.ranks, row.file) == ([2], "/job/trainer.py")
    assert row.phase == "TRL: computing rewards; Transformers: training step"
