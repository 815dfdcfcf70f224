"""Continue the beginning of an episode to its end, and grade the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from stridewise.core.arrays import Mask, Tokens
from stridewise.core.problems import Problem
from stridewise.core.protocols import Env, Sampler, Tokenizer
from stridewise.core.rollouts import Group, Rollout
from stridewise.trainer.rollout import PendingTurn, Sampling, play


@dataclass(frozen=True, eq=False)
class Prefix:
    """The first `tokens` of a response to `prompt`. The next token is the policy's."""

    problem: Problem
    prompt: Tokens
    tokens: Tokens
    mask: Mask
    parent: Tokens | None = None
    """An earlier prompt and response, whose KV cache a sampler may reuse."""
    row_starts: tuple[int, ...] = ()
    """As in a Rollout."""

    @classmethod
    def of(cls, group: Group, rollout: Rollout, length: int) -> Self:
        """A prefix that would end before or inside an environment's reply takes in the whole reply."""
        length += int(rollout.mask[length:].argmax())
        start = rollout.part(0, length)
        parent = rollout.row_around(group.prompt, length)
        return cls(group.problem, group.prompt, start.tokens, start.mask, parent, start.row_starts)

    @property
    def so_far(self) -> Rollout:
        return Rollout.unsampled(self.tokens, self.mask, self.row_starts)

    def group(self, continuations: tuple[Rollout, ...]) -> Group:
        """The group's prompt is what the policy saw after the prefix, so only the continuations would be trained."""
        return Group(self.problem, self.so_far.context_at(self.prompt), continuations)


def continue_and_grade(
    prefixes: Sequence[Prefix],
    seeds: Sequence[int],
    sampler: Sampler,
    env: Env,
    tokenizer: Tokenizer,
    sampling: Sampling,
    bonus: Callable[[Rollout], float] = lambda _: 0.0,
) -> list[tuple[Rollout, ...]]:
    """Return the continuations of each prefix, each with the verdict and the bonus of the whole episode.

    A turn that the prefix has begun has only the rest of its length limit.
    """
    members = range(sampling.group_size)
    turns = [
        PendingTurn(group, members, prefix.problem, prefix.prompt, prefix.so_far, seed, prefix.parent)
        for group, (prefix, seed) in enumerate(zip(prefixes, seeds, strict=True))
    ]
    has_turns = any(env.has_turns(prefix.problem) for prefix in prefixes)
    episodes = play(turns, seeds, sampler, env, tokenizer, replace(sampling, keep=has_turns))

    def continuation(episode: Rollout, prefix: Prefix) -> Rollout:
        rest = episode.part(len(prefix.tokens))
        return replace(rest, text=tokenizer.decode(rest.tokens), bonus=bonus(episode))

    return [
        tuple(continuation(episodes[group, member], prefix) for member in members)
        for group, prefix in enumerate(prefixes)
    ]
