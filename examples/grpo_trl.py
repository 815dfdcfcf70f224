"""Train a LoRA adapter by GRPO. The arguments are a model and an output folder."""

import re
import sys

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

model, out = sys.argv[1:]
data = Dataset.from_list([{"prompt": f"What is {a} + {b} ?", "total": a + b} for a in range(4) for b in range(4)])
lora = LoraConfig(r=8, lora_alpha=32, target_modules=["q_proj", "v_proj"])


def correct(completions, total, **kwargs):
    return [float(re.findall(r"\d+", text)[-1:] == [str(gold)]) for text, gold in zip(completions, total, strict=True)]


def brevity(completion_ids, **kwargs):
    return [-len(ids) / 32 for ids in completion_ids]


size = {"max_steps": 4, "per_device_train_batch_size": 16, "num_generations": 4, "max_completion_length": 32}
optimizer = {"learning_rate": 1e-4, "lr_scheduler_type": "cosine", "adam_beta2": 0.99, "bf16": False}
config = GRPOConfig(out, reward_weights=[1.0, 0.1], **size, **optimizer)
GRPOTrainer(model, [correct, brevity], config, data, peft_config=lora).train()
