"""The batches of an update: which responses an optimizer step trains on, and what each token counts in the mean."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from stridewise.core.cost import Work
from stridewise.core.loss import Loss
from stridewise.core.rollouts import Group, Rollout, rollouts_of
from stridewise.engine.learner.partition import DUMMY_BATCH, Partition, split_rows
from stridewise.engine.model.packing import upload


@dataclass
class MicroBatch:
    """The responses of one pass. Each tensor has a value for each of their policy tokens, end to end."""

    groups: list[Group]
    shares: dict[Rollout, float]
    """What each token of a response counts in the loss's mean."""
    device: torch.device
    old_logprobs: Tensor | None = None
    """The log-probs before the step's first optimizer step, once they are known. `entropy` is from then too."""
    entropy: Tensor | None = None
    ref_logprobs: Tensor | None = None

    @property
    def is_padding(self) -> bool:
        return self.groups is DUMMY_BATCH

    @property
    def responses(self) -> int:
        return sum(len(group.rollouts) for group in self.groups)

    @property
    def tokens(self) -> int:
        """The number of tokens in the prompts and the responses."""
        return sum(len(group.prompt) + sum(len(r.tokens) for r in group.rollouts) for group in self.groups)

    def halves(self) -> list["MicroBatch"]:
        """Divide the responses in two, each with the log-probs that are known of it."""
        rollouts = list(rollouts_of(self.groups))
        middle = len(rollouts) // 2
        boundary = sum(rollout.length for rollout in rollouts[:middle])
        return [self._part(0, middle, slice(boundary)), self._part(middle, len(rollouts), slice(boundary, None))]

    def _part(self, start: int, stop: int, tokens: slice) -> "MicroBatch":
        """Return the responses from `start` to before `stop`, whose policy tokens are `tokens`."""
        groups = []
        before = 0
        for group in self.groups:
            if rollouts := group.rollouts[max(start - before, 0) : max(stop - before, 0)]:
                groups.append(group.with_rollouts(rollouts))
            before += len(group.rollouts)

        def cut(values: Tensor | None) -> Tensor | None:
            return None if values is None else values[tokens]

        return replace(
            self,
            groups=groups,
            old_logprobs=cut(self.old_logprobs),
            entropy=cut(self.entropy),
            ref_logprobs=cut(self.ref_logprobs),
        )

    def per_token(self, values_of: Callable[[Rollout], ArrayLike]) -> Tensor:
        """Join a value for each response, or an array that is aligned with its tokens, into a float32 tensor."""
        arrays = [np.broadcast_to(values_of(r), r.mask.shape)[r.mask] for r in rollouts_of(self.groups)]
        return upload(np.concatenate(arrays, dtype=np.float32), self.device)


@dataclass(frozen=True)
class MiniBatch:
    """The responses of one optimizer step."""

    micro_batches: list[MicroBatch]
    """The share of them that this rank runs."""
    work: Work
    """The size of one pass over all of them, on all ranks together."""


def plan_mini_batch(groups: Sequence[Group], loss: Loss, partition: Partition) -> MiniBatch:
    """Choose the responses that can have a gradient. Those that are skipped still count in the mean."""
    responses = list(rollouts_of(groups))
    counted = [r for r in responses if r.reward is not None and r.length and not (loss.mask_cut_off and r.cut_off)]
    counted_tokens = sum(r.length for r in counted)

    def share(episode: Rollout) -> float:
        if loss.mean == "token":
            return 1 / counted_tokens
        if loss.mean == "sequence":
            return 1 / (len(counted) * episode.length)
        return 1 / (len(responses) * loss.max_new_tokens)

    skips = loss.needs_advantage and not (loss.kl or loss.entropy or partition.settings.keep_uniform)
    shares = {episode: share(episode) for episode in counted if not skips or _has_signal(episode)}
    trained = [group.with_rollouts(r for r in group.rollouts if r in shares) for group in groups]
    work = Work.of(trained)

    if not loss.whole_responses:  # A loss of single tokens lets an episode's rows go into different passes.
        rows = split_rows(trained)
        trained = rows.groups
        shares = {row: shares[episode] for row, episode in rows.episodes.items()}

    batches = partition.for_learning(trained)
    return MiniBatch([MicroBatch(batch, shares, partition.model.device) for batch in batches], work)


def _has_signal(rollout: Rollout) -> bool:
    if rollout.advantage is None:
        return False
    return bool((rollout.advantage if rollout.weight is None else rollout.advantage * rollout.weight).any())
