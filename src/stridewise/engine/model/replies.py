"""Cut a conversation's rendering into the prompt and the reply that `sft` teaches."""

import re
from collections.abc import Sequence

from stridewise.core.problems import Message, TurnExtras
from stridewise.engine.model.chat_tokenizer import ChatTokenizer
from stridewise.engine.model.prompt_guard import shows
from stridewise.utils.errors import InputError

OPEN_THINK = re.compile(r"<think>\s*$")
_CLOSED_THINK = re.compile(r"</think>\s*$")
_EMPTY_THINK = re.compile(r"^\s*(?:<think>\s*)?</think>\s*")


def cut_at_reply(
    tokenizer: ChatTokenizer, messages: Sequence[Message], images: Sequence[bytes], extras: TurnExtras
) -> tuple[str, str]:
    """Return the texts of the prompt and of the last turn. The turn keeps its reasoning under any template."""
    *asked, reply = messages
    prompt = tokenizer.chat(asked, True, images, extras)
    whole = tokenizer.chat(messages, False, images, extras)
    unopened = OPEN_THINK.sub("", prompt)
    start = next((part for part in (prompt, unopened) if whole.startswith(part)), None)
    calling = bool(extras.calls(len(asked)))
    body = reply.content
    if start is not None:
        body, stop = _cut_at_stop(whole[len(start) :], reply.content, list(tokenizer.stop_texts))
        if calling:
            stop = tokenizer.tool_format.with_kwargs(extras.template_kwargs).end_of_calls or stop
        if stop and tokenizer.stop_texts[stop] not in tokenizer.complete("")[0]:
            body += stop  # `complete` adds the usual one.

    before, closed, answer = reply.content.partition("</think>")
    inline = after_think(before).strip() if closed else ""
    thought = reasoning_of(extras, len(asked))
    if (inline or thought) and _CLOSED_THINK.search(prompt):
        raise InputError(
            "its reply has reasoning, but the chat template's prompt has switched thinking off. "
            "Switch it on in chat_template_kwargs, or take the reasoning out."
        )
    if inline and not shows(body, reply.content):  # Many templates drop the reasoning of past turns.
        body = with_reasoning(body, inline) if calling else reply.content
    if thought and not (shows(body, thought) if calling else shows(body, f"{thought} {answer or before}")):
        if tokenizer.template.has_own_reasoning_markers:
            raise InputError(
                "the chat template leaves out its reply's reasoning. Switch thinking on in chat_template_kwargs, "
                "write the reasoning into the reply's text with the model's own markers, or take it out."
            )
        body = with_reasoning(body, thought)
    if "</think>" not in body and start != prompt:
        return unopened, body  # The reply has no reasoning, so nothing would close the tag.
    return prompt, body


def reasoning_of(extras: TurnExtras, place: int) -> str:
    return str(extras.turns.get(place, {}).get("reasoning_content", "")).strip()


def with_reasoning(reply: str, thought: str) -> str:
    """Write reasoning before a reply, in the place of the empty block that a template may have left there."""
    return f"<think>\n{thought}\n</think>\n\n{_EMPTY_THINK.sub('', reply)}" if thought else reply


def after_think(text: str) -> str:
    return re.sub(r"^\s*<think>\s*", "", text)


def _cut_at_stop(rendered: str, content: str, stops: Sequence[str]) -> tuple[str, str]:
    """Return a rendered reply up to the stop token that ends it, and that token if there is one."""
    start = max(rendered.rfind(content.strip()[-40:]), 0) if content.strip() else 0
    ends = [(place, stop) for stop in stops if (place := rendered.find(stop, start)) >= 0]
    end, stop = min(ends, default=(len(rendered.rstrip()), ""))
    return rendered[:end], stop
