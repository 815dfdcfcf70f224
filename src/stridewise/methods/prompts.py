"""Put a response after another prompt, so that a credit function can score it there."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stridewise.core.arrays import Tokens, as_tokens
from stridewise.core.env import Env
from stridewise.core.problems import Message, Problem, with_question
from stridewise.core.protocols import Tokenizer
from stridewise.core.rollouts import Group, Rollout
from stridewise.methods.response import Prompt


def after_prompt(prompt: Prompt, problem: Problem, rollout: Rollout, env: Env, tokenizer: Tokenizer) -> Group:
    """Return the rollout from the policy's first token on, as the one response to `prompt`.

    A ValueError says what is wrong with the prompt.
    """
    tokens = _rendered(prompt, problem, env, tokenizer)
    response = rollout.part(int(rollout.mask.argmax()))
    length = len(tokens) + len(response.rows(tokens)[0].tokens)
    if length > tokenizer.context:
        raise ValueError(
            f"a prompt and its response have {length:,} tokens, and the model's context is {tokenizer.context:,}"
        )
    return Group(problem, tokens, (response,))


def _rendered(prompt: Prompt, problem: Problem, env: Env, tokenizer: Tokenizer) -> Tokens:
    """A text takes the place of the problem's question, and messages that of all its turns."""
    if isinstance(prompt, str):
        messages = with_question(problem.messages, prompt)
    elif isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
        messages = tuple(map(_message, prompt))
    else:
        return _checked_ids(prompt, len(tokenizer.token_bytes))
    return env.prompt(replace(problem, messages=messages))


def _message(turn: Any) -> Message:
    if not (isinstance(turn, Mapping) and isinstance(turn.get("role"), str) and isinstance(turn.get("content"), str)):
        raise ValueError('each message of a prompt needs two texts, as in {"role": "user", "content": "..."}')
    return Message(turn["role"], turn["content"], turn if len(turn) > 2 else None)


def _checked_ids(prompt: Any, vocabulary: int) -> Tokens:
    ids = np.asarray(prompt)
    if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu":
        raise ValueError("a prompt must be a text, a list of chat messages, or a list of one or more token ids")
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise ValueError(f"a prompt's token ids must lie between 0 and {vocabulary - 1}")
    return as_tokens(ids)
