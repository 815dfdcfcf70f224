"""Train a LoRA adapter by GRPO. The arguments are a model and an output folder."""

import re
import sys

from datasets import Dataset
from peft import LoraConfig

import stridewise

model, out = sys.argv[1:]
data = Dataset.from_list([{"prompt": f"What is {a} + {b} ?", "total": a + b} for a in range(4) for b in range(4)])
lora = LoraConfig(r=8, lora_alpha=32, target_modules=["q_proj", "v_proj"])


def correct(completions, total, **kwargs):
    return [float(re.findall(r"\d+", text)[-1:] == [str(gold)]) for text, gold in zip(completions, total, strict=True)]


def brevity(completion_ids, **kwargs):
    return [-len(ids) / 32 for ids in completion_ids]


size = {"steps": 4, "prompts": 4, "group_size": 4, "max_new_tokens": 32}
optimizer = {"lr": 1e-4, "lr_schedule": "cosine", "adam_betas": (0.9, 0.99)}
stridewise.train(model=model, reward=[correct, (brevity, 0.1)], data=data, lora=lora, out=out, **size, **optimizer)
