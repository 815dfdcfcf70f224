"""What `sft` imitates in a world: its expert's won episodes, played as each step needs them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from stridewise.config.recipes import SftRecipe
from stridewise.core.ranks import Ranks
from stridewise.core.seeds import derive
from stridewise.core.types import Group
from stridewise.tasks.data.problems import ProblemSet
from stridewise.tasks.envs.multi_turn import TaskEnv
from stridewise.trainer.data_order import Order
from stridewise.trainer.sharing import collect_groups
from stridewise.utils import console


def expert_batches(found: ProblemSet, env: TaskEnv, recipe: SftRecipe, ranks: Ranks) -> Callable[[int], list[Group]]:
    """From a step's number to its examples. Only the expert's turns carry a loss."""
    world, context = env.multi_turn_env(found.problems[0]), env.tokenizer.context
    order = Order(found.problems, recipe.prompts, recipe.seed)
    assert world

    @cache
    def warn_once(fault: str) -> None:
        console.warn(f"Some episodes of the expert of {found.name} are left out: they {fault}.")

    def batch(step: int) -> list[Group]:
        seeds = [derive(recipe.seed, step, "expert", place) for place in range(recipe.prompts)]
        problems, examples = order.batch(step), []
        for group in collect_groups(ranks, problems, lambda: world.demonstrate(ranks.own(problems), ranks.own(seeds))):
            [episode] = group.rollouts
            if episode.correct is False:
                warn_once(f"were not won within max_turns={recipe.max_turns}")
            elif len(group.prompt) + len(episode.tokens) > context:
                warn_once(f"do not fit the model's context of {context:,} tokens")
            elif episode.correct:
                examples.append(group.having([replace(episode, advantage=episode.mask.astype(np.float32))]))
        return examples

    return batch
