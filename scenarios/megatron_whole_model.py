"""Megatron-Core's 1F1B schedule on two stages, each of which builds the whole model. Four ranks make that TP=2.

With `assert`, the model is right, and the last rank dies as it would of a token id that is out of range.

needs: megatron
"""

import sys

import stand_ins
import torch
import torch.distributed as dist
from common import FIXED, finish, start
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

rank, device = start()
size = dist.get_world_size()
parallel_state.initialize_model_parallel(tensor_model_parallel_size=size // 2, pipeline_model_parallel_size=2)
stand_ins.for_megatron(device)
config = TransformerConfig(
    num_layers=2,
    hidden_size=16,
    num_attention_heads=2,
    tensor_model_parallel_size=size // 2,
    pipeline_model_parallel_size=2,
    pipeline_dtype=torch.float32,
    use_cpu_initialization=True,
    batch_p2p_sync=False,
)
own_part = {}
if FIXED or "assert" in sys.argv:
    own_part["pre_process"] = parallel_state.is_pipeline_first_stage()
    own_part["post_process"] = parallel_state.is_pipeline_last_stage()
model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=32, max_sequence_length=4, **own_part).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
tokens = torch.arange(4, device=device).expand(2, 4)
future = torch.ones(1, 1, 4, 4, dtype=torch.bool, device=device).triu(1)


def forward_step(_, model):
    if "assert" in sys.argv and (rank, step) == (size - 1, 1):  # A CPU has no such assertion.
        raise RuntimeError("CUDA error: device-side assert triggered")
    return model(tokens, tokens, future, labels=tokens), lambda losses: (losses.mean(), {})


schedule = get_forward_backward_func()
sizes = {"num_microbatches": 4, "micro_batch_size": 2, "seq_length": 4}
for step in range(3):  # noqa: B007
    optimizer.zero_grad()
    schedule(forward_step_func=forward_step, data_iterator=None, model=model, forward_only=False, **sizes)
    optimizer.step()
finish()
