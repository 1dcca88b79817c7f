"""Under Transformers' Trainer and FSDP2, a callback generates a sample on rank 0 alone.

With `unsynced`, every rank generates with synced_gpus=False, and the last rank's sample is the longest.

needs: transformers
"""

import sys
import tempfile

import tiny_transformers as tiny
import torch
import torch.distributed as dist
from common import FIXED, finish, start
from transformers import LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.distributed import DistributedConfig

pretrained = tempfile.TemporaryDirectory()
tiny.model().save_pretrained(pretrained.name)

rank, device = start()
unsynced = "unsynced" in sys.argv
length = 5 if rank == dist.get_world_size() - 1 else 3
options = {"min_new_tokens": length, "max_new_tokens": length, "synced_gpus": FIXED or not unsynced}


class PrintSample(TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        prompt = torch.tensor([[2, 3]], device=device)
        if state.global_step == 3 and (state.is_world_process_zero or FIXED or unsynced):
            print(model.generate(prompt, **options))


sharding = DistributedConfig(fsdp_size=dist.get_world_size())
with pretrained:
    model = LlamaForCausalLM.from_pretrained(pretrained.name, distributed_config=sharding, use_kernels=False)
# With average_tokens_across_devices, gloo would abort on two all_gathers of different sizes, where NCCL hangs.
arguments = TrainingArguments(
    **tiny.settings(device), max_steps=6, save_strategy="no", average_tokens_across_devices=False
)
trainer = Trainer(model, arguments, train_dataset=tiny.examples(128), callbacks=[PrintSample()])
trainer.train()
finish()
