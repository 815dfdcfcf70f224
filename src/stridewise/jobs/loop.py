"""The loop over a run's steps. A signal or a failure saves what is finished."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from stridewise.config.parts import LengthSettings
from stridewise.core.arrays import Metrics
from stridewise.jobs.checkpoints import Checkpoints
from stridewise.jobs.held_out import HeldOutCurve
from stridewise.jobs.watching import Watcher
from stridewise.runs.interrupts import Abandoned, Interrupts
from stridewise.runs.manifest import Manifest
from stridewise.runs.rollouts import write_rollouts
from stridewise.runs.trackers import Track, tracking
from stridewise.trainer.metrics import progress_line
from stridewise.trainer.on_step import OnStep, asks_to_stop
from stridewise.trainer.rescoring import ScoredBatch
from stridewise.trainer.trainer import StepResult, Trainer
from stridewise.utils import console, files
from stridewise.utils.errors import InputError, RunError, WriteError, brief

FEW_STEPS = 50
"""With fewer steps than this, the last one may pass a budget by enough to show in a comparison."""


class Loop:
    def __init__(
        self,
        trainer: Trainer,
        checkpoints: Checkpoints,
        curve: HeldOutCurve | None,
        length: LengthSettings,
        on_step: OnStep | None,
        done: int,
        watcher: Watcher | None,
    ) -> None:
        """Only the first rank has a watcher."""
        self._trainer = trainer
        self._checkpoints = checkpoints
        self._curve = curve
        self._length = length
        self._on_step = on_step
        self._watcher = watcher
        self._folder = checkpoints.folder
        self._ranks = trainer.rollouts.ranks
        self._interrupts = Interrupts(self._ranks)

        self._done = done
        """The last step that has been recorded."""
        self._in_update = False
        """Whether the next step has begun to change the run's state."""
        self._scored: ScoredBatch | None = None
        """The latest responses to the training problems."""

        lines = self._ranks.lead(lambda: files.read_lines(self._folder.metrics))
        self._spent = {metric: sum(line.get(metric) or 0 for line in lines) for metric in length.budgets}

    def run(self, tracker: str | None, manifest: Manifest) -> None:
        """Go on to the last step, or until `on_step` stops the run."""
        with (
            tracking(None if self._ranks.index else tracker, self._folder.path, manifest, self._done) as track,
            self._interrupts,
            self._saving_when_stopped(),
        ):
            self._evaluate_if_due(track, self._is_over)
            with console.Progress("step", self._length.steps, self._done) as progress:
                while not self._is_over:
                    metrics = self._step()
                    track(self._done, metrics)
                    progress.update(self._done, progress_line(metrics), self._likely_last_step)
                    self._interrupts.release()

                    held_out = self._evaluate_if_due(track, self._is_over)
                    if asks_to_stop(self._on_step, {"step": self._done, **metrics, **held_out}, self._ranks):
                        self._end_early(track)
                        return

    def _end_early(self, track: Track) -> None:
        console.note(f"on_step stopped the run after step {self._done}. The same call goes on from there.")
        self._save()
        self._evaluate_if_due(track, is_last=True)

    @property
    def _is_over(self) -> bool:
        is_spent = any(budget and self._spent[metric] >= budget for metric, budget in self._length.budgets.items())
        return self._done >= self._length.steps or is_spent

    @property
    def _likely_last_step(self) -> int:
        """The last step, or the one at which a budget runs out if the steps go on costing what they have."""
        shares = [self._spent[metric] / budget for metric, budget in self._length.budgets.items() if budget]
        spent_by = [max(self._done, math.ceil(self._done / share)) for share in shares if share]
        return min([self._length.steps, *spent_by])

    @property
    def _is_about_to_pass_budget(self) -> bool:
        """A comparison reads the score at the budget between the evaluations on either side, so both must be near."""
        next_step = self._done + 1
        return next_step < min(FEW_STEPS, self._length.steps) and self._likely_last_step == next_step

    def _step(self) -> Metrics:
        """Run, record and save the next step. From its update on, a signal waits until it is released."""
        step = self._done + 1
        collected = self._trainer.collect(step)
        self._interrupts.hold()
        self._in_update = True
        result = self._trainer.learn(collected)
        self._ranks.lead(partial(self._record, step, result))
        self._in_update = False

        self._done = step
        self._scored = collected.scored or self._scored
        for metric in self._spent:
            self._spent[metric] += int(result.metrics[metric] or 0)
        if self._watcher:
            self._watcher.after_step(step, result)
        if self._checkpoints.is_due(step) or self._is_over:
            self._save()
        return result.metrics

    def _record(self, step: int, result: StepResult) -> None:
        columns = self._trainer.stored_columns
        if columns is not None:
            write_rollouts(self._folder, step, result.groups, self._trainer.plan.phase(step).model, columns)
        files.append_lines(self._folder.metrics, [{"step": step, **result.metrics}])

    def _evaluate_if_due(self, track: Track, is_last: bool) -> Metrics:
        if not self._curve:
            return {}
        is_due = is_last or self._curve.is_due(self._done) or self._is_about_to_pass_budget
        if not is_due or self._curve.has(self._done):
            return {}
        metrics = self._curve.evaluate(self._done)
        track(self._done, metrics)
        if self._watcher:
            self._watcher.after_evaluation(self._done)
        if self._checkpoints.is_best(self._done):
            self._interrupts.hold()
            self._save()
            self._interrupts.release()
        return metrics

    def _save(self) -> None:
        # A checkpoint from the middle of an update is not exact, so the earlier ones stay.
        self._checkpoints.save(self._done, self._scored, prune=not self._in_update)

    @contextmanager
    def _saving_when_stopped(self) -> Iterator[None]:
        try:
            yield
        except Abandoned:
            console.note(f"Stopped. {self._checkpoints.describe()}")
            raise
        except KeyboardInterrupt:
            self._save()
            console.note(f"Stopped after step {self._done}, with nothing lost. The same command goes on from there.")
            raise
        except BaseException as error:
            self._interrupts.ignore()
            saved = self._save_after_failure(error)
            if isinstance(error, InputError | RunError):
                error.args = (f"{error} {saved}",)
            else:
                console.note(f"The run has failed after step {self._done}. {saved}")
            raise

    def _save_after_failure(self, error: BaseException) -> str:
        """Save the finished steps if that can be done, and say what is saved."""
        others_wait_for_gradient = self._in_update and self._ranks.count > 1
        if isinstance(error, WriteError) or others_wait_for_gradient:
            return self._checkpoints.describe()
        saved_before = self._folder.saved_step
        try:
            if self._ranks.meet_after_failure():
                self._save()
        except Exception as failure:
            console.warn(f"Step {self._done} could not be saved: {brief(failure)}")
        if self._in_update and self._folder.saved_step > saved_before:
            return f"{self._checkpoints.describe()} It also holds whatever step {self._done + 1} had changed by then."
        return self._checkpoints.describe()
