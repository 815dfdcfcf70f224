"""The true advantage of each step of a response is estimated by many continuations from the step's two ends.

That samples about `continuations` times the number of steps times the responses' tokens.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from stridewise.core.arrays import Floats, Tokens, as_tokens
from stridewise.core.columns import Column, read_cuts, read_numbers
from stridewise.core.rollouts import Group, Rollout
from stridewise.methods.values import continuation_rewards, episode_steps, even_cuts, known_mean, token_text
from stridewise.trainer.context import StepContext
from stridewise.trainer.plan import Phase, with_bonuses

MOST_STEPS = 16


def _per_step(name: str) -> Column[Floats]:
    return Column(name, [float], lambda value, r: read_numbers(name, value, len(TRUE_STARTS.of(r)), "step"))


TRUE_STARTS: Column[Tokens] = Column("true_starts", [int], partial(read_cuts, "true_starts"))
"""The first token of each step."""
TRUE_ADVANTAGES = _per_step("true_advantages")
"""The value after each step minus the value before it, as the mean of two independent estimates."""
TRUE_NOISE = _per_step("true_noise")
"""Half the difference between the two estimates, which has the variance of the error in their mean."""
TRUTH_COLUMNS = (TRUE_STARTS, TRUE_ADVANTAGES, TRUE_NOISE)


def with_truth(groups: Sequence[Group], context: StepContext, continuations: int, phase: Phase) -> list[Group]:
    """Add the truth's columns, under the reward with the phase's bonuses.

    The steps of an episode with a state are its turns, and those of any other response its lines and sentences. A
    rollout has no truth if it has one step, or if it or its continuations could not be judged.
    """
    text_of = token_text(context.tokenizer)
    env = context.rollouts.env
    context.bonuses = phase.bonuses
    groups = with_bonuses(groups, phase)

    def steps(group: Group, rollout: Rollout) -> Tokens:
        if env.has_state(group.problem) and rollout.turns > 1:
            return even_cuts(as_tokens([start for start, _ in rollout.turn_spans]), MOST_STEPS)
        return episode_steps(rollout, text_of, MOST_STEPS, env)

    cuts = {r: steps(group, r) for group in groups for r in group.rollouts if r.reward is not None and r.length}
    cuts = {rollout: places for rollout, places in cuts.items() if len(places) > 1}
    rewards = continuation_rewards(groups, cuts, 2 * continuations, context, "truth")

    def with_columns(rollout: Rollout) -> Rollout:
        if rollout not in cuts:
            return rollout
        values = np.array([*known_mean(rewards[rollout].reshape(-1, 2, continuations)), [rollout.reward] * 2])
        if np.isnan(values).any():
            return rollout
        first, second = np.diff(values, axis=0).T
        rollout = TRUE_STARTS.put(rollout, cuts[rollout])
        rollout = TRUE_ADVANTAGES.put(rollout, _as_stored((first + second) / 2))
        return TRUE_NOISE.put(rollout, _as_stored((first - second) / 2))

    return [group.with_rollouts(replace(with_columns(r), bonus=0.0) for r in group.rollouts) for group in groups]


def _as_stored(values: Floats) -> Floats:
    """Round to the precision of the files, so that a saved audit gives the same figures as a new one."""
    return values.astype(np.float32).astype(np.float64)
