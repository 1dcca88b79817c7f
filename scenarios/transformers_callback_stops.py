"""Under Transformers' Trainer, a callback stops training when time is up, and the last rank's time is up first.

With `save`, the callback asks for a checkpoint instead. With `slow`, writing the checkpoint takes a long time.

needs: transformers
"""

import sys

import tiny_transformers as tiny
import torch
import torch.distributed as dist
from common import FIXED, finish, pause, start
from transformers import Trainer, TrainerCallback, TrainingArguments

rank, device = start()
last_step = 4 if rank == dist.get_world_size() - 1 else 5  # Stands for a clock, which differs between nodes.


class TimeLimit(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        is_late = torch.tensor(int(state.global_step == last_step), device=device)
        if FIXED:
            dist.all_reduce(is_late, dist.ReduceOp.MAX)
        if is_late and "save" in sys.argv:
            control.should_save = True
        elif is_late:
            control.should_training_stop = True


model = tiny.model()
if "slow" in sys.argv:
    model.register_state_dict_pre_hook(lambda *_: pause() if trainer.state.global_step else None)
# With average_tokens_across_devices, gloo would abort on two all_gathers of different sizes, where NCCL hangs.
arguments = TrainingArguments(
    **tiny.settings(device), max_steps=8, save_strategy="no", average_tokens_across_devices=False
)
trainer = Trainer(model, arguments, train_dataset=tiny.examples(128), callbacks=[TimeLimit()])
trainer.train()
finish()
