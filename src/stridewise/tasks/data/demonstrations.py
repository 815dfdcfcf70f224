"""Reads the responses that `sft` imitates, from a file of prompts and responses or from a run's right rollouts."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from stridewise.core.protocols import POLICY, Tokenizer
from stridewise.core.types import Group, Message, Problem, Reason, Rollout, Tokens, Verdict, as_tokens
from stridewise.tasks.data.conversations import final_reply, is_conversation, read_messages, without_reply
from stridewise.tasks.data.fields import Unusable, nested, optional
from stridewise.tasks.data.images import illustrated
from stridewise.tasks.data.readers.cells import Row, RowError, cell_text
from stridewise.tasks.data.readers.names import QUESTIONS
from stridewise.utils.errors import InputError

RESPONSES = ("response", "completion", "solution", "output", "answer")


@dataclass(frozen=True)
class Demonstration:
    where: str
    messages: tuple[Message, ...]
    response: str
    no_loss: Sequence[tuple[int, int]] = ()
    """These half-open spans of the response's characters carry no loss."""
    images: tuple[bytes, ...] = ()

    def tokenized(self, tokenizer: Tokenizer, system_prompt: str | None) -> Group:
        """Tokenize it. A token that touches a span carries no loss, and the closing stop token always does."""
        messages = self.messages
        if system_prompt is not None and messages[0].role != "system":
            messages = Message("system", system_prompt), *messages
        tokens, places = tokenizer.complete(self.response)
        mask = np.ones(len(tokens), bool)
        for start, end in self.no_loss:
            mask &= (places[:, 1] <= start) | (places[:, 0] >= end) | (start == end)
        try:
            prompt = tokenizer.render(messages, self.images)
        except InputError as error:
            raise InputError(f"{self.where}: {error}") from None
        return _imitated(self.where, prompt, tokens, mask, self.images)


def from_records(
    rows: Iterable[Row | RowError], question_column: str | None, response_column: str | None
) -> Iterator[Demonstration | RowError]:
    """Yield each row's demonstration, with an error in the place of each row that makes none."""
    for row in rows:
        try:
            yield row if isinstance(row, RowError) else _demonstration(row, question_column, response_column)
        except Unusable as fault:
            yield RowError(row.where, str(fault))


def from_rollouts(rows: Iterable[Row], tokenizer: Tokenizer) -> Iterator[Group]:
    """Yield the policy's right and finished rollouts, with the ids that were sampled."""
    for row in rows:
        stored = row.columns
        if stored.get("images"):
            raise InputError(
                f"{row.where} was sampled with images, of which a run keeps only small copies. "
                "Give sft a file with the prompts, the images and the responses."
            )
        # A redirection is left out, since its prompt holds a critique.
        own = stored.get("model", POLICY) == POLICY and not (stored.get("review") or {}).get("anchor")
        if own and stored["correct"] and not stored["cut_off"]:
            tokens = as_tokens(stored["tokens"])
            if tokenizer.decode(tokens) != stored["text"]:
                raise InputError(f"{row.where} was sampled with another tokenizer. Give a --model that has that run's.")
            yield _imitated(row.where, as_tokens(stored["prompt"]), tokens, np.array(stored["mask"], bool))


def _imitated(where: str, prompt: Tokens, tokens: Tokens, mask: Any, images: tuple[bytes, ...] = ()) -> Group:
    """Make a group with an advantage of 1, whose policy gradient is that of the log-likelihood."""
    zeros = np.broadcast_to(np.float32(0), len(tokens))
    rollout = Rollout(tokens, mask, zeros, zeros, verdict=Verdict.of(Reason.RIGHT), advantage=mask.astype(np.float32))
    return Group(Problem(where, (), "", images=images), prompt, (rollout,))


def _demonstration(row: Row, question_column: str | None, response_column: str | None) -> Demonstration:
    columns = row.columns
    found = f"Its columns are: {', '.join(columns)}."
    messages = read_messages(optional(columns, *([question_column] if question_column else chain(*QUESTIONS))))
    if not without_reply(messages):
        raise Unusable(f"it has no prompt. {found} Name the right one with --question-column.")
    value = optional(columns, *([response_column] if response_column else RESPONSES))
    if messages[-1].role == "assistant" and not response_column:
        response = messages[-1].content
    elif value and is_conversation(value):
        response = final_reply(value)
    else:
        response = value if isinstance(value, str) else cell_text(value)
    if not response.strip():
        raise Unusable(f"it has no response. {found} Name the right one with --answer-column.")
    spans = _spans(optional(columns, "no_loss"), len(response))
    messages, images = illustrated(without_reply(messages), row)
    return Demonstration(row.where, messages, str(response), spans, images)


def _spans(value: Any, length: int) -> list[tuple[int, int]]:
    with suppress(ValueError, TypeError):
        spans = [(start, end) for start, end in nested(value) or []]
        if all(isinstance(start, int) and isinstance(end, int) and 0 <= start <= end <= length for start, end in spans):
            return spans
    raise Unusable(f"no_loss must list spans of the response's {length:,} characters, such as [[0, 5], [12, 20]].")
