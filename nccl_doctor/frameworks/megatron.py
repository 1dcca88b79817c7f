from .table import Framework, Phase

_P2P = "p2p_communication"

MEGATRON = Framework(
    "Megatron",
    r"(^|/)megatron/(core|training|legacy)/",
    phases=(
        Phase("initialize_model_parallel|initialize_megatron", "making groups", starting=True),
        Phase("setup_embeddings_and_output_layer", "tying embeddings", starting=True),
        Phase("recv_forward", "recv_forward", _P2P),
        Phase("send_forward", "send_forward", _P2P),
        Phase("recv_backward", "recv_backward", _P2P, gradients="recv"),
        Phase("send_backward", "send_backward", _P2P, gradients="send"),
        Phase("send_forward_recv_backward", "send_forward_recv_backward", _P2P, gradients="recv"),
        Phase("send_backward_recv_forward", "send_backward_recv_forward", _P2P, gradients="send"),
        Phase(r"send_\w+_recv_\w+", "interleaved exchange", _P2P),
        Phase("finalize_model_grads|start_grad_sync|finish_grad_sync", "reducing gradients"),
        Phase("step", "optimizer step", "/optimizer/"),
        Phase("save|load|save_checkpoint|load_checkpoint", "checkpoint", "checkpointing"),
        Phase("forward_step", "forward step", "schedules"),
        Phase("backward_step", "backward step", "schedules"),
        Phase("forward_backward_pipelining_with.*", "1F1B schedule"),
    ),
    named=(
        ("TENSOR_MODEL_PARALLEL_GROUP", "tensor"),
        ("PIPELINE_MODEL_PARALLEL_GROUP", "pipeline"),
        (r"(INTRA_PARTIAL_)?DATA_PARALLEL_GROUP\w*", "data"),
        ("CONTEXT_PARALLEL_GROUP", "context"),
        ("MODEL_PARALLEL_GROUP", "model"),
        ("(POSITION_)?EMBEDDING_GROUP", "embedding"),
        ("EXPERT_MODEL_PARALLEL_GROUP", "expert"),
        ("EXPERT_TENSOR_PARALLEL_GROUP", "expert tensor"),
        (r"EXPERT_DATA_PARALLEL_GROUP\w*", "expert data"),
    ),
    uneven="Give every stage and replica the same num_microbatches and the same number of iterations.",
    no_gradients=(
        "Build only its own part of the model on each stage: pass pre_process=is_pipeline_first_stage() and "
        "post_process=is_pipeline_last_stage(). A stage that has the whole model ignores the tensor that it receives, "
        "and so has no gradient for it."
    ),
)
