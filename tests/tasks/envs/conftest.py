from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tooling import tool_env

from stridewise.core.samples import Sample
from stridewise.tasks.data.readers.cells import Reading
from stridewise.tasks.envs.sources import list_env_problems
from stridewise.trainer.play import Sampling
from stridewise.trainer.rollout import roll_out

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="session")
def worlds():
    return Path(__file__).with_name("worlds.py")


@pytest.fixture(scope="session")
def byte_codec():
    """Makes a Tokenizer whose tokens are bytes and ChatML's markers, so that any text can be read back."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, PreTrainedTokenizerFast

    from stridewise.engine.model.tokenizer import HfTokenizer

    def make(template=CHATML, context=100_000):
        core = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=core,
            chat_template=template,
            eos_token="<|im_end|>",
            extra_special_tokens=["<|im_start|>", "[INST]"],
        )
        config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=None, max_position_embeddings=context)
        return HfTokenizer(tokenizer, config, None, {})

    return make


@pytest.fixture
def play(byte_codec):
    """Rolls out an environment's problems with a policy that says these things, one a turn."""

    def run(source, turns, count=1, tokenizer=None, first=None, **settings):
        tokenizer = tokenizer or byte_codec()

        def sample(requests):
            said = [tokenizer.complete(turns[tokenizer.decode(r.prompt).count("assistant\n") - 1])[0] for r in requests]
            samples = [Sample(tokens, np.zeros(len(tokens)), np.zeros(len(tokens)), False) for tokens in said]
            return [[sample] * request.count for sample, request in zip(samples, requests, strict=True)]

        problems = list_env_problems(str(source), Reading(), 60).problems[:first]
        with tool_env(tokenizer, **settings) as env:
            sampler = SimpleNamespace(sample=sample)
            return roll_out(problems, range(len(problems)), sampler, env, tokenizer, Sampling(count, 50, 1.0))

    return run
