"""Split responses into the plain path's micro-batches, in which padding counts as tokens do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stridewise.core.rollouts import Group, Rollout

COPIED_TOKEN_COST = 1 / 16
"""What a shared prompt's token counts in each row, whose attention has its own copy of the keys and values."""

RECURRENT_CHUNK = 64
"""A recurrent layer computes its tokens in chunks of this many, so a shorter response takes as much memory."""


def padded_batches(groups: Sequence[Group], budget: int, share_prompts: bool) -> Iterator[list[Group]]:
    """Yield micro-batches in order, each within the token budget unless one response is over it."""
    batch: list[Group] = []
    shape = _Shape()
    for group in groups:
        for rollout in group.rollouts:
            shape = shape.with_episode(group, rollout)
            if batch and shape.tokens(share_prompts) > budget:
                yield batch
                batch = []
                shape = _Shape().with_episode(group, rollout)
            batch.append(group.with_rollouts([rollout]))
    if batch:
        yield batch


def longest_first(groups: Sequence[Group], share_prompts: bool) -> list[Group]:
    """Sort the responses, so that neighbours need little padding. To share their prompt, a group's stay together."""
    if share_prompts:
        groups = [group.with_rollouts(sorted(group.rollouts, key=lambda r: -len(r.tokens))) for group in groups]
    else:
        groups = [group.with_rollouts([rollout]) for group in groups for rollout in group.rollouts]
    filled = [group for group in groups if group.rollouts]
    return sorted(filled, key=lambda group: -_Shape().with_episode(group, group.rollouts[0]).longest_row)


@dataclass(frozen=True)
class _Shape:
    """The sizes of a micro-batch that decide how many tokens it is padded to."""

    rows: int = 0
    prompts: frozenset[bytes] = frozenset()
    longest_prompt: int = 0
    longest_response: int = 0
    longest_row: int = 0

    def with_episode(self, group: Group, episode: Rollout) -> "_Shape":
        shape = self
        for row in episode.rows(group.prompt):
            if row.mask.any():
                shape = _Shape(
                    rows=shape.rows + 1,
                    prompts=shape.prompts | {row.prompt.tobytes()},
                    longest_prompt=max(shape.longest_prompt, len(row.prompt)),
                    longest_response=max(shape.longest_response, len(row.tokens)),
                    longest_row=max(shape.longest_row, len(row.prompt) + len(row.tokens)),
                )
        return shape

    def tokens(self, share_prompts: bool) -> float:
        if not share_prompts or len(self.prompts) == self.rows:
            return self.rows * self.longest_row
        each_row = max(self.longest_response, RECURRENT_CHUNK) + COPIED_TOKEN_COST * self.longest_prompt
        return len(self.prompts) * self.longest_prompt + self.rows * each_row
