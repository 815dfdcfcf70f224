"""An audit's problems and its model's small files, which are read and checked before any weights load."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import cycle, islice

from stridewise.config.configs import AuditConfig
from stridewise.config.places import with_values
from stridewise.core.problems import Problem
from stridewise.core.protocols import POLICY
from stridewise.jobs.audit.arms import Arm, named_models
from stridewise.jobs.audit.saved import NEW_FOLDER, new_manifest, refuse_missing_objects, saved_manifest
from stridewise.jobs.code import columns_hash, refuse_edited_code, running_code
from stridewise.jobs.data import answer_probe_for, fitting_problems, gradable_problems, task_for
from stridewise.jobs.models import Sources, sources_for
from stridewise.runs.audit_folder import AuditFolder
from stridewise.runs.manifest import Manifest, revision_key
from stridewise.tasks.envs.task import TaskEnv
from stridewise.tasks.graders.manager import RewardManager
from stridewise.trainer.context import RolloutContext
from stridewise.trainer.data_order import Order
from stridewise.trainer.play import Sampling
from stridewise.trainer.rescoring import TRAINING, ScoredBatch, changed_scoring
from stridewise.utils import console
from stridewise.utils.errors import InputError

FRESH_PER_PROBLEM = 4
"""A forecast is judged on this many groups for each audited one. They need no continuations, and so cost little."""


@dataclass(frozen=True)
class AuditTask:
    config: AuditConfig
    sources: Sources
    env: TaskEnv
    problems: Sequence[Problem]
    manifest: Manifest
    """What a new audit records of these inputs."""

    def batches(self) -> list[Sequence[Problem]]:
        return _in_batches(self.problems, self.config.batches.prompts)

    def fresh_batches(self) -> list[Sequence[Problem]]:
        """Return the problems after the audited ones. Too few of them are made up with the audited ones."""
        config = self.config
        count = FRESH_PER_PROBLEM * len(self.problems)
        task = with_values(config.task, {"skip_bad_rows": True})
        found = gradable_problems(config.batches.data, task, self.env.reward_manager, True, config.audit.limit + count)
        audited = {problem.id for problem in self.problems}
        fitting = fitting_problems(found, task, config.sampling.max_new_tokens, self.env).problems
        further = [problem for problem in fitting if problem.id not in audited]
        if len(further) < len(self.problems):
            console.note("The data has few further problems, so the forecast is also judged on the audited ones.")
            further += self.problems
        return _in_batches(list(islice(cycle(further), count)), FRESH_PER_PROBLEM * config.batches.prompts)

    def rollout_context(self, arm: Arm | None = None) -> RolloutContext:
        """An arm's context can force answers, if its method does."""
        config = self.config
        sampling = config.sampling
        return RolloutContext(
            self.env,
            self.env.tokenizer,
            Order(self.problems, config.batches.prompts, config.seed),
            Sampling(sampling.group_size, sampling.max_new_tokens, sampling.temperature, keep=True),
            config.seed,
            answer_probe=answer_probe_for(arm.config, self.env, self.problems) if arm else None,
            steps=math.ceil(len(self.problems) / config.batches.prompts),
        )


@contextmanager
def open_task(config: AuditConfig, arms: Sequence[Arm], folder: AuditFolder) -> Iterator[AuditTask]:
    """Yield the task for these arms. Inputs that differ from a saved audit's are refused."""
    saved = saved_manifest(folder)
    if saved:
        refuse_missing_objects(folder, saved, config)
    models = named_models(arms)
    with ExitStack() as stack:
        code = stack.enter_context(running_code(config.task))
        reward_manager = stack.enter_context(RewardManager(config.task.grading))
        found = gradable_problems(config.batches.data, config.task, reward_manager, True, config.audit.limit)
        for arm in arms:
            arm.config.method.credit_method.prepare(found.problems, {}, config.seed)  # It refuses what it cannot use.

        from stridewise.engine.model.source import (
            ModelSource,
        )  # Importing torch takes seconds, so bad data fails first.

        keeps_model = saved and saved.settings["model"] == config.model.model
        source = ModelSource(config.model, saved.revision() if saved and keeps_model else None)
        source.tokenizer.template.refuse_unread_kwargs()
        env = stack.enter_context(task_for(config.task, source.tokenizer, reward_manager))
        problems = fitting_problems(found, config.task, config.sampling.max_new_tokens, env).problems
        hashes = {
            revision_key(POLICY): source.revision,
            "chat_template_hash": source.template_hash,
            "data_hash": found.digest,
            "data_columns_hash": columns_hash(problems),
        }
        if saved:
            refuse_edited_code(folder.path, saved, code, NEW_FOLDER)
            _refuse_other_inputs(folder, saved, hashes)
            _refuse_other_scoring(folder, env, problems)
        sources = sources_for(source, config.model, models)
        yield AuditTask(config, sources, env, problems, new_manifest(config, hashes, code))


def _refuse_other_inputs(folder: AuditFolder, saved: Manifest, hashes: dict[str, str | None]) -> None:
    for key, value in hashes.items():
        if saved.hashes[key] != value:
            what = "chat template" if key.startswith("chat") else key.partition("_")[0]
            raise InputError(f"The {what} is not the one that {folder.path} audited. Put that back, or {NEW_FOLDER}.")


def _refuse_other_scoring(folder: AuditFolder, env: TaskEnv, problems: Sequence[Problem]) -> None:
    if change := changed_scoring(ScoredBatch.load(folder.scored(TRAINING), problems), env, env.tokenizer):
        raise InputError(
            f"The reward or the environment of {folder.path} has changed, or something that it reads: {change}. "
            f"Put that back, or {NEW_FOLDER}."
        )


def _in_batches(problems: Sequence[Problem], size: int) -> list[Sequence[Problem]]:
    return [problems[start : start + size] for start in range(0, len(problems), size)]
