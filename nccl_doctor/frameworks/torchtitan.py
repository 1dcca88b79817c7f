"""People run torchtitan from a checkout and edit its models, so only its training loop counts as the framework's."""

from .table import Framework, Phase

TORCHTITAN = Framework(
    "torchtitan",
    r"(^|/)torchtitan/(train\.py|trainer\.py|training_engine\.py|components/|distributed/|observability/|tools/)",
    nested=True,
    phases=(
        Phase("init_distributed|_initialize_distributed_runtime", "start-up", starting=True),
        Phase("__init__", "start-up", r"/train(er|ing_engine)?\.py", starting=True),
        Phase("set_pg_timeouts", "setting timeouts"),
        Phase(
            "save_checkpoint",
            "saving",
            slow="Writing a checkpoint can take minutes. If it is only slow, all is well.",
            slow_for_waiters=False,
        ),
        Phase("load_checkpoint", "loading a checkpoint"),
        Phase(
            "validate",
            "validation",
            unit="validation batches",
            uneven="Set the validator's steps to a number of batches that every rank has.",
        ),
        Phase(
            "(micro)?batch_generator",
            "loading a batch",
            stuck="Look at what the data loader is reading. If it is only slow, raise --stall-after.",
        ),
        Phase("forward_backward(_step)?", "forward and backward"),
        Phase("optim_step|clip_grad_norm_", "optimizer step"),
        Phase("train_step", "training step"),
    ),
    uneven=(
        "A rank whose data runs out leaves torchtitan's loop without the others. Let the data loader repeat its data, "
        "or set training.steps to a number that every rank has data for."
    ),
)
