from .table import Framework, Phase

ACCELERATE = Framework(
    "Accelerate",
    r"(^|/)accelerate/(accelerator\.py|state\.py|data_loader\.py|optimizer\.py|checkpointing\.py|utils/)",
    phases=(
        Phase(
            "_goes_first",
            "main_process_first",
            slow="The others wait there by design while the main process works. If it is only slow, all is well.",
        ),
        Phase("__init__", "start-up", file=r"/(accelerator|state)\.py", starting=True),
        Phase("prepare", "prepare", starting=True),
        Phase(
            "save_state|load_state|get_state_dict",
            "checkpoint",
            advice="Call save_state, load_state and get_state_dict on every process, not under is_main_process.",
        ),
        Phase(
            "gather|gather_for_metrics|reduce|pad_across_processes",
            "gathering metrics",
            file=r"/accelerator\.py",
            advice="Call gather and reduce on every process, and use the result under is_main_process.",
        ),
        Phase("wait_for_everyone", "wait_for_everyone", file=r"/accelerator\.py"),
        Phase("backward", "backward"),
        Phase("__iter__", "loading a batch", file="data_loader"),
    ),
    uneven=(
        "Give every process the same steps: prepare the DataLoader with even_batches=True, and stop together with "
        "set_trigger and check_trigger."
    ),
)
