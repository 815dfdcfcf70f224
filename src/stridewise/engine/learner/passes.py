"""Run the model over a micro-batch without ever holding all its logits."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from stridewise.core.rollouts import EpisodeRow, Group, rollouts_of
from stridewise.engine.model.logprobs import token_statistics
from stridewise.engine.model.model import Model
from stridewise.engine.model.output_layer import logit_rule, output_layer_input, own_logits
from stridewise.engine.model.packing import Packing, upload, without_cudnn
from stridewise.engine.model.padding import padded_pass
from stridewise.engine.model.shared_prompts import can_share_prompts, has_shared_prompt, shared_pass
from stridewise.engine.model.vocabulary import head_in

LOGITS_AT_ONCE = 2**26

Objective = Callable[[slice, Tensor, Tensor], Tensor]
"""A function from a slice of a micro-batch's policy tokens, their log-probs and their entropies to a loss."""

Head = Callable[[Tensor], Tensor]
"""A function from hidden states to their logits, which the caller may overwrite."""


def run_pass(
    model: Model,
    batch: Sequence[Group],
    temperature: float,
    objective: Objective | None = None,
    whole_responses: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the log-probs and entropies of the policy's tokens, end to end, and accumulate an objective's gradient.

    With `whole_responses`, no response is split between two calls of the objective.
    """
    targets = upload(np.concatenate([r.tokens[r.mask] for r in rollouts_of(batch)]), model.device)

    def statistics_of(chunks: Iterator[Tensor], objective: Objective | None) -> tuple[Tensor, Tensor]:
        logprobs = torch.empty(len(targets), device=model.device)
        entropy = torch.empty_like(logprobs)
        done = 0
        for logits in chunks:
            part = slice(done, done + len(logits))
            statistics = token_statistics(logits, targets[part], temperature)
            del logits
            if objective:
                objective(part, *statistics).backward()
            logprobs[part], entropy[part] = (values.detach() for values in statistics)
            done = part.stop
        return logprobs, entropy

    with model.learning() if objective else torch.no_grad(), without_cudnn():
        hidden, head = _hidden_and_head(model, batch)
        size = _chunk_size(model)
        if objective and whole_responses and len(hidden) > size:  # Only the output layer runs twice.
            with torch.no_grad():
                statistics = statistics_of(_chunked_logits(head, hidden.detach(), size), None)
            objective = _linearised(objective, *statistics)
        statistics = statistics_of(_chunked_logits(head, hidden, size), objective)
    model.end_pass()
    return statistics


@torch.no_grad()
def logits_of(model: Model, batch: Sequence[Group]) -> Iterator[Tensor]:
    """Yield the logits that predict the policy's tokens, a chunk at a time."""
    with without_cudnn():
        hidden, head = _hidden_and_head(model, batch)
        yield from _chunked_logits(head, hidden, _chunk_size(model))
    model.end_pass()


def _chunk_size(model: Model) -> int:
    return max(1, LOGITS_AT_ONCE // model.module.config.get_text_config().vocab_size)


def _linearised(objective: Objective, logprobs: Tensor, entropy: Tensor) -> Objective:
    """Return a token-wise objective with the gradient that `objective` has at these values."""
    objective(slice(0, len(logprobs)), logprobs.requires_grad_(), entropy.requires_grad_()).backward()

    def linear(part: slice, *statistics: Tensor) -> Tensor:
        pairs = zip(statistics, (logprobs.grad, entropy.grad), strict=True)
        return torch.stack([values @ slope[part] for values, slope in pairs if slope is not None]).sum()

    return linear


def _hidden_and_head(model: Model, batch: Sequence[Group]) -> tuple[Tensor, Head]:
    """Run the body. Return the hidden states that predict the policy's tokens, and what makes logits of them."""
    layer = model.module.get_output_embeddings()
    if model.fast:
        return _packed_hidden(model, batch), head_in(model.dtype, layer)
    rows = [row for group in batch for row in _rows_of(group)]
    rule = logit_rule(model)
    if rule is None:  # The model's own logits stand for the hidden states.
        return padded_pass(model, rows, own_logits), torch.clone
    if has_shared_prompt(rows) and can_share_prompts(model):
        hidden = shared_pass(model, rows)
    else:
        hidden = padded_pass(model, rows, output_layer_input)
    products = head_in(model.dtype, layer)  # Sharded weights are gathered only once the pass has begun.
    return hidden, lambda chunk: rule.apply(products(chunk))


def _packed_hidden(model: Model, batch: Sequence[Group]) -> Tensor:
    """Return the hidden states that predict the policy's tokens, as [policy tokens, width]."""
    rows = [(index, row) for index, group in enumerate(batch) for row in _rows_of(group)]
    by_prompt: dict[tuple[int, bytes], list[int]] = {}  # A group's rows with the same prompt compute it once.
    for number, (index, row) in enumerate(rows):
        by_prompt.setdefault((index, row.prompt.tobytes()), []).append(number)

    packed_groups = []
    for numbers in by_prompt.values():
        same_prompt = [rows[number][1] for number in numbers]
        prompt = same_prompt[0].prompt
        # A packed response starts with the prompt's last token, so that its t-th hidden state predicts its t-th token.
        packed_groups.append((prompt[:-1], [np.concatenate([prompt[-1:], row.tokens[:-1]]) for row in same_prompt]))
    images = [batch[index].problem.images for index, _ in by_prompt]
    packing = Packing(packed_groups, model.device, has_images=any(images))
    hidden = model.forward(partial(model.packed_hidden, packing, images))[0]

    places_of = dict(zip(chain.from_iterable(by_prompt.values()), packing.responses, strict=True))
    places = np.concatenate([places_of[number][row.mask] for number, (_, row) in enumerate(rows)])
    return hidden.index_select(0, upload(places, model.device))


def _rows_of(group: Group) -> list[EpisodeRow]:
    """Return the rows that have policy tokens. Each is computed under its own prompt, and sees no other row."""
    return [row for rollout in group.rollouts for row in rollout.rows(group.prompt) if row.mask.any()]


def _chunked_logits(head: Head, hidden: Tensor, size: int) -> Iterator[Tensor]:
    """Each chunk's backward pass stops at the hidden states. The body's backward pass runs once, at the end."""
    chunks = [chunk.detach().requires_grad_(hidden.requires_grad) for chunk in hidden.split(size)]
    yield from map(head, chunks)
    if hidden.requires_grad:
        hidden.backward(torch.cat([chunk.grad for chunk in chunks if chunk.grad is not None]))
