"""In an episode of several turns, a step is one turn of the policy together with the reply that it got."""

import re

from stridewise.core.arrays import Tokens
from stridewise.core.protocols import Tokenizer
from stridewise.core.rollouts import Rollout
from stridewise.methods.feedback.steps import Steps

_MARKER = re.compile(rb"<(?=[^\s<>]*\w)[^\s<>]+>|\[/?[A-Z_]+\]")
_FRAME = re.compile(rb"\0(?:(?:system|user|assistant|model|tool|ipython)(?=[\n\0]))?")


def turn_steps(rollout: Rollout, tokenizer: Tokenizer) -> Steps:
    """A step ends where the policy's next turn starts, so the steps that a redirection keeps have their replies."""
    spans = rollout.turn_spans
    texts = []
    ends = [*(start for start, _ in spans[1:]), len(rollout.tokens)]
    for (start, stop), end in zip(spans, ends, strict=True):
        said = tokenizer.decode(rollout.tokens[start:stop]).strip()
        texts.append(f"{said}\nResult: {observed(rollout.tokens[stop:end], tokenizer)}" if end > stop else said)
    return Steps(tuple(texts), tuple(ends))


def observed(tokens: Tokens, tokenizer: Tokenizer) -> str:
    """Return an environment's words without the chat template's markers and roles.

    Text that only spells a marker gets a space, so that it stays text in the prompt that quotes it.
    """
    pieces = (tokenizer.token_bytes[token] for token in tokens.tolist())
    parts = _FRAME.split(b"".join(b"\0" if _MARKER.fullmatch(piece.strip()) else piece for piece in pieces))
    text = b"\n".join(filter(None, map(bytes.strip, parts)))
    return _MARKER.sub(lambda found: b"%s %s" % (found[0][:1], found[0][1:]), text).decode(errors="replace")
