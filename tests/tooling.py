"""Tokenizers with published chat templates, and scripted episodes with tools."""

import json
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import tiny

from stridewise.config.parts import TaskSettings
from stridewise.config.resolve import resolve
from stridewise.core.problems import Message, Problem
from stridewise.core.samples import Sample
from stridewise.jobs.data import task_for
from stridewise.tasks.graders.manager import RewardManager
from stridewise.trainer.play import Sampling
from stridewise.trainer.rollout import roll_out

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PROBLEM = Problem("a test", (Message("user", "What is 6 * 7?"),), "42")
_SPECIAL = ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|python_tag|>"]
_ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def published(name):
    if not (trl := find_spec("trl")):
        pytest.skip("TRL has the published templates")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


@cache
def tokenizer(name=None, context=100_000, **template_kwargs):
    """Its tokens are bytes, markers, and a few merges that reach across the ends of a result, as real ones do.

    `name` is that of a published template. The default is one that knows no tools, and "none" is none at all.
    """
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, PreTrainedTokenizerFast

    from stridewise.engine.model.tokenizer import HfTokenizer

    merges = [(".", "Ċ"), (".", '"'), ('"', "-"), ("Ċ", "Ċ"), ("4", "2")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    hf = PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=CHATML if name is None else None if name == "none" else published(name),
        bos_token="<|begin_of_text|>",
        eos_token="<|eot_id|>" if "llama" in str(name) else "<|im_end|>",
        extra_special_tokens=_SPECIAL,
    )
    hf.add_tokens(_ADDED)
    config = LlamaConfig(vocab_size=len(hf), eos_token_id=None, max_position_embeddings=context)
    return HfTokenizer(hf, config, None, template_kwargs)


@contextmanager
def tool_env(tokenizer, **settings):
    task = resolve(TaskSettings, settings)
    with RewardManager(task.grading) as reward_manager, task_for(task, tokenizer, reward_manager) as env:
        yield env


def call(name, /, **arguments):
    """Write a call as Qwen2.5, Qwen3 and the plain format do."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def save_model(folder, *calls):
    """Save the tiny model with a token for each of these calls, so that it makes them by chance."""
    tiny.save_model(folder, vocab_size=len(tiny.WORDS) + len(calls))
    words = tiny.tokenizer()
    words.add_tokens(list(calls))
    words.save_pretrained(folder)
    return folder


class Scripted:
    """A sampler for one episode at a time, which says these things, one a turn."""

    def __init__(self, tokenizer, turns):
        self._tokenizer, self._turns = tokenizer, iter(turns)

    def sample(self, requests):
        [request] = requests
        whole = self._tokenizer.complete(next(self._turns))[0]
        tokens = whole[: request.max_new_tokens]
        return [[Sample(tokens, np.zeros(len(tokens)), np.zeros(len(tokens)), len(tokens) < len(whole))]]


def play(env, turns, problem=PROBLEM, max_new_tokens=2000):
    sampler = Scripted(env.tokenizer, turns)
    [group] = roll_out([problem], [0], sampler, env, env.tokenizer, Sampling(1, max_new_tokens, 1.0))
    return group
