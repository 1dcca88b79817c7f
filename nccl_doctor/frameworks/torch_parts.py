"""Describes the frameworks inside torch, such as FSDP and DDP.

The probe leaves most of torch's frames out of a call's stack. To recognise the phases of one of these frameworks, its
files must be listed in `node.probe.origins.TELLING`.
"""

from .table import Framework, Phase

PIPELINING = Framework(
    "pipelining",
    "torch/distributed/pipelining/",
    phases=(
        Phase("_initialize_stages?|_warmup_p2p", "setting up stages"),
        Phase("forward_one_chunk", "forward"),
        Phase("backward_one_chunk", "backward"),
        Phase("_step_microbatches", "schedule"),
    ),
    uneven="Call schedule.step the same number of times, with the same n_microbatches, on every stage.",
)
FSDP = Framework(
    "FSDP",
    "torch/distributed/fsdp/",
    phases=(
        Phase("foreach_reduce|post_backward|_post_backward_hook", "reducing gradients"),
        Phase("pre_backward|_pre_backward|_pre_backward_hook", "gathering parameters for backward"),
        Phase("pre_forward|_pre_forward", "gathering parameters for forward"),
        Phase(r"\w*state_dict_hook", "state_dict", advice="Call state_dict on every rank, and save it on one."),
    ),
    uneven="Give every rank the same number of batches, and decide to skip or stop together (all_reduce the flag).",
    mismatch="Under FSDP every rank must run the same sharded modules, in one order, also to evaluate.",
)
DTENSOR = Framework(
    "DTensor",
    "torch/distributed/tensor/",
    phases=(
        Phase("full_tensor", "full_tensor", advice="full_tensor is a collective: call it on every rank of the mesh."),
        Phase("distribute_tensor|parallelize_module|distribute_module", "distributing tensors"),
        Phase("redistribute", "redistribute", file="_api"),
        Phase("backward", "redistribute in backward", file="_redistribute"),
        Phase("redistribute_local_args", "redistribute for an operator"),
    ),
    uneven=FSDP.uneven,
    mismatch="An operation on a DTensor may communicate, so every rank of its mesh must run it.",
)
MESH = Framework(
    "DeviceMesh",
    r"torch/distributed/device_mesh\.py",
    phases=(Phase("__init__|init_device_mesh", "making groups", starting=True),),
    named=(
        (r"mesh_(tp|tensor\w*)", "tensor"),
        (r"mesh_(pp|pipe\w*)", "pipeline"),
        (r"mesh_(dp_shard|shard|fsdp)", "data shard"),
        (r"mesh_(dp_replicate|replicate)", "data replica"),
        (r"mesh_(dp|ddp|data\w*)", "data"),
        (r"mesh_(cp|context\w*)", "context"),
        (r"mesh_(ep|expert\w*)", "expert"),
    ),
)
CHECKPOINT = Framework(
    "distributed.checkpoint",
    "torch/distributed/checkpoint/",
    phases=(
        Phase(r"get_(\w+_)?state_dict", "state dict", advice="Get the state dict on every rank, and save it on one."),
        Phase(
            r"set_(\w+_)?state_dict",
            "setting a state dict",
            advice="Set the state dict on every rank. If only rank 0 has it, pass broadcast_from_rank0=True.",
        ),
        Phase(
            "save|async_save|save_state_dict",
            "saving",
            advice=(
                "Call torch.distributed.checkpoint.save on every rank: each writes its own shards. For a state dict "
                "that one rank holds whole, pass no_dist=True."
            ),
            slow="The others wait by design until each rank has written its shards. If it is only slow, all is well.",
            slow_for_waiters=False,
        ),
        Phase(
            "load|load_state_dict",
            "loading",
            "state_dict_loader",
            advice="Call torch.distributed.checkpoint.load on every rank, or pass no_dist=True to load on one.",
            slow="The others wait by design until each rank has read its shards. If it is only slow, all is well.",
            slow_for_waiters=False,
        ),
    ),
)
COMPILE = Framework(
    "torch.compile",
    "torch/(_dynamo|_inductor|_functorch/_aot_autograd)/",
    phases=(
        Phase(
            "_compile|compile_inner",
            "compiling",
            file="convert_frame",
            slow="Compiling can take minutes. If only some ranks recompile, TORCH_LOGS=recompiles says why.",
        ),
        Phase("compile_wrapper|runtime_wrapper", "compiled code"),
        Phase("_backward_impl", "compiled backward"),
    ),
    mismatch="Ranks that take different branches get different graphs, with different collectives.",
)
DDP = Framework(
    "DDP",
    r"torch/nn/parallel/distributed\.py",
    phases=(
        Phase("__init__", "construction", starting=True),
        Phase(
            "_sync_module_buffers",
            "broadcasting buffers",
            advice="To run the model on one rank alone, call model.module: DDP's forward broadcasts its buffers.",
        ),
    ),
)

PARTS = (PIPELINING, FSDP, DTENSOR, MESH, CHECKPOINT, COMPILE, DDP)
