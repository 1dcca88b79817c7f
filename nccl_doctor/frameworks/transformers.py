"""Transformers 4 and 5. Version 4 runs all of training in `_inner_training_loop`, which version 5 splits up."""

from .table import Flag, Framework, Phase

_TRAINER = r"/trainer(_seq2seq)?\.py"
_NOT_ONLY_FIRST = "on every rank, not under is_world_process_zero"
_EVENTS = (
    "on_init_end", "on_train_begin", "on_train_end", "on_epoch_begin", "on_epoch_end", "on_step_begin",
    "on_pre_optimizer_step", "on_optimizer_step", "on_substep_end", "on_step_end", "on_evaluate", "on_predict",
    "on_save", "on_log", "on_prediction_step", "on_push_begin",
)  # fmt: skip

_CALLBACKS = tuple(
    Phase(
        event,
        f"callback {event}",
        "trainer_callback",
        advice=(
            "The Trainer runs each callback on every rank. Make its collectives on all of them, and keep only local "
            "work under state.is_world_process_zero."
        ),
        stuck=(
            "Look at what that callback waits for: the Trainer goes on only once it has returned. Move slow work, "
            "such as an upload, to a thread, or raise --stall-after."
        ),
    )
    for event in _EVENTS
)
_SAVING = Phase(
    r"save_model|_save|_save_checkpoint|save_pretrained",
    "saving",
    advice=f"Call trainer.save_model {_NOT_ONLY_FIRST}: under FSDP and ZeRO-3 it gathers the weights from all of them.",
    slow="The others wait by design while a rank writes a checkpoint. If it is only slow, all is well.",
    slow_for_waiters=False,
)
_EVALUATION = Phase(
    "evaluate|predict|evaluation_loop|prediction_loop",
    "evaluation",
    _TRAINER,
    advice=(
        "The Trainer gathers results after each evaluation batch. Call trainer.evaluate and predict "
        f"{_NOT_ONLY_FIRST}, and with the same dataset."
    ),
    unit="evaluation batches",
    uneven=(
        "Give every rank the same, whole eval_dataset: the Trainer shards it itself, and gathers results after each "
        "batch. If you override get_eval_dataloader, give every rank the same number of batches."
    ),
)
_GENERATION = Phase(
    "generate",
    "generation",
    "/generation/",
    advice=(
        "Under FSDP or ZeRO-3 each token needs every rank. Call generate on all of them, with synced_gpus=True, and "
        "use the result on one."
    ),
    slow="Generating can take minutes. If it is only slow, all is well; max_new_tokens and max_time limit it.",
    slow_for_waiters=False,
    unit="generation steps",
    uneven=(
        "Call generate the same number of times on every rank, with synced_gpus=True: a rank whose sequences have "
        "ended then keeps running the model for the others."
    ),
)


def _flag(name: str, leads_to: str = "", hint: str = "") -> Flag:
    advice = (
        f"Set control.{name} on every rank in the same step: the Trainer does not share it between ranks. Decide by "
        "state.global_step, or all_reduce the decision first."
    )
    return Flag(name, f"control.{name}", f"{advice} {hint}".rstrip(), leads_to)


TRANSFORMERS = Framework(
    "Transformers",
    r"(^|/)transformers/(trainer(_seq2seq|_callback|_utils|_pt_utils|_optimizer|_jit_checkpoint)?\.py"
    r"|training_args(_seq2seq)?\.py|modeling_(utils|layers)\.py|core_model_loading\.py|models/\w+/modeling_\w+\.py"
    r"|models/auto/|generation/|integrations/|distributed/|loss/|utils/(generic|hub|deprecation|output_capturing)\.py)",
    checkout=r"(^|/src/)transformers/|/transformers/(?!trainer\.py)",
    nested=True,
    drives=("Accelerate",),
    phases=(
        Phase(
            "main_process_first|torch_distributed_zero_first",
            "main_process_first",
            slow="The others wait there by design while the main process works. If it is only slow, all is well.",
        ),
        Phase("_setup_devices", "start-up", starting=True),
        Phase("__init__|_prepare_for_training|_wrap_model", "start-up", _TRAINER, starting=True),
        Phase(
            "from_pretrained",
            "loading a model",
            "modeling_utils|/auto/",
            slow="Downloading and loading a model can take minutes. If it is only slow, all is well.",
            slow_for_waiters=False,
        ),
        Phase(
            "_load_from_checkpoint|_load_best_model|_load_optimizer_and_scheduler",
            "loading a checkpoint",
            advice="Every rank must find the checkpoint: use a shared output_dir, or save_on_each_node=True.",
            slow="Reading a checkpoint can take minutes. If it is only slow, all is well.",
            slow_for_waiters=False,
        ),
        Phase(
            "push_to_hub|_push_from_checkpoint|_finish_current_push",
            "pushing to the Hub",
            slow="The others wait by design while one rank uploads. If it is only slow, all is well.",
            slow_for_waiters=False,
        ),
        _SAVING,
        _SAVING._replace(function="_maybe_log_save_evaluate", line=r"_save_checkpoint\("),  # A subclass's own method.
        Phase(
            "evaluation_loop|prediction_loop",
            "compute_metrics",
            line=r"self\.compute_metrics\(",
            advice=(
                "The Trainer calls compute_metrics on every rank, with the predictions that it has gathered. Make a "
                "collective there on all ranks, or on none."
            ),
        ),
        _EVALUATION,
        _GENERATION,
        *_CALLBACKS,
        Phase("log|_maybe_log_save_evaluate", "logging", _TRAINER),
        Phase("_evaluate", "evaluation", _TRAINER),
        Phase("get_batch_samples", "loading a batch"),
        Phase("training_step", "training step"),
        Phase("_finalize_training", "end of training"),
        Phase("train|_inner_training_loop", "training", _TRAINER),
    ),
    flags=(
        _flag("should_training_stop", hint="EarlyStoppingCallback needs the same metric on every rank."),
        _flag("should_epoch_stop"),
        _flag("should_save", _SAVING.text),
        _flag("should_evaluate", _EVALUATION.text),
        _flag("should_log", "logging"),
    ),
    uneven=(
        "Give every rank the same, whole train_dataset, which the Trainer shards itself, and the same max_steps. A "
        "callback that stops training must do so on every rank in the same step."
    ),
    mismatch="Under the Trainer, look at callbacks, compute_metrics and the methods that you override.",
)
