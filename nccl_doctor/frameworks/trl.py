"""TRL's trainers extend Transformers' Trainer, whose table has the phases that they share with it."""

from .table import Framework, Phase

_GENERATING = (
    "Generating completions can take minutes. If it is only slow, all is well; max_completion_length limits it."
)

TRL = Framework(
    "TRL",
    r"(^|/)trl/(trainer/\w+_trainer\.py|trainer/(utils|callbacks)\.py|models/|generation/|extras/|experimental/"
    r"|distributed\.py|data_utils\.py)",
    nested=True,
    drives=("Accelerate",),
    phases=(
        Phase(
            "_prepare_dataset|global_then_local_main_first",
            "preparing the dataset",
            slow="The others wait by design while the main process tokenizes. If it is only slow, all is well.",
        ),
        Phase(
            "_precompute_ref_logps",
            "reference log probabilities",
            uneven="Give every rank the same, whole dataset: the trainer shards it itself.",
            unit="batches through the reference model",
        ),
        Phase(
            "_init_vllm|check_server",
            "starting vLLM",
            starting=True,
            slow='vLLM can take minutes to start. With vllm_mode="server", read the server\'s own log.',
            slow_for_waiters=False,
        ),
        Phase("sync_weights|_move_model_to_vllm", "sending weights to vLLM"),
        Phase("_calculate_rewards", "gathering rewards", line=r"= gather\("),
        Phase(
            "_calculate_rewards",
            "computing rewards",
            advice=(
                "TRL calls each reward function on every rank, and then gathers the rewards itself. Make a collective "
                "in one on all ranks, or on none."
            ),
            stuck=(
                "TRL gathers the rewards once every rank has its own. Give whatever the reward function waits for a "
                "timeout, and return None for a completion that cannot be scored. If it is only slow, raise "
                "--stall-after."
            ),
        ),
        Phase(
            "_tool_call_loop",
            "calling tools",
            stuck="Give each tool a timeout: the others wait for it. If it is only slow, raise --stall-after.",
        ),
        Phase(
            "_generate|_generate_single_turn|generate",
            "generating completions",
            slow=_GENERATING,
            slow_for_waiters=False,
        ),
        Phase("_generate_and_score_completions", "scoring completions"),
        Phase("compute_loss", "computing the loss"),
    ),
    mismatch="Under TRL, look at reward functions, callbacks and the methods that you override.",
)
