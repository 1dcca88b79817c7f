"""torchtitan trains its Llama 3 debug model under FSDP2, with a data loader that runs out early on the last rank.

It needs NCCL.

needs: torchtitan
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import FIXED, start
from torch.distributed.fsdp import FSDPModule
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common.attention.attention import InnerAttention
from torchtitan.models.llama3 import build_model_config
from torchtitan.trainer import Trainer

STEPS, TOKENS, VOCABULARY = 4, 16, 2048


class Bytes(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, **kwargs):
        super().__init__()

    def encode(self, text):
        return list(text.encode())

    def decode(self, tokens):
        return bytes(tokens).decode()

    def get_vocab_size(self):
        return VOCABULARY


class PlainAttention(InnerAttention):
    """torchtitan's own attention needs Triton's kernels or fused ones, which the GPU lab cannot run."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q_THK, k_THK, v_THV, *, attention_metadata, **options):
        heads_first = (part.transpose(0, 1) for part in (q_THK, k_THK, v_THV))
        return F.scaled_dot_product_attention(*heads_first, is_causal=True, **options).transpose(0, 1)


class Shard(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_world_size, dp_rank, tokenizer, **kwargs):
        batches = STEPS - 1 if dp_rank == dp_world_size - 1 and not FIXED else STEPS
        self.rows = torch.tensor(tokenizer.encode("x" * (TOKENS + 1) * batches)).view(batches, -1)

    def __iter__(self):
        for row in self.rows:
            yield TokenizedTrainingMicrobatch(
                input=row[:-1],
                labels=row[1:],
                positions=torch.arange(TOKENS),
                padding_mask=torch.zeros(TOKENS, dtype=torch.bool),
                loss_token_counts=torch.tensor(TOKENS),
                routing_token_counts=torch.tensor([TOKENS]),
            )

    def state_dict(self):
        return {}

    def load_state_dict(self, state_dict):
        pass


def plain_rms_norm(x, shape, weight, eps):
    """The GPU lab cannot run the backward pass of the fused one."""
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


F.rms_norm = plain_rms_norm
start()
parallelism = ParallelismConfig(data_parallel_shard_degree=dist.get_world_size())
model = build_model_config("debugmodel", seq_len=TOKENS, attn_backend="flex", parallelism=parallelism)
model.local_compile_regions = []  # These too would need Triton.
for layer in model.layers:
    sharding = layer.attention.inner_attention.sharding_config
    layer.attention.inner_attention = PlainAttention.Config(sharding_config=sharding)
config = Trainer.Config(
    model=model,
    loss=CrossEntropyLoss.Config(global_vocab_size=VOCABULARY),
    optim=Optim.Config(
        optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1e-3)]),
        lr_scheduler=LRSchedulersContainer.Config(warmup_steps=1),
    ),
    training=TrainingConfig(
        steps=STEPS,
        max_context_length=TOKENS,
        num_tokens_per_microbatch_per_dp_rank=TOKENS,
        mixed_precision_param="float32",
        disable_cuda_graphs=True,
    ),
    parallelism=parallelism,
    tokenizer=Bytes.Config(),
    dataloader=Shard.Config(),
    checkpointer=None,
    dump_folder="nccl-doctor-runs/torchtitan-output",
)
trainer = config.build()
for module in trainer.engine.model_parts[0].modules():
    if isinstance(module, FSDPModule):
        module.set_force_sum_reduction_for_comms(True)  # The GPU lab has no PREMUL_SUM.
trainer.train()
trainer.close()
dist.destroy_process_group()
