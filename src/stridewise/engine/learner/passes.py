"""Run the model over a micro-batch without ever holding all its logits."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stridewise.core.types import Group, rollouts_of
from stridewise.engine.model.logprobs import token_statistics
from stridewise.engine.model.model import Model
from stridewise.engine.model.packing import Packing, upload, without_cudnn
from stridewise.engine.model.vocabulary import head_in

LOGITS_AT_ONCE = 2**26

Objective = Callable[[slice, Tensor, Tensor], Tensor]
"""An objective maps a slice of a micro-batch's policy tokens, their log-probs and their entropies to a loss."""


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

    def over(chunks: Iterator[Tensor], objective: Objective | None) -> tuple[Tensor, Tensor]:
        logprobs, entropy = (torch.empty(len(targets), device=model.device) for _ in range(2))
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
        if model.fast:
            hidden, size = _packed_hidden(model, batch), _chunk_size(model)
            if objective and whole_responses and len(hidden) > size:  # Only the output layer runs twice.
                with torch.no_grad():
                    statistics = over(_chunked_logits(model, hidden.detach(), size), None)
                objective = _linearised(objective, *statistics)
            statistics = over(_chunked_logits(model, hidden, size), objective)
        else:
            statistics = over(_plain_logits(model, batch), objective)
    model.end_pass()
    return statistics


@torch.no_grad()
def logits_of(model: Model, batch: Sequence[Group]) -> Iterator[Tensor]:
    """Yield the logits that predict the policy's tokens, a chunk at a time."""
    with without_cudnn():
        if model.fast:
            yield from _chunked_logits(model, _packed_hidden(model, batch), _chunk_size(model))
        else:
            yield from _plain_logits(model, batch)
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


def _packed_hidden(model: Model, batch: Sequence[Group]) -> Tensor:
    """Return the hidden states that predict the policy's tokens."""
    # A packed response starts with the prompt's last token, so that its t-th hidden state predicts its t-th token.
    groups = [(g.prompt[:-1], [np.concatenate([g.prompt[-1:], r.tokens[:-1]]) for r in g.rollouts]) for g in batch]
    packing = Packing(groups, model.device)
    places = np.concatenate([own[r.mask] for own, r in zip(packing.responses, rollouts_of(batch), strict=True)])
    hidden = model.forward(partial(model.packed_hidden, packing, [group.problem.images for group in batch]))[0]
    return hidden.index_select(0, upload(places, model.device))


def _chunked_logits(model: Model, hidden: Tensor, size: int) -> Iterator[Tensor]:
    """Each chunk's backward pass stops at the hidden states. The body's backward pass runs once, at the end."""
    chunks = [chunk.detach().requires_grad_(hidden.requires_grad) for chunk in hidden.split(size)]
    yield from map(head_in(model.dtype, model.module.get_output_embeddings()), chunks)
    if hidden.requires_grad:
        hidden.backward(torch.cat([chunk.grad for chunk in chunks if chunk.grad is not None]))


def _plain_logits(model: Model, batch: Sequence[Group]) -> Iterator[Tensor]:
    """Run one response at a time through the model's own forward pass."""
    for group in batch:
        for rollout in group.rollouts:
            places = upload(np.flatnonzero(rollout.mask), model.device)
            yield model.plain_logits(group.prompt, rollout.tokens).index_select(0, places)
