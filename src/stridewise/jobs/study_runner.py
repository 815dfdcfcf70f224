"""Hand a study's runs to its workers, in an order that keeps them comparable, and record those that finish.

With one seed, all arms get the same problems in the same order. A starting model is evaluated once, with seed 0, for
all the runs that share it. A run that fails does not stop the others.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from stridewise.analysis.arms import idle_notes
from stridewise.config.configs import RunConfig
from stridewise.config.places import values_of
from stridewise.jobs.code import running_code
from stridewise.jobs.data import fitting_problems, gradable_problems, held_out_problems, task_for
from stridewise.jobs.held_out import forget_starts
from stridewise.jobs.resume import check_resume
from stridewise.jobs.study_record import with_finished
from stridewise.jobs.study_stage import STAGE, checked_stage, has_stage, stage_config, train_config
from stridewise.jobs.study_workers import Refusal, StudyRun, Workers
from stridewise.runs.folder import RunFolder, StudyFolder
from stridewise.runs.study_manifest import StudyManifest
from stridewise.tasks.graders.manager import RewardManager
from stridewise.trainer.rescoring import HELD_OUT, TRAINING, ScoredBatch, changed_scoring
from stridewise.utils import console
from stridewise.utils.errors import InputError


class StudyRunner:
    def __init__(self, folder: StudyFolder, workers: Workers, manifest: StudyManifest) -> None:
        self._folder = folder
        self._workers = workers
        self._warnings = console.Warnings()
        self.manifest = manifest
        """The study's manifest. It is written once the runs have accepted their settings."""
        self.failures: dict[str, str] = {}

    def as_begun(self, arm: str, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """An arm keeps the values that its first run recorded, so a changed default cannot set later seeds apart."""
        for seed in [*self.manifest.counted_seeds(arm), *self.manifest.changes.dropped_seeds.get(arm, ())]:
            if (run := self._folder.run(arm, seed)).has_steps:
                dated = {**self._dated(StudyRun(run.path, settings)).settings, "seed": seed}
                config = train_config(run.path, dated)
                kept = _kept(config, check_resume(run, config)[0])
                if has_stage(settings):
                    kept_by_stage = _kept(stage_config(dated), checked_stage(run.path, dated))
                    kept |= {STAGE + name: value for name, value in kept_by_stage.items()}
                return {**settings, **kept}
        return settings

    def run_arms(self, arms: Mapping[str, Mapping[str, Any]]) -> None:
        """Run each arm with every seed that counts. The arms take turns, so that an early look compares them all."""
        seeds = {arm: self.manifest.counted_seeds(arm) for arm in arms}
        in_order = dict.fromkeys([*self.manifest.seeds, *(seed for arm in arms for seed in seeds[arm])])
        runs = {
            self._folder.run(arm, seed).path: (arm, seed) for seed in in_order for arm in arms if seed in seeds[arm]
        }
        trials = [StudyRun(path, {**arms[arm], "seed": seed}) for path, (arm, seed) in runs.items()]
        for trial in self.run(trials):
            self.manifest = with_finished(self.manifest, *runs[trial.out])
            self.manifest.write(self._folder)

    def run(self, trials: Sequence[StudyRun]) -> Iterator[StudyRun]:
        """Yield each run that finishes. Changed settings are refused before anything is written.

        Runs that have steps go first, since only they can tell that the data, a reward or an environment has changed.
        If one of them refuses to go on, no new run begins: it would be trained or scored otherwise than the rest.
        """
        if not trials:
            return
        trials = [self._dated(trial) for trial in trials]
        for trial in trials:
            check_resume(RunFolder(trial.out), train_config(trial.out, trial.settings))
            if has_stage(trial.settings):
                checked_stage(trial.out, trial.settings)
        resumed = {trial.out for trial in trials if RunFolder(trial.out).has_steps}
        if len(resumed) < len(trials):
            for trial in {trial.out.parent: trial for trial in trials if trial.out in resumed}.values():
                _refuse_changed_scoring(trial)
        self.manifest.write(self._folder)
        if not resumed:
            forget_starts(self._folder.starts)  # Nothing can tell whether they are still scored alike.
        with console.Progress("run", len(trials)) as progress:
            for done, (trial, failure) in enumerate(self._resumed_first(trials, resumed), 1):
                if failure:
                    self.failures[str(trial.out)] = str(failure)
                    console.warn(f"{trial.out} failed: {failure.rstrip('.')}. See {trial.log}.")
                else:
                    yield trial
                    for title, note in idle_notes([RunFolder(trial.out)]).items():
                        self._warnings.once(title, note)
                progress.update(done, str(trial.out))

    def _resumed_first(self, trials: Sequence[StudyRun], resumed: set[Path]) -> Iterator[tuple[StudyRun, str | None]]:
        for trial, failure in self._workers.run([trial for trial in trials if trial.out in resumed]):
            if isinstance(failure, Refusal):
                raise InputError(f"The study cannot go on until {trial.out} can: {failure}")
            yield trial, failure
        yield from self._workers.run([trial for trial in trials if trial.out not in resumed])

    def _dated(self, trial: StudyRun) -> StudyRun:
        """A new run takes the study's date, and one that has steps keeps its own."""
        run = RunFolder(trial.out)
        day = run.manifest().settings.get("template_date") if run.has_steps else self.manifest.template_date
        return replace(trial, settings={"template_date": day, **trial.settings}) if day else trial


def _kept(planned: RunConfig, resumed: RunConfig) -> dict[str, Any]:
    """Return the recorded values with which a run goes on, in place of today's defaults."""
    today = values_of(planned)
    kept = {name: value for name, value in values_of(resumed).items() if value != today[name]}
    return {name: "none" if value is None else value for name, value in kept.items() if name != "template_date"}


def _refuse_changed_scoring(trial: StudyRun) -> None:
    """Score a run's stored responses again, which a run that has finished does not do by itself."""
    from stridewise.engine.model.source import ModelSource

    run = RunFolder(trial.out)
    config, _ = check_resume(run, train_config(trial.out, trial.settings))
    if config.checkpoints.accept_edited_code or not any(run.scored(kind).exists() for kind in (TRAINING, HELD_OUT)):
        return
    tokenizer = ModelSource(config.model, run.manifest().revision()).tokenizer
    with (
        running_code(config),
        RewardManager(config.task.grading) as rewards,
        task_for(config.task, tokenizer, rewards) as env,
    ):
        training = gradable_problems(config.batches.data, config.task, rewards, held_out=False)
        for kind, found in {
            TRAINING: training,
            HELD_OUT: held_out_problems(config.evaluation, config.task, rewards),
        }.items():
            problems = (
                fitting_problems(found, config.task, config.sampling.max_new_tokens, env).problems if found else ()
            )
            if change := changed_scoring(ScoredBatch.load(run.scored(kind), problems), env, tokenizer):
                raise InputError(
                    f"The reward or the environment has changed since {run.path} was trained, or something that it "
                    f"reads: {change}. New runs would be scored otherwise. Put that back, or choose another --out."
                )
