"""The plan of an update's memory beside a trace of the learner's CUDA code path, for models at their published sizes.

    python benchmarks/traced_memory.py

The passes run on the meta device, where tensors have sizes and no data, so no GPU is needed. A trace sees neither the
kernels' workspaces nor the allocator's gaps, so it is compared with the plan without its overhead.
"""

import argparse
import itertools
import sys
import tomllib
import weakref
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from stridewise.core.arrays import as_tokens
from stridewise.core.problems import Problem
from stridewise.core.rollouts import Group, Rollout
from stridewise.engine.learner.partition import micro_batches
from stridewise.engine.learner.passes import run_pass
from stridewise.engine.memory.batch import Batch
from stridewise.engine.memory.machine import GIB, Machine
from stridewise.engine.memory.parts import Footprint
from stridewise.engine.memory.shape import shape_of
from stridewise.engine.model import attention
from stridewise.engine.model.layers import replace_layers
from stridewise.engine.model.lora import choose_trained
from stridewise.engine.model.model import Model, checkpoint_layers
from stridewise.engine.settings import LearnerSettings

MODELS = {"1.5B": "Qwen/Qwen2.5-1.5B-Instruct", "4B": "Qwen/Qwen3-4B", "7B": "Qwen/Qwen2.5-7B-Instruct"}
PROMPTS = (200, 2000, 8000)
MOST_UNDER = 0.05
MOST_OVER = 0.10


class LiveBytes(TorchDispatchMode):
    """A count of the bytes in the storages that are alive, and of their peak."""

    def __init__(self):
        super().__init__()
        self.now = 0
        self.peak = 0
        self._sizes = {}

    def add(self, tensor):
        storage = tensor.untyped_storage()
        if tensor.is_meta and id(storage) not in self._sizes:
            self._sizes[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self._remove, id(storage))
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)

    def _remove(self, key):
        self.now -= self._sizes.pop(key)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                self.add(leaf)
        return result


class FusedNorm(torch.autograd.Function):
    """CUDA's RMS norm saves its input and a number for each token. The meta device would save every step of it."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1]))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, gradient):
        x, weight, _ = ctx.saved_tensors
        return torch.empty_like(x), torch.empty_like(weight) if ctx.needs_input_grad[1] else None


@contextmanager
def as_on_cuda():
    """Supply what the meta device lacks: the fused norm, and autocast, which keeps the casts of trained weights."""
    linear = torch.nn.functional.linear
    caches = []

    @contextmanager
    def autocast(_):
        caches.append([])
        yield
        caches.pop()

    def cast_linear(x, weight, bias=None):
        cast = weight.bfloat16()
        if caches and weight.requires_grad:
            caches[-1].append(cast)
        return linear(x.bfloat16(), cast, None if bias is None else bias.bfloat16())

    with (
        mock.patch.object(Model, "autocast", autocast),
        mock.patch("torch.nn.functional.linear", cast_linear),
        mock.patch("torch.nn.functional.rms_norm", lambda x, _, weight, epsilon: FusedNorm.apply(x, weight)),
    ):
        yield


def published(size, **changes):
    sizes = tomllib.loads(Path(__file__).with_name("published.toml").read_text())[MODELS[size]]
    return AutoConfig.for_model(**sizes | changes)


def meta_model(config, settings):
    """Build what `load_model` would, with no weights."""
    dtype = torch.bfloat16 if settings.lora else torch.float32
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention.NAME)
        for weight in module.parameters():
            if weight.ndim == 1:
                weight.data = weight.data.float()
        adapter = choose_trained(module, settings, 0, False)
    replace_layers(module)
    module.eval()
    if settings.gradient_checkpointing:
        checkpoint_layers(module)
    return Model(module, torch.device("meta"), torch.bfloat16, fast=True, adapter=adapter)


def first_micro_batch(batch, settings):
    random = np.random.default_rng(0)
    zeros = np.zeros(batch.response, np.float32)

    def tokens(count):
        return as_tokens(random.integers(0, 30_000, count))

    def group():
        rollouts = (Rollout(tokens(batch.response), zeros == 0, zeros, zeros) for _ in range(batch.group_size))
        return Group(Problem("", (), ""), tokens(batch.prompt), tuple(rollouts))

    groups = [group() for _ in range(batch.groups)]
    return next(micro_batches(groups, settings.micro_batch_on("cuda", batch.prompt)))


def traced(config, settings, batch):
    """Return the peak bytes of a pass after the first, when the gradients and AdamW's moments are there."""
    model = meta_model(config, settings)
    with as_on_cuda(), LiveBytes() as live:
        for weight in model.module.parameters():
            live.add(weight)
        moments = []
        for weight in model.trainable().values():
            weight.grad = torch.zeros_like(weight)
            moments += [torch.zeros_like(weight), torch.zeros_like(weight)]
        run_pass(model, first_micro_batch(batch, settings), 1.0, lambda _, logprobs, __: logprobs.sum())
    return live.peak


def planned(config, settings, batch):
    footprint = Footprint(shape_of(config, settings), settings, Machine("cuda", 80 * GIB), 2, varlen=True)
    return sum(footprint.held(needs_reference=False).values()) + sum(footprint.update(batch).values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--prompts", nargs="+", type=int, default=PROMPTS, help="the prompts' lengths")
    parser.add_argument("--response", type=int, default=1024, help="the responses' length")
    options = parser.parse_args()

    print(f"| Model | Trained | Checkpointing | {' | '.join(f'Prompt of {n:,}' for n in options.prompts)} |")
    print("|---" * (3 + len(options.prompts)) + "|")
    errors = []
    for size, lora, checkpointing in itertools.product(options.sizes, (0, 16), (False, True)):
        settings = LearnerSettings(lora=lora, gradient_checkpointing=checkpointing)
        cells = [size, "LoRA" if lora else "All weights", "Yes" if checkpointing else "No"]
        for prompt in options.prompts:
            batch = Batch(8, 8, prompt, options.response)
            trace = traced(published(size), settings, batch)
            errors.append(planned(published(size), settings, batch) / trace - 1)
            cells.append(f"{trace / GIB:.1f} GiB, {errors[-1]:+.1%}")
        print(f"| {' | '.join(cells)} |", flush=True)
    if min(errors) < -MOST_UNDER or max(errors) > MOST_OVER:
        sys.exit(f"A plan is more than {MOST_UNDER:.0%} under its trace, or {MOST_OVER:.0%} over it.")


if __name__ == "__main__":
    main()
