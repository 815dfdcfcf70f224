"""The learner's memory on each rank: the formula of docs/scaling.md beside measured small runs, and its plan.

    python benchmarks/memory.py           measures, on one rank and on two (Linux)
    python benchmarks/memory.py --plan    only prints the plan

On a CPU it measures the rise of the process's peak resident memory, and on CUDA torch's peak of allocated memory.
"""

import argparse
import gc
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    inner: int
    keys: int
    """The width of all key heads together."""
    vocabulary: int
    tied: bool = False


@dataclass(frozen=True)
class Case:
    tokens: int
    ranks: int = 1
    """Over which the weights are sharded."""
    lora: int = 0
    checkpointing: bool = False
    half: bool = False
    """The matmuls are in bfloat16."""


SMALL = Shape(12, 512, 1536, 128, 16_000)
CASES = [
    Case(512),
    Case(2048),
    Case(2048, checkpointing=True),
    Case(512, lora=16),
    Case(512, half=True),
    Case(512, ranks=2),
    Case(2048, ranks=2, checkpointing=True),
    Case(512, ranks=2, lora=16),
    Case(512, ranks=2, half=True),
]
QWEN = {
    "1.5B": Shape(28, 1536, 8960, 256, 151_936, tied=True),
    "7B": Shape(28, 3584, 18_944, 512, 152_064),
    "32B": Shape(64, 5120, 27_648, 1024, 152_064),
}


def formula(shape, case):
    """In bytes."""
    d, f, b, n = shape.width, shape.inner, 2 if case.half else 4, case.ranks
    layer, head = 2 * d * (d + shape.keys) + 3 * d * f, shape.vocabulary * d
    ends = head * (1 if shape.tied else 2)
    weights = shape.layers * layer + ends
    if case.lora:
        state = b * weights / n + 16 * case.lora * shape.layers * (9 * d + 3 * f + 2 * shape.keys)
        transit = b * (2 * ends + 3 * layer) * (n > 1)
    else:
        state = 16 * weights / n
        casts = 2 * weights * case.half
        transit = 12 * ends + (3 * b + 4) * layer if n > 1 else 4 * head + casts
    kept = (b * (4 * f + 4 * d) + 20 * d) * case.tokens
    activations = kept + 4 * d * case.tokens * shape.layers if case.checkpointing else kept * shape.layers
    return state + transit + activations + b * min(2**26, case.tokens * shape.vocabulary)


def plan():
    columns = {
        "One rank": Case(8192),
        "8 ranks": Case(8192, 8),
        "16 ranks": Case(8192, 16),
        "LoRA, one rank": Case(8192, lora=16),
        "LoRA, 8 ranks, `shard = true`": Case(8192, 8, lora=16),
    }
    print("| Model |", " | ".join(columns), "|")
    for name, shape in QWEN.items():
        sizes = (formula(shape, replace(case, checkpointing=True, half=True)) / 2**30 for case in columns.values())
        print(f"| {name} |", " | ".join(f"{size:.0f}" for size in sizes), "|")


def save_model(folder):
    import torch
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    heads = {"num_attention_heads": SMALL.width // 64, "num_key_value_heads": SMALL.keys // 64}
    sizes = {"hidden_size": SMALL.width, "intermediate_size": SMALL.inner, "num_hidden_layers": SMALL.layers}
    LlamaForCausalLM(LlamaConfig(vocab_size=SMALL.vocabulary, **sizes, **heads)).to(torch.float16).save_pretrained(
        folder
    )
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"?": 0}, "?"))).save_pretrained(folder)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measured(folder, case, ranks):
    """Of a second update, so that AdamW's state is there. Each rank has two full micro-batches."""
    import numpy as np
    import torch

    from stridewise.core.types import Group, Problem, Reason, Rollout, Verdict
    from stridewise.engine.learner.learner import TorchLearner
    from stridewise.engine.learner.sharding import sharded
    from stridewise.engine.model.model import load_model
    from stridewise.engine.model.source import ModelSource
    from stridewise.engine.settings import LearnerSettings, ModelSettings
    from stridewise.methods.losses import LossSettings, build_loss

    gc.collect()
    cuda = torch.cuda.is_available()
    before = torch.cuda.memory_allocated() if cuda else resident("VmRSS")
    settings = ModelSettings(model=folder, dtype="bfloat16" if case.half else "float32")
    own = LearnerSettings(lora=case.lora, gradient_checkpointing=case.checkpointing, micro_batch_tokens=case.tokens)
    model = load_model(ModelSource(settings), settings, own)
    model = sharded(model) if ranks.count > 1 else model
    model.module.to(model.device)
    learner = TorchLearner(model, own, 1.0, lambda: None, ranks=ranks)

    loss = build_loss(LossSettings(), case.tokens)

    def groups(count, length):
        tokens, ones, won = np.arange(length), np.ones(length), Verdict.of(Reason.RIGHT)
        rollouts = (
            tuple(Rollout(tokens, ones > 0, ones, ones, verdict=won, advantage=ones) for _ in range(4))
            for _ in range(count)
        )
        return [Group(Problem("", (), ""), np.arange(4), own) for own in rollouts]

    learner.update(groups(ranks.count, 2), loss, 1)
    torch.cuda.reset_peak_memory_stats() if cuda else Path("/proc/self/clear_refs").write_text("5")
    learner.update(groups(2 * ranks.count, case.tokens // 4 - 1), loss, 2)
    return (torch.cuda.max_memory_allocated() if cuda else resident("VmHWM")) - before


def one_rank(folder, rank, count):
    import torch

    from stridewise.engine.distributed import TorchRanks

    if cuda := torch.cuda.is_available():
        torch.cuda.set_device(rank)
    store = f"file://{folder}/store-{count}"
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo", store, rank=rank, world_size=count)
    ranks = TorchRanks()
    measured(folder, Case(16, count, lora=2, half=True), ranks)  # loads the libraries
    for case in (case for case in CASES if case.ranks == count):
        found, planned = max(ranks.gather(measured(folder, case, ranks))), formula(SMALL, case)
        if not rank:
            print(
                f"{case}  {found / 2**20:5.0f} MiB, formula {planned / 2**20:5.0f}: {planned / found:.2f}", flush=True
            )
    torch.distributed.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plan", action="store_true")
    parser.add_argument("--rank", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank:
        return one_rank(options.rank[0], *map(int, options.rank[1:]))
    if not options.plan:
        import torch

        freeing = {"MALLOC_MMAP_THRESHOLD_": "32768", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        with tempfile.TemporaryDirectory() as folder:
            save_model(folder)
            for count in (1,) if torch.cuda.device_count() == 1 else (1, 2):
                commands = ([sys.executable, __file__, "--rank", folder, str(r), str(count)] for r in range(count))
                processes = [subprocess.Popen(command, env=os.environ | freeing) for command in commands]
                if any([process.wait() for process in processes]):  # noqa: C419 (wait for all)
                    sys.exit(1)
    return plan()


if __name__ == "__main__":
    main()
