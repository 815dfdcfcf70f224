"""Add a note, such as a hint or a critique, to what an Env has said to the policy. The Env's own tokens all stay."""

from dataclasses import replace

import numpy as np

from stridewise.core.arrays import Tokens, common_length
from stridewise.core.env import Observation, Reply
from stridewise.core.problems import Message
from stridewise.core.protocols import Tokenizer


def with_note(observation: Tokens, note: str, tokenizer: Tokenizer) -> Tokens:
    """Put the note at the end of the observation's last message, before the tokens that begin the policy's turn."""
    closing = _closing(tokenizer)
    places = np.flatnonzero(observation == closing[0]).tolist() if len(closing) else []
    place = max(reversed(places), key=lambda p: common_length(observation[p:], closing), default=len(observation))
    return np.insert(observation, place, tokenizer.encode(f"\n\n{note}"))


def with_hint(opening: Reply, hint: str, tokenizer: Tokenizer) -> Reply:
    """Add a hint to an episode's first observation, unless that quotes the hinted question or leaves no room."""
    if not (hint and isinstance(opening, Observation)):
        return opening
    if tokenizer.decode(tokenizer.encode(hint)).strip() in tokenizer.decode(opening.tokens):
        return opening
    hinted = with_note(opening.tokens, hint, tokenizer)
    return replace(opening, tokens=hinted) if len(hinted) < tokenizer.context else opening


def _closing(tokenizer: Tokenizer) -> Tokens:
    """Return what the chat template puts after a user's text, which is what two different prompts end with."""
    one, two = (tokenizer.render([Message("user", text)]) for text in ("1", "2"))
    return one[len(one) - common_length(one[::-1], two[::-1]) :]
