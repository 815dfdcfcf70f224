"""The sizes of a run's data that its memory depends on, and the batches that follow from them."""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from stridewise.analysis.evaluator import RESPONSES_AT_ONCE
from stridewise.config.configs import RunConfig, TrainConfig
from stridewise.core.problems import Problem
from stridewise.core.rollouts import Group
from stridewise.engine.memory.batch import Batch
from stridewise.jobs.data import has_environment
from stridewise.tasks.envs.task import TaskEnv

USUAL_PROMPT = 256
"""The number of tokens that a plan assumes for a prompt if it has seen none."""
PROMPTS_MEASURED = 8


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int = USUAL_PROMPT
    held_out: int | None = None
    """The number of held-out problems, if they were read."""
    example_tokens: int | None = None
    """What the longest example of `sft` has beyond `prompt_tokens`."""

    @classmethod
    def of_examples(cls, examples: Sequence[Group], held_out: int) -> "Workload":
        prompt = max(len(example.prompt) for example in examples)
        rows = (row for example in examples for rollout in example.rollouts for row in rollout.rows(example.prompt))
        longest = max(len(row.prompt) + len(row.tokens) for row in rows)
        return cls(prompt, held_out, max(longest - prompt, 1))

    def step(self, config: RunConfig, ranks: int) -> Batch:
        """Return one rank's share of a step's plain rollouts or examples, with every turn at the length limit."""
        groups = math.ceil(config.batches.prompts / ranks)
        group_size = config.sampling.group_size if isinstance(config, TrainConfig) else 1
        turns = config.task.environment.max_turns if has_episodes(config) else 1
        response = self.example_tokens or turns * config.sampling.max_new_tokens
        return Batch(groups, group_size, self.prompt_tokens, response)

    def evaluation(self, config: RunConfig, step: Batch) -> Batch | None:
        """Return the held-out responses that are sampled at once, if the run has any."""
        evaluation = config.evaluation
        if not evaluation.eval_data:
            return None
        groups_at_once = max(1, RESPONSES_AT_ONCE // evaluation.eval_samples)
        groups = min(groups_at_once, self.held_out or evaluation.eval_limit or RESPONSES_AT_ONCE)
        usual_limit = config.sampling.max_new_tokens if self.example_tokens else step.response
        response = evaluation.eval_max_new_tokens or usual_limit
        return replace(step, groups=groups, group_size=evaluation.eval_samples, response=response)


def has_episodes(config: RunConfig) -> bool:
    """Say whether an environment or an agent makes the prompts, and answers the turns."""
    return bool(config.task.agent.agent) or has_environment(config.batches.data, config.task)


def with_most_text(problems: Iterable[Problem]) -> list[Problem]:
    """Return the few problems among which the longest prompt is likely to be, so that only those are tokenized."""

    def size(problem: Problem) -> tuple[int, int]:
        return len(problem.images), sum(len(message.content) for message in problem.messages) + len(problem.prefill)

    return heapq.nlargest(PROMPTS_MEASURED, problems, key=size)


def longest_prompt(env: TaskEnv, problems: Iterable[Problem]) -> int:
    """An environment or an agent has a prompt only in an episode."""
    questions = with_most_text(problem for problem in problems if not env.has_state(problem))
    return max((len(env.prompt(problem)) for problem in questions), default=USUAL_PROMPT)
