"""Under TRL's GRPOTrainer, a reward function waits for a judge that never answers the last rank.

With `mean`, it all_reduces the rewards on rank 0 alone instead, to print their mean.

needs: trl
"""

import queue
import sys

import tiny_transformers as tiny
import torch
import torch.distributed as dist
from common import FIXED, finish, start
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

rank, device = start()
prints_mean = "mean" in sys.argv
is_unlucky = rank == dist.get_world_size() - 1 and not (FIXED or prints_mean)
answers = queue.SimpleQueue()


def judged(completions, trainer_state, **kwargs):
    if not (is_unlucky and trainer_state.global_step == 4):
        answers.put([float(len(text)) for text in completions])
    rewards = answers.get()
    if prints_mean and trainer_state.global_step == 4 and (rank == 0 or FIXED):
        mean = torch.tensor(rewards, device=device).mean() / dist.get_world_size()
        dist.all_reduce(mean)
        print(mean)
    return rewards


config = GRPOConfig(
    **tiny.settings(device), max_steps=6, num_generations=2, max_completion_length=4, save_strategy="no"
)
prompts = Dataset.from_dict({"prompt": ["a b", "c d e"] * 16})
trainer = GRPOTrainer(tiny.model(), judged, config, train_dataset=prompts, processing_class=tiny.tokenizer())
trainer.train()
finish()
