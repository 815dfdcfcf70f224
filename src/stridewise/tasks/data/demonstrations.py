"""Reads the responses that `sft` imitates, from a file of prompts and responses or from a run's right rollouts.

A record is taught as the chat template renders it, and refused if that would leave out a part. Reasoning is taught also
where the template drops that of past turns. A run's rollouts need the same tokenizer. Those with images cannot be
imitated, since a run keeps only thumbnails.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np

from stridewise.core.arrays import Mask, Tokens, as_tokens
from stridewise.core.columns import read_row_starts
from stridewise.core.problems import Message, Problem, TurnExtras, with_question
from stridewise.core.protocols import POLICY, Tokenizer
from stridewise.core.rollouts import Group, Rollout
from stridewise.core.tool_format import Schema, tool_name
from stridewise.core.verdicts import Reason, Verdict
from stridewise.tasks.data import latex
from stridewise.tasks.data.conversations import (
    REASONING,
    is_conversation,
    json_objects,
    read_messages,
    record_extras,
    turn_extras,
    with_system_prompt,
    with_tool_roles,
    with_tools,
    without_reply,
)
from stridewise.tasks.data.fields import Unusable, by_plain_name, nested, optional
from stridewise.tasks.data.images import illustrated
from stridewise.tasks.data.loss_marks import refuse_record_weights, reply_marks
from stridewise.tasks.data.problems import DataSettings, training_rows
from stridewise.tasks.data.prompts import SURVEYED, PromptTemplate, system_turn, warn_of_unshown, with_context
from stridewise.tasks.data.readers.cells import Row, RowError, cell_text
from stridewise.tasks.data.readers.names import QUESTIONS, SYSTEMS
from stridewise.tasks.data.readers.padding import unpadded
from stridewise.tasks.envs.question import opens_reasoning
from stridewise.utils.errors import InputError
from stridewise.utils.user_code import Spec

RESPONSES = ("response", "completion", "solution", "output", "answer")


@dataclass(frozen=True)
class Demonstration:
    where: str
    messages: tuple[Message, ...]
    response: str
    no_loss: Sequence[tuple[int, int]] = ()
    """The half-open spans of the response's characters that carry no loss."""
    images: tuple[bytes, ...] = ()
    extras: TurnExtras = field(default_factory=TurnExtras)
    marks: Sequence[bool | None] = ()
    """Whether each of the assistant's turns carries loss, if the record says so."""

    def examples(self, tokenizer: Tokenizer, system_prompt: str | None, tools: Sequence[Schema] = ()) -> list[Group]:
        """Tokenize each reply that is taught, as an episode whose tool results carry no loss.

        With no marks, those are the last reply and each that calls a tool. With any, they are all but those marked 0.
        """
        messages = (*self.messages, Message("assistant", self.response))
        conversation, extras = with_system_prompt(messages, with_tools(self.extras, tools), system_prompt)
        answers = [place for place, message in enumerate(conversation) if message.role == "assistant"]
        untaught = {place for place, mark in zip(answers, self.marks, strict=False) if mark is False}
        replies = _replies(conversation)
        if all(mark is None for mark in self.marks):
            calling = [reply for reply in replies[:-1] if reply[1:] or extras.calls(reply[0])]
            replies = [*calling, replies[-1]]
        examples = []
        for places in replies:
            while places and places[-1] in untaught:
                places.pop()
            if places:
                examples.append(self._episode(tokenizer, conversation, extras, places, untaught))
        return examples

    def _episode(
        self,
        tokenizer: Tokenizer,
        messages: Sequence[Message],
        extras: TurnExtras,
        places: Sequence[int],
        untaught: Collection[int],
    ) -> Group:
        """Each turn is rendered as the last, and results as in a rollout, so the ids are those that `train` sees."""
        parts: list[Tokens] = []
        masks: list[Mask] = []
        for before, place in pairwise([0, *places]):
            turns = {earlier: fields for earlier, fields in extras.turns.items() if earlier <= place}
            prompt, text = tokenizer.render_reply(messages[: place + 1], self.images, replace(extras, turns=turns))
            if before:
                results = [result.content for result in messages[before + 1 : place]]
                names = [*map(tool_name, extras.calls(before)), *[""] * len(results)][: len(results)]
                prompt = tokenizer.tool_format.with_kwargs(extras.template_kwargs).encode_results(
                    parts[-1], names, results
                )
                if opens_reasoning(tokenizer, prompt) and "</think>" not in text:
                    text = f"\n</think>\n\n{text}"
            spanned = self if place == len(messages) - 1 else replace(self, no_loss=())
            tokens, mask = spanned._response_tokens(tokenizer, text)
            parts += [prompt, tokens]
            masks += [np.zeros(len(prompt), bool), mask & (place not in untaught)]
        return _imitated(self.where, parts[0], np.concatenate(parts[1:]), np.concatenate(masks[1:]), self.images)

    def _response_tokens(self, tokenizer: Tokenizer, text: str) -> tuple[Tokens, Mask]:
        """A token that touches a span carries no loss, and the closing stop token always does."""
        tokens, places = tokenizer.complete(text)
        mask = np.ones(len(tokens), bool)
        for start, end in self._spans_in(text):
            mask &= (places[:, 1] <= start) | (places[:, 0] >= end) | (start >= end)
        return tokens, mask

    def _spans_in(self, text: str) -> Iterator[tuple[int, int]]:
        """Move the spans to the rendered reply, in which the template may have respaced the reasoning and the rest."""
        parts = [self.response]
        if self.response not in text:
            parts = [part.strip() for part in re.split("</?think>", self.response)]
        in_response = len(self.response)
        in_text = len(text)
        for part in reversed(parts):
            in_response = self.response.rfind(part, 0, in_response)
            in_text = text.rfind(part, 0, in_text)
            if in_text < 0 and self.no_loss:
                raise InputError("the chat template rewrites the response, so no_loss cannot apply.")
            for start, end in self.no_loss:
                yield in_text + max(start - in_response, 0), in_text + min(end - in_response, len(part))


def _replies(messages: Sequence[Message]) -> list[list[int]]:
    """Return the places of each reply's turns. Only results come between the turns of one reply."""
    replies: list[list[int]] = []
    for place in (place for place, message in enumerate(messages) if place and message.role == "assistant"):
        if replies and {message.role for message in messages[replies[-1][-1] + 1 : place]} == {"tool"}:
            replies[-1].append(place)
        else:
            replies.append([place])
    return replies


def from_records(source: Spec, settings: DataSettings) -> Iterator[Demonstration | RowError]:
    """Yield each row's demonstration, or its error."""
    template = PromptTemplate(settings.prompt_template) if settings.prompt_template else None
    surveyed: list[tuple[Mapping[str, Any], str]] = []
    benchmark, rows = training_rows(source, settings)
    for row in rows:
        try:
            made = row if isinstance(row, RowError) else _demonstration(row, settings, template)
        except Unusable as fault:
            made = RowError(row.where, str(fault))
        if isinstance(row, Row) and isinstance(made, Demonstration) and len(surveyed) < SURVEYED:
            texts = [*(message.content for message in made.messages), made.response]
            surveyed.append((by_plain_name(row.columns), "\n".join(texts)))
        if benchmark and isinstance(made, Demonstration) and not template:  # The prompt is then that of `train`.
            made = replace(made, messages=benchmark.instructed(Problem(made.where, made.messages, "")).messages)
        yield made
    warn_of_unshown(
        str(source), surveyed, {"messages", "conversations", "conversation", "text", "tools", "chat_template_kwargs"}
    )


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
        by_policy = stored.get("model", POLICY) == POLICY and not (stored.get("review") or {}).get("anchor")
        if by_policy and stored["correct"] and not stored["cut_off"]:
            tokens = as_tokens(stored["tokens"])
            if max([*stored["prompt"], *stored["tokens"]]) >= len(tokenizer.token_bytes):
                raise InputError(f"{row.where} has a token beyond the model's embedding. Give that run's --model.")
            if tokenizer.decode(tokens) != stored["text"]:
                raise InputError(f"{row.where} was sampled with another tokenizer. Give a --model that has that run's.")
            mask = np.array(stored["mask"], bool)
            try:
                row_starts = read_row_starts(stored.get("row_starts"), mask)
            except ValueError as error:
                raise RowError(row.where, str(error)) from None
            yield _imitated(row.where, as_tokens(stored["prompt"]), tokens, mask, row_starts=row_starts)


def _imitated(
    where: str,
    prompt: Tokens,
    tokens: Tokens,
    mask: Mask,
    images: tuple[bytes, ...] = (),
    row_starts: tuple[int, ...] = (),
) -> Group:
    """Make a group with an advantage of 1, whose policy gradient is that of the log-likelihood."""
    zeros = np.broadcast_to(np.float32(0), len(tokens))
    verdict = Verdict.of(Reason.RIGHT)
    advantage = mask.astype(np.float32)
    rollout = Rollout(tokens, mask, zeros, zeros, verdict=verdict, advantage=advantage, row_starts=row_starts)
    return Group(Problem(where, (), "", images=images), prompt, (rollout,))


def _demonstration(row: Row, settings: DataSettings, template: PromptTemplate | None) -> Demonstration:
    columns = row.columns
    found = f"Its columns are: {', '.join(columns)}."
    asked = optional(columns, *([settings.question_column] if settings.question_column else chain(*QUESTIONS)))
    messages = read_messages(asked) or ((Message("user", ""),) if template else ())
    if not without_reply(messages):
        raise Unusable(f"it has no prompt. {found} Name the right one with --question-column.")
    messages = _with_reply(messages, columns, settings.answer_column)
    messages = _with_earlier_turns(messages, columns, template)
    tools = json_objects(unpadded(columns, settings.tools_column)) if settings.tools_column else []
    conversation, extras = with_tool_roles(messages, record_extras(messages, columns, tools))
    *prompt, reply = conversation
    if reply.role != "assistant" or not (reply.content.strip() or extras.calls(len(prompt))):
        raise Unusable(f"it has no response. {found} Name the right one with --answer-column.")
    reasoning = turn_extras({name: optional(columns, name) for name in REASONING})
    extras = replace(extras, turns={**extras.turns, len(prompt): reasoning | dict(extras.turns.get(len(prompt), {}))})
    messages = _completed(tuple(prompt), row, template, conversational=is_conversation(nested(asked)))
    question, response = latex.restored([messages[-1].content, reply.content])
    latex.require_no_doubt([question, response])
    messages = (*messages[:-1], replace(messages[-1], content=question))
    refuse_record_weights(columns)
    spans = _spans(optional(columns, "no_loss"), len(response))
    if spans and response != reply.content:
        raise Unusable("its response has LaTeX with single backslashes, which moves no_loss. Write each one twice.")
    messages, images = illustrated(messages, row)
    return Demonstration(row.where, messages, response, spans, images, extras, reply_marks(conversation))


def _with_reply(
    messages: tuple[Message, ...], columns: Mapping[str, Any], answer_column: str | None
) -> tuple[Message, ...]:
    """Return the whole conversation. A completion of several turns has tool calls and results before its reply."""
    answered = optional(columns, *([answer_column] if answer_column else RESPONSES))
    if is_conversation(answered):
        replies = read_messages(answered)
    else:
        replies = (Message("assistant", str(answered) if isinstance(answered, str) else cell_text(answered)),)
    if messages[-1].role != "assistant" or answer_column:
        return without_reply(messages) + (replies if answered is not None else ())
    if optional(columns, "prompt") and optional(columns, "completion") and replies[-1] != messages[-1]:
        raise Unusable(
            "its prompt ends with the assistant's turn, and it has a completion too. "
            "Move that turn's text to the start of the completion, and list its span in no_loss."
        )
    return messages


def _with_earlier_turns(
    messages: tuple[Message, ...], columns: Mapping[str, Any], template: PromptTemplate | None
) -> tuple[Message, ...]:
    """Add the system turn and the pairs of earlier turns that ShareGPT's and Alpaca's layouts keep in columns."""
    placed = template.fields if template else ()
    history = None if "history" in placed else nested(optional(columns, "history"))
    if messages[0].role != "system" and isinstance(history, list) and all(map(_is_exchange, history)):
        turns = [
            {"role": role, "content": text}
            for exchange in history
            for role, text in zip(("user", "assistant"), exchange, strict=True)
        ]
        messages = read_messages(turns) + messages
    system = system_turn(optional(columns, *(name for name in SYSTEMS if name not in placed)))
    return (Message("system", system), *messages) if system and messages[0].role != "system" else messages


def _is_exchange(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(text, str) for text in value)


def _completed(
    messages: tuple[Message, ...], row: Row, template: PromptTemplate | None, conversational: bool
) -> tuple[Message, ...]:
    """Add the columns that belong in the prompt: those of the template, or else a passage and Alpaca's `input`."""
    question = messages[-1].content
    instruction, supplied = (cell_text(optional(row.columns, name)) for name in ("instruction", "input"))
    if template:
        return template.apply(Problem(row.where, messages, "", columns=row.columns)).messages
    if conversational:
        return messages
    if supplied and read_messages(supplied) != messages[-1:] and (supplied not in question or question == instruction):
        question += f"\n\n{supplied}"
    return with_question(messages, with_context(question, by_plain_name(row.columns)))


def _spans(value: Any, length: int) -> list[tuple[int, int]]:
    with suppress(ValueError, TypeError):
        spans = [(start, end) for start, end in nested(value) or []]
        if all(isinstance(start, int) and isinstance(end, int) and 0 <= start <= end <= length for start, end in spans):
            return spans
    raise Unusable(f"no_loss must list spans of the response's {length:,} characters, such as [[0, 5], [12, 20]].")
