"""The true advantage of each step of a response is estimated by many continuations from the step's two ends."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.core.arrays import Floats, Tokens, as_tokens
from stridewise.core.rollouts import Group, Rollout, rollouts_of
from stridewise.methods.values import continuation_rewards, episode_steps, even_cuts, known_mean, token_text
from stridewise.trainer.context import StepContext

MOST_STEPS = 16


@dataclass(frozen=True, eq=False)
class Truth:
    cuts: Tokens
    """The first tokens of a response's reasoning steps."""
    advantages: Floats
    """Two independent estimates of the value after each reasoning step minus the value before it, as [2, steps]."""


def estimate_truth(groups: Sequence[Group], context: StepContext, continuations: int) -> list[Truth | None]:
    """The steps of an episode with a state are its turns, and those of any other response its lines and sentences.

    A rollout has no truth if it has one step, or if it or its continuations could not be judged.
    """
    text_of = token_text(context.tokenizer)
    env = context.rollouts.env

    def steps(group: Group, rollout: Rollout) -> Tokens:
        if env.has_state(group.problem) and rollout.turns > 1:
            return even_cuts(as_tokens([start for start, _ in rollout.turn_spans]), MOST_STEPS)
        return episode_steps(rollout, text_of, MOST_STEPS, env)

    cuts = {r: steps(group, r) for group in groups for r in group.rollouts if r.reward is not None and r.length}
    cuts = {rollout: places for rollout, places in cuts.items() if len(places) > 1}
    rewards = continuation_rewards(groups, cuts, 2 * continuations, context, "truth")

    def truth(rollout: Rollout) -> Truth | None:
        values = np.array([*known_mean(rewards[rollout].reshape(-1, 2, continuations)), [rollout.reward] * 2])
        return None if np.isnan(values).any() else Truth(cuts[rollout], np.diff(values, axis=0).T)

    return [truth(rollout) if rollout in cuts else None for rollout in rollouts_of(groups)]
