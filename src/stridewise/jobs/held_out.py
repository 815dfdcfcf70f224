"""Evaluate a run's policy on its held-out problems, and store the answers."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from filelock import FileLock

from stridewise.analysis.answers import Answered
from stridewise.analysis.evaluation import Evaluation
from stridewise.analysis.evaluator import Evaluator
from stridewise.config.configs import RunConfig
from stridewise.config.places import record_of
from stridewise.core.arrays import Metrics
from stridewise.core.protocols import POLICY
from stridewise.core.seeds import derive
from stridewise.core.verdicts import TRACKED_ACCURACY
from stridewise.jobs.inputs import Inputs
from stridewise.jobs.scores import scoring_of, stored_evaluation
from stridewise.jobs.scoring_changes import scored_by_user, user_scorers
from stridewise.methods.phrase_files import finder_for
from stridewise.runs.folder import RunFolder
from stridewise.tasks.data.problems import ProblemSet
from stridewise.trainer.context import RolloutContext
from stridewise.trainer.rescoring import HELD_OUT
from stridewise.trainer.trainer import Trainer
from stridewise.utils import console, files


@dataclass(frozen=True)
class HeldOutCurve:
    """A run's evaluations. All ranks call each method together."""

    folder: RunFolder
    held_out: ProblemSet
    evaluator: Evaluator
    rollouts: RolloutContext
    every: int
    """The number of steps between evaluations, or 0."""
    shared_starts: Path | None
    """The folder through which a study's runs share the evaluation of step 0."""

    @classmethod
    def of(
        cls, config: RunConfig, inputs: Inputs, folder: RunFolder, trainer: Trainer, shared_starts: Path | None
    ) -> Self | None:
        """Return None for a run with no held-out problems."""
        if not (held_out := inputs.held_out):
            return None
        env = inputs.env
        evaluator = Evaluator(
            trainer.actors[POLICY].sampler,
            env,
            env.tokenizer,
            env.reward_manager.same_answer,
            config.held_out_sampling,
            config.seed,
            finder_for(inputs.library, env.tokenizer),
            trainer.rollouts.ranks,
        )
        if scored_by_user(user_scorers(record_of(config)), held_out.problems):
            file = folder.scored(HELD_OUT)
            evaluator = replace(evaluator, on_first_batch=lambda batch: batch.save(file, held_out.problems))
        return cls(folder, held_out, evaluator, trainer.rollouts, config.evaluation.eval_every, shared_starts)

    def is_due(self, step: int) -> bool:
        return step == 0 or bool(self.every and step % self.every == 0)

    def has(self, step: int) -> bool:
        return self.rollouts.ranks.lead(self.folder.evaluation(step).exists)

    def evaluate(self, step: int) -> Metrics:
        """Evaluate the present weights as those of this step, and return the `held_out/` metrics."""
        ranks = self.rollouts.ranks
        sampling = replace(self.evaluator.sampling, trainer_state=self.rollouts.trainer_state(step))
        evaluator = replace(self.evaluator, sampling=sampling)
        console.note(f"Evaluating {len(self.held_out.problems):,} problems at step {step}.")
        if self.shared_starts and step == 0:
            answered = self._shared_start(self.shared_starts, evaluator)
        else:
            answered = [problem for batch in evaluator.answer(self.held_out.problems) for problem in batch]
        ranks.lead(lambda: files.write_lines(self.folder.evaluation(step), (problem.stored() for problem in answered)))
        return _reported(ranks.lead(lambda: stored_evaluation(self.folder, step)))

    def _shared_start(self, shared: Path, evaluator: Evaluator) -> list[Answered]:
        """Evaluate a starting model, unless another run has done so with the same scoring. The seed is always 0."""
        manifest = self.folder.manifest()
        settings = manifest.settings
        library = settings["patterns"], manifest.hashes.get("patterns_hash")
        steps_told_to_rewards = settings["reward"] and settings["steps"]
        identity = scoring_of(manifest), (*library, settings.get("template_date"), steps_told_to_rewards)
        file = shared / f"{derive(repr(identity)):016x}.jsonl"
        shared.mkdir(exist_ok=True)
        with FileLock(file.with_suffix(".lock")):
            if not file.exists():
                batches = replace(evaluator, seed=0).answer(self.held_out.problems)
                files.write_lines(file, [problem.stored() for batch in batches for problem in batch])
        return [Answered.restored(line, settings) for line in files.read_lines(file)]


def forget_starts(shared: Path) -> None:
    """Remove the evaluations of starting models that runs have shared through this folder."""
    for file in shared.glob("[0-9a-f]" * 16 + ".jsonl"):
        file.unlink()


def _reported(result: Evaluation) -> Metrics:
    """Print an evaluation's main figures, and return all of them as metrics."""
    figures = {name: getattr(result, name) for name in ("accuracy", "reward", "tokens", "cut_off")}
    if TRACKED_ACCURACY in result.metrics:
        figures = {TRACKED_ACCURACY: result.metrics[TRACKED_ACCURACY], **figures}
    label = "held-out" if result.held_out else "not held out"
    console.note("  ".join([label, *(f"{name} {value:.3f}" for name, value in figures.items() if value is not None)]))
    for subject, score in result.subjects.items():
        figures[f"subject/{subject}/accuracy"] = score.accuracy
        figures[f"subject/{subject}/reward"] = score.reward
    figures |= result.metrics
    return {f"held_out/{name}": value for name, value in figures.items()}
