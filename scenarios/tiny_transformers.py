"""What the Transformers and TRL scenarios share: a model, a tokenizer and data that need no download."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

WORDS = ["<pad>", "<eos>", *"abcdefghijklmn"]


def model() -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes, **tokens))


def tokenizer() -> PreTrainedTokenizerFast:
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def examples(count: int) -> list[dict[str, torch.Tensor]]:
    rows = (2 + (torch.arange(6) + first) % (len(WORDS) - 2) for first in range(count))
    return [{"input_ids": row, "labels": row} for row in rows]


def settings(device: torch.device) -> dict[str, object]:
    """For TrainingArguments and its subclasses."""
    return {
        "output_dir": "nccl-doctor-runs/trainer-output",
        "use_cpu": device.type == "cpu",
        "bf16": False,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
