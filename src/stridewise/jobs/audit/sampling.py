"""The stage of an audit that samples: the rollouts, their true values, the methods' probes and the fresh rollouts.

Each batch is written as soon as it is there, and one that the folder has already is read.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from stridewise.analysis.truth import with_truth
from stridewise.core.problems import Problem
from stridewise.core.protocols import POLICY, Actor
from stridewise.core.rollouts import Group
from stridewise.jobs.audit.arms import BASELINE, Arm, common_bonuses, controls
from stridewise.jobs.audit.records import Batches, read_batch, write_batch
from stridewise.jobs.audit.saved import NEW_FOLDER, saved_manifest
from stridewise.jobs.audit.task import AuditTask
from stridewise.jobs.scoring_changes import scored_by_user
from stridewise.runs.audit_folder import AuditFolder
from stridewise.trainer.context import StepContext
from stridewise.trainer.plan import with_bonuses, with_credit
from stridewise.trainer.rescoring import TRAINING, ScoredBatch
from stridewise.trainer.reward_failures import RewardFailures
from stridewise.utils import console
from stridewise.utils.errors import InputError

_BONUSES = "truth_bonuses"


class AuditSampler:
    def __init__(self, task: AuditTask, folder: AuditFolder, arms: Mapping[str, Arm]) -> None:
        """Refuse what the arms cannot do on this task, before any weights load."""
        self.sampled_tokens = 0
        self._task = task
        self._folder = folder
        self._arms = arms
        self._plain = task.rollout_context()
        self._contexts = {name: task.rollout_context(arm) for name, arm in arms.items()}
        self._truth_phase = replace(controls(task.config)[BASELINE].phase, bonuses=common_bonuses(list(arms.values())))
        self._failures = RewardFailures()
        saved = saved_manifest(folder)
        if saved and not folder.summary() and saved.hashes[_BONUSES] != self._bonus_names:
            raise InputError(
                f"{folder.path} is unfinished, and its true values have other bonuses or penalties than these methods "
                f"share. Finish it with the methods with which it began, or {NEW_FOLDER}."
            )

    def credited(self, actors: Mapping[str, Actor]) -> tuple[Batches, dict[str, Batches]]:
        """Return the groups with their true values, and those groups with each arm's credit."""
        batches: Batches = []
        credited: dict[str, Batches] = {name: [] for name in self._arms}
        with console.Progress("problem", len(self._task.problems), log_every=10) as progress:
            for step, problems in enumerate(self._task.batches(), 1):
                groups = self._audited(problems, StepContext(self._plain, actors, step))
                batches.append(groups)
                probed: dict[str, list[Group]] = {}
                for name, arm in self._arms.items():
                    prober = self._first_to_probe_as(arm)
                    if prober == name:
                        context = StepContext(self._contexts[name], actors, step, bonuses=arm.phase.bonuses)
                        probed[name] = self._probed(groups, arm, context)
                    credited[name].append(with_credit(probed[prober], arm.phase)[0])
                progress.update(sum(map(len, batches)), f"{self.sampled_tokens:,} tokens sampled")
        return batches, credited

    def add_fresh(self, actors: Mapping[str, Actor], batches: Sequence[Sequence[Problem]]) -> None:
        """Sample the rollouts on which forecasts are judged."""
        rollouts = replace(self._plain, sampling=replace(self._plain.sampling, keep=False))
        for step, problems in enumerate(batches, 1):
            if not self._folder.fresh.rollouts(step).exists():
                context = StepContext(rollouts, actors, step)
                write_batch(self._folder.fresh, step, context.roll_out(problems, "forecast"))
                self.sampled_tokens += context.sampled_tokens

    @property
    def _bonus_names(self) -> list[str]:
        return list(map(repr, self._truth_phase.bonuses))

    def _audited(self, problems: Sequence[Problem], context: StepContext) -> list[Group]:
        step = context.step
        if self._folder.rollouts(step).exists():
            return read_batch(self._folder, step, problems)
        groups = context.roll_out(problems, "rollout")
        done = (step - 1) * self._task.config.batches.prompts
        self._failures.count([[r.verdict for r in group.rollouts] for group in groups], done)
        groups = with_truth(
            context.with_entropies(groups), context, self._task.config.audit.continuations, self._truth_phase
        )
        if step == 1:
            self._begin_folder(context.rolled_out)
        write_batch(self._folder, step, groups)
        self.sampled_tokens += context.sampled_tokens
        return groups

    def _begin_folder(self, first_groups: Sequence[Group]) -> None:
        task = self._task
        folder = self._folder
        manifest = replace(task.manifest, hashes={**task.manifest.hashes, _BONUSES: self._bonus_names})
        manifest.write(folder.path / folder.MANIFEST)
        folder.write_vocabulary(POLICY, task.env.tokenizer.token_bytes)
        if scored_by_user(manifest.settings["reward"], task.problems):
            ScoredBatch(first_groups, self._plain.trainer_state(0)).save(folder.scored(TRAINING), task.problems)

    def _first_to_probe_as(self, arm: Arm) -> str:
        """Methods that probe in the same way share the probes of the first of them."""
        way = arm.phase.prober, arm.phase.bonuses
        return next(name for name, other in self._arms.items() if (other.phase.prober, other.phase.bonuses) == way)

    def _probed(self, groups: Sequence[Group], arm: Arm, context: StepContext) -> list[Group]:
        groups = with_bonuses(groups, arm.phase)
        if arm.phase.prober:
            groups, _ = arm.phase.prober.probe(groups, context)
        self.sampled_tokens += context.sampled_tokens
        return groups
