"""Supervised training is a plan like any other: an explorer supplies examples, whose tokens have an advantage of 1."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from stridewise.config.configs import SftConfig
from stridewise.config.places import with_values
from stridewise.core.arrays import Metrics
from stridewise.core.problems import Problem
from stridewise.core.protocols import POLICY
from stridewise.core.ranks import Ranks
from stridewise.core.rollouts import Assignment, Group, rollouts_of
from stridewise.core.seeds import derive
from stridewise.jobs.data import fitting_problems, held_out_problems, task_for
from stridewise.jobs.inputs import Inputs
from stridewise.jobs.lessons import asked_in, digest_of, examples_of, read_lessons
from stridewise.jobs.start import Start
from stridewise.methods.losses import LossSettings, build_loss
from stridewise.methods.phrase_files import read_library
from stridewise.runs.folder import RunFolder
from stridewise.tasks.data.problems import ProblemSet
from stridewise.tasks.envs.multi_turn import MultiTurnEnv
from stridewise.tasks.graders.manager import RewardManager
from stridewise.trainer.context import RolloutContext, StepContext
from stridewise.trainer.data_order import Order
from stridewise.trainer.plan import Phase, Plan
from stridewise.trainer.rollout import collect_groups
from stridewise.trainer.trainer import Collected, StepResult, Trainer
from stridewise.utils import console

_METRICS = ("trained_tokens", "grad_norm", "lr", "sampled_tokens", "flops", "seconds")


@dataclass(frozen=True)
class Imitation:
    """The explorer and the credit of `sft`."""

    batch: Callable[[int], Sequence[Group]]

    def explore(self, groups: Sequence[Group], context: StepContext) -> tuple[list[Group], Metrics]:
        return list(self.batch(context.step)), {}

    def assign(self, groups: Sequence[Group]) -> Assignment:
        return Assignment([rollout.mask.astype(np.float32) for rollout in rollouts_of(groups)])


class SftTrainer(Trainer):
    """A trainer whose loss is the negative log-likelihood, and which reports only what applies to that."""

    def learn(self, collected: Collected) -> StepResult:
        result = super().learn(collected)
        kept = {name: result.metrics.get(name) for name in _METRICS}
        return StepResult(result.groups, {"loss": result.metrics.get("nll"), **kept})


def read_inputs(config: SftConfig, start: Start, stack: ExitStack) -> Inputs:
    """Read and check the data, and then the model's small files. `stack` closes the graders and the environment."""
    task = config.task
    reward_manager = stack.enter_context(RewardManager(task.grading))
    data = read_lessons(config)
    as_problems = with_values(task, {"question_column": None, "answer_column": None})
    held_out = held_out_problems(config.evaluation, as_problems, reward_manager)

    from stridewise.engine.model.source import ModelSource  # Importing torch takes seconds, so bad data fails first.

    source = ModelSource(config.model, start.pinned_revision(config, POLICY))
    env = stack.enter_context(task_for(task, source.tokenizer, reward_manager))
    examples: Sequence[Group] = ()
    if isinstance(data, ProblemSet):
        data = fitting_problems(data, task, config.sampling.max_new_tokens, env)
        problems = data.problems
        data_hash = data.digest
    else:
        examples = examples_of(data, config, source.tokenizer, env.questions.toolbox.schemas)
        problems = [] if isinstance(data, RunFolder) else list(asked_in(data))
        data_hash = digest_of(examples)
    if held_out:
        held_out = fitting_problems(held_out, task, config.sampling.max_new_tokens, env)
    library = read_library(config.patterns)
    return Inputs({POLICY: source}, env, library, problems, held_out, {"data_hash": data_hash}, examples)


def build_trainer(config: SftConfig, inputs: Inputs, ranks: Ranks) -> SftTrainer:
    from stridewise.engine.actors import ActorSpec, load_actors

    if inputs.examples:
        imitation = Imitation(Order(inputs.examples, config.batches.prompts, config.seed).batch)
    else:
        imitation = Imitation(_expert_batches(config, inputs, ranks))
    loss = build_loss(LossSettings(), config.sampling.max_new_tokens)
    phase = Phase(imitation, loss, explorers=(imitation,), group_size=0)

    specs = {POLICY: ActorSpec(inputs.sources[POLICY], config.learner)}
    actors = load_actors(specs, config.model, temperature=1.0, seed=config.seed, ranks=ranks)
    env = inputs.env
    no_problems = Order[Problem]([], 0, config.seed)
    rollouts = RolloutContext(
        env, env.tokenizer, no_problems, config.held_out_sampling, config.seed, ranks=ranks, steps=config.length.steps
    )
    return SftTrainer(Plan(lambda _: phase), actors, rollouts)


def _expert_batches(config: SftConfig, inputs: Inputs, ranks: Ranks) -> Callable[[int], list[Group]]:
    """Return a function from a step to the expert's episodes that are not lost, played when they are needed."""
    live = inputs.env.env_of(inputs.problems[0])
    assert isinstance(live, MultiTurnEnv)
    context = inputs.env.tokenizer.context
    order = Order(inputs.problems, config.batches.prompts, config.seed)
    warnings = console.Warnings()

    def leave_out(fault: str) -> None:
        warnings.once(fault, f"Some episodes of the expert of {config.batches.data} are left out: they {fault}.")

    def batch(step: int) -> list[Group]:
        problems = order.batch(step)
        seeds = [derive(config.seed, step, "expert", place) for place in range(len(problems))]
        played = collect_groups(ranks, problems, lambda: live.demonstrate(ranks.share(problems), ranks.share(seeds)))
        examples = []
        for group in played:
            [episode] = group.rollouts
            if episode.correct is False:
                leave_out(f"were not won within max_turns={config.task.environment.max_turns}")
            elif len(group.prompt) + len(episode.tokens) > context:
                leave_out(f"do not fit the model's context of {context:,} tokens")
            elif episode.reward is not None:
                examples.append(group)
        return examples

    return batch
