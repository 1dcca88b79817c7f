"""Under Transformers' Trainer, each rank filters the evaluation set by itself, and the last rank keeps more of it.

With `alone`, the sets are equal, and rank 0 alone evaluates after training.

needs: transformers
"""

import sys

import tiny_transformers as tiny
import torch.distributed as dist
from common import FIXED, finish, start
from transformers import Trainer, TrainingArguments

rank, device = start()
size, alone = dist.get_world_size(), "alone" in sys.argv
batches = 4 if rank == size - 1 and not (FIXED or alone) else 3

arguments = TrainingArguments(**tiny.settings(device), max_steps=6, eval_strategy="steps", eval_steps=3)
trainer = Trainer(
    tiny.model(), arguments, train_dataset=tiny.examples(16 * size), eval_dataset=tiny.examples(2 * batches * size)
)
trainer.train()
if alone and trainer.is_world_process_zero():
    print(trainer.evaluate())
finish()
