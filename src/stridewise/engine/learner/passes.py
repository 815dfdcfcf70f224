"""A micro-batch, and one pass of the model over it that never holds all its logits."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stridewise.core.types import Group, Rollout, rollouts_of
from stridewise.engine.model.logprobs import token_statistics
from stridewise.engine.model.model import Model
from stridewise.engine.model.packing import Packing

LOGITS_AT_ONCE = 2**26

Objective = Callable[[slice, Tensor, Tensor], Tensor]
"""The loss of some of a micro-batch's policy tokens, given which they are, their log-probs and their entropies."""


def micro_batches(groups: Sequence[Group], budget: int) -> Iterator[list[Group]]:
    """In order, each within the token budget unless one response is beyond it. A split group repeats its prompt.

    A prompt with images counts as half the budget at most, or a large image would be computed again for each response.
    """
    batch: list[Group] = []
    used = 0
    for group in groups:
        taken: list[Rollout] = []
        prompt = min(len(group.prompt), budget // 2) if group.problem.images else len(group.prompt)
        for rollout in group.rollouts:
            if used and used + len(rollout.tokens) + (0 if taken else prompt) > budget:
                yield [*batch, group.having(taken)] if taken else batch
                batch, taken, used = [], [], 0
            used += len(rollout.tokens) + (0 if taken else prompt)
            taken.append(rollout)
        if taken:
            batch.append(group.having(taken))
    if batch:
        yield batch


def run_pass(
    model: Model, batch: Sequence[Group], temperature: float, objective: Objective | None = None
) -> tuple[Tensor, Tensor]:
    """The log-probs and entropies of the policy's tokens, end to end. An objective's gradient is accumulated."""
    targets = torch.from_numpy(np.concatenate([r.tokens[r.mask] for r in rollouts_of(batch)])).to(model.device)
    logprobs, entropy = (torch.empty(len(targets), device=model.device) for _ in range(2))
    done = 0
    with model.learning() if objective else torch.no_grad():
        for logits in (_packed_logits if model.fast else _plain_logits)(model, batch):
            part = slice(done, done + len(logits))
            statistics = token_statistics(logits, targets[part], temperature)
            del logits
            if objective:
                objective(part, *statistics).backward()
            logprobs[part], entropy[part] = (values.detach() for values in statistics)
            done = part.stop
    model.end_pass()
    return logprobs, entropy


def _packed_logits(model: Model, batch: Sequence[Group]) -> Iterator[Tensor]:
    """Logits in chunks. Each chunk's backward pass stops at the hidden states; the body's runs once, at the end."""
    # A branch starts with the prompt's last token, so that its t-th hidden state predicts the response's t-th token.
    groups = [(g.prompt[:-1], [np.concatenate([g.prompt[-1:], r.tokens[:-1]]) for r in g.rollouts]) for g in batch]
    packing = Packing(groups, model.device)
    places = np.concatenate(
        [response[r.mask] for response, r in zip(packing.responses, rollouts_of(batch), strict=True)]
    )
    hidden = model.forward(partial(model.packed_hidden, packing, [group.problem.images for group in batch]))[0]
    hidden = hidden.index_select(0, torch.from_numpy(places).to(model.device))
    size = max(1, LOGITS_AT_ONCE // model.module.config.get_text_config().vocab_size)
    chunks = [chunk.detach().requires_grad_(hidden.requires_grad) for chunk in hidden.split(size)]
    for chunk in chunks:
        yield _head(model, chunk)
    if hidden.requires_grad:
        hidden.backward(torch.cat([chunk.grad for chunk in chunks if chunk.grad is not None]))


def _head(model: Model, hidden: Tensor) -> Tensor:
    with model.autocast():
        return model.head(hidden)


def _plain_logits(model: Model, batch: Sequence[Group]) -> Iterator[Tensor]:
    """One response at a time through the model's own forward pass."""
    for group in batch:
        for rollout in group.rollouts:
            tokens = torch.from_numpy(np.concatenate([group.prompt, rollout.tokens[:-1]]))[None].to(model.device)
            logits = model.forward(partial(_all_logits, model, tokens))[0, len(group.prompt) - 1 :]
            yield logits[torch.from_numpy(rollout.mask).to(model.device)]


def _all_logits(model: Model, tokens: Tensor) -> Tensor:
    return model.module(input_ids=tokens, use_cache=False).logits
