"""Split a step's groups into mini-batches, among ranks, and into micro-batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter

import numpy as np

from stridewise.core.arrays import as_tokens, common_length
from stridewise.core.problems import Problem
from stridewise.core.ranks import Ranks
from stridewise.core.rollouts import EpisodeRow, Group, Rollout
from stridewise.core.seeds import generator
from stridewise.engine.learner.padded_batches import longest_first, padded_batches
from stridewise.engine.model.model import Model
from stridewise.engine.model.shared_prompts import can_share_prompts
from stridewise.engine.settings import LearnerSettings

_ZERO = np.zeros(1, np.float32)
DUMMY_BATCH = [
    Group(
        Problem("", (), ""),
        as_tokens([0, 0]),
        (Rollout(as_tokens([0]), np.ones(1, bool), _ZERO, _ZERO, advantage=_ZERO),),
    )
]
"""The micro-batch that a rank runs, with a loss of 0, when it has fewer than another rank."""

SHARED_TOKEN_COST = 1 / 16
"""What a token counts in a scoring budget if the response before it has it too. Attention still copies its keys."""


def mini_batches(groups: Sequence[Group], count: int, step: int) -> list[list[Group]]:
    """Split the responses into `count` even parts, or into single responses if there are fewer than that.

    The groups are shuffled by the step. Their responses stay side by side, so that they still share their prompt.
    """
    if count == 1:
        return [list(groups)]
    order = generator("mini-batches", step).permutation(len(groups))
    responses = [(groups[place], rollout) for place in order for rollout in groups[place].rollouts]
    parts = np.array_split(np.arange(len(responses)), max(1, min(count, len(responses))))
    runs = (groupby((responses[place] for place in part), key=itemgetter(0)) for part in parts)
    return [[group.with_rollouts(rollout for _, rollout in pairs) for group, pairs in run] for run in runs]


@dataclass(frozen=True)
class Rows:
    """Episodes as rollouts of one row each. Their policy tokens, end to end, are those of the episodes."""

    groups: list[Group]
    episodes: dict[Rollout, Rollout]
    """The episode of each row."""


def split_rows(groups: Sequence[Group]) -> Rows:
    """Make each row that has policy tokens a rollout, so that a long episode need not fit into one micro-batch."""
    split: list[Group] = []
    episodes = {}
    for group in groups:
        rows: list[tuple[bytes, EpisodeRow, Rollout]] = []
        for episode in group.rollouts:
            for row in episode.rows(group.prompt):
                if row.mask.any():
                    rollout = _as_rollout(row, episode)
                    episodes[rollout] = episode
                    rows.append((row.prompt.tobytes(), row, rollout))
        for _, neighbours in groupby(rows, key=itemgetter(0)):
            _, same_prompt, rollouts = zip(*neighbours, strict=True)
            split.append(Group(group.problem, same_prompt[0].prompt, rollouts))
    return Rows(split, episodes)


def _as_rollout(row: EpisodeRow, episode: Rollout) -> Rollout:
    if not episode.row_starts:
        return episode
    return replace(
        episode,
        tokens=row.tokens,
        mask=row.mask,
        logprobs=episode.logprobs[row.span],
        entropy=episode.entropy[row.span],
        advantage=None if episode.advantage is None else episode.advantage[row.span],
        weight=None if episode.weight is None else episode.weight[row.span],
        row_starts=(),
    )


@dataclass(frozen=True)
class Partition:
    """The division of a model's passes among the ranks and into micro-batches. All ranks must call its methods."""

    model: Model
    settings: LearnerSettings
    ranks: Ranks

    def owners(self, groups: Sequence[Group]) -> list[int]:
        """Return each group's rank. A user's credit may be random and skip other responses on each, so one decides."""
        return self.ranks.lead(lambda: _balanced_owners(groups, self.ranks.count))

    def for_learning(self, groups: Sequence[Group]) -> list[list[Group]]:
        """Return this rank's micro-batches. Those of the plain path have responses of about one length."""
        share = self._share(groups, self.owners(groups))
        if not self.model.fast:
            share = longest_first(share, can_share_prompts(self.model))
        return self._batches(share, self._budget(groups), discount_shared=False)

    def for_scoring(self, groups: Sequence[Group], owners: Sequence[int]) -> list[list[Group]]:
        """Return this rank's micro-batches for a pass that keeps no activations, and so has room for more tokens."""
        longest = max((len(g.prompt) + len(r.tokens) for g in groups for r in g.rollouts), default=0)
        return self._batches(self._share(groups, owners), max(self._budget(groups), 2 * longest), discount_shared=True)

    def _share(self, groups: Sequence[Group], owners: Sequence[int]) -> list[Group]:
        return [group for group, owner in zip(groups, owners, strict=True) if owner == self.ranks.index]

    def _budget(self, groups: Sequence[Group]) -> int:
        longest_prompt = max((len(group.prompt) for group in groups), default=0)
        return self.settings.micro_batch_on(self.model.device.type, longest_prompt)

    def _batches(self, share: Sequence[Group], budget: int, discount_shared: bool) -> list[list[Group]]:
        """Ranks that hold shards of a model must make equally many passes, so DUMMY_BATCH pads their lists."""
        if self.model.fast:
            batches = list(micro_batches(share, budget, discount_shared))
        else:
            batches = list(padded_batches(share, budget, can_share_prompts(self.model)))
        if self.model.root:
            batches += [DUMMY_BATCH] * (max(self.ranks.gather(len(batches))) - len(batches))
        return batches


def _balanced_owners(groups: Sequence[Group], rank_count: int) -> list[int]:
    """Give the groups, the largest first, each to the rank that has the fewest tokens so far."""
    sizes = [sum(len(r.tokens) for r in g.rollouts) + len(g.prompt) * bool(g.rollouts) for g in groups]
    loads = np.zeros(rank_count)
    owners = [0] * len(groups)
    for place in np.argsort(sizes, kind="stable")[::-1]:
        owners[place] = int(loads.argmin())
        loads[owners[place]] += sizes[place]
    return owners


def micro_batches(groups: Sequence[Group], budget: int, discount_shared: bool = False) -> Iterator[list[Group]]:
    """Yield micro-batches in order, each within the token budget unless one response is over it.

    A split group repeats its prompt. A prompt with images counts as half the budget at most, or a large image would be
    computed again for each response. With `discount_shared`, a beginning that neighbours share counts little.
    """
    batch: list[Group] = []
    used = 0.0
    for group in groups:
        taken: list[Rollout] = []
        prompt = min(len(group.prompt), budget // 2) if group.problem.images else len(group.prompt)
        for rollout in group.rollouts:
            with_prompt = prompt + len(rollout.tokens)
            size: float = len(rollout.tokens) if taken else with_prompt
            if taken and discount_shared:
                size -= (1 - SHARED_TOKEN_COST) * common_length(taken[-1].tokens, rollout.tokens)
            if used and used + size > budget:
                yield [*batch, group.with_rollouts(taken)] if taken else batch
                batch = []
                taken = []
                used = 0
                size = with_prompt
            used += size
            taken.append(rollout)
        if taken:
            batch.append(group.with_rollouts(taken))
    if batch:
        yield batch
