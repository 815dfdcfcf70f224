"""In an episode of several turns, a step is one turn of the policy together with the reply that it got."""

import re
from collections.abc import Sequence

from stridewise.core.arrays import Tokens
from stridewise.core.problems import Problem
from stridewise.core.protocols import Tokenizer
from stridewise.core.rollouts import Rollout
from stridewise.methods.feedback.steps import Steps

_MARKER = re.compile(rb"<(?=[^\s<>]*\w)[^\s<>]+>|\[/?[A-Z_]+\]")
_FRAME = re.compile(rb"\0(?:(?:system|user|assistant|model|tool|ipython)(?=[\n\0]))?")


def turn_steps(rollout: Rollout, prompt: Tokens, tokenizer: Tokenizer) -> Steps:
    """A step ends where the policy's next turn starts, so the steps that a redirection keeps have their replies.

    Where the context was rewritten, the reply is those of its messages that the row before did not have.
    """
    spans = rollout.turn_spans
    texts = []
    ends = [*(start for start, _ in spans[1:]), len(rollout.tokens)]
    for (start, stop), end in zip(spans, ends, strict=True):
        said = tokenizer.decode(rollout.tokens[0 if start == rollout.revealed else start : stop]).strip()
        reply = _messages(rollout.tokens[stop:end], tokenizer)
        if stop in rollout.row_starts:
            earlier = set(_messages(rollout.context_at(prompt, stop), tokenizer))
            reply = [message for message in reply[:-1] if message not in earlier] + reply[-1:]
        texts.append(f"{said}\nResult: {_joined(reply)}" if end > stop else said)
    return Steps(tuple(texts), tuple(ends))


def observed(tokens: Tokens, tokenizer: Tokenizer) -> str:
    """Return an environment's words without the chat template's markers and roles."""
    return _joined(_messages(tokens, tokenizer))


def quotable(text: str, problem: Problem) -> str:
    """Put a space into any marker that a model's text spells, where a prompt could take it for an image's place."""
    return _joined([text.encode(errors="replace")]) if problem.images else text


def _messages(tokens: Tokens, tokenizer: Tokenizer) -> list[bytes]:
    pieces = (tokenizer.token_bytes[token] for token in tokens.tolist())
    parts = _FRAME.split(b"".join(b"\0" if _MARKER.fullmatch(piece.strip()) else piece for piece in pieces))
    return list(filter(None, map(bytes.strip, parts)))


def _joined(messages: Sequence[bytes]) -> str:
    spaced = _MARKER.sub(lambda found: b"%s %s" % (found[0][:1], found[0][1:]), b"\n".join(messages))
    return spaced.decode(errors="replace")
