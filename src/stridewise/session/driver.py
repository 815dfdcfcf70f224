"""Drive a run from its last checkpoint to its last step: record, evaluate, save, and stop cleanly on a signal."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from stridewise.analysis.evaluation import Answered, Evaluation, Evaluator, summarise
from stridewise.config.recipes import RunRecipe
from stridewise.core.protocols import Stateful
from stridewise.core.ranks import Ranks
from stridewise.core.types import Metrics
from stridewise.runs.folder import RunFolder
from stridewise.runs.interrupts import Interrupts
from stridewise.runs.trackers import Track, tracking
from stridewise.tasks.data.problems import ProblemSet
from stridewise.utils import console, files
from stridewise.utils.errors import RunError

_SHOWN = {
    "phase": "s",
    "reward": ".3f",
    "loss": ".4f",
    "response_tokens": ".0f",
    "cut_off": ".0%",
    "entropy": ".2f",
    "pattern_rate": ".0%",
    "unparsable": ".0%",
    "seconds": ".1f",
}


@dataclass(frozen=True)
class Work:
    step: Callable[[int, Callable[[], None]], Metrics]
    """Runs a step, and calls its second argument just before it changes any state."""
    parts: Mapping[str, Stateful]
    evaluator: Evaluator
    held_out: ProblemSet | None
    after_save: Callable[[], None] = lambda: None


class Driver:
    def __init__(self, folder: RunFolder, recipe: RunRecipe, work: Work, ranks: Ranks) -> None:
        self._folder, self._recipe, self._work, self._ranks = folder, recipe, work, ranks
        self._done = 0

    def run(self, manifest: Mapping[str, Any]) -> None:
        folder, recipe, ranks = self._folder, self._recipe, self._ranks
        self._done = folder.restore(self._work.parts, ranks)
        ranks.lead(lambda: folder.prune(recipe.keep_checkpoints))
        if self._done:
            console.note(f"Resuming {folder.path} from the checkpoint of step {self._done}.")
            ranks.lead(self._work.after_save)
        tracker = None if ranks.index else recipe.tracker
        with tracking(tracker, folder.path, manifest, self._done) as track, Interrupts(ranks) as interrupts:
            try:
                self._steps(track, interrupts)
            except KeyboardInterrupt:
                self._save()
                console.note(
                    f"Stopped after step {self._done}, with nothing lost. The same command goes on from there."
                )
                raise
            except RunError as error:
                raise RunError(f"{error} {self._what_is_left()}") from None
            except OSError as error:
                raise RunError(
                    f"Cannot write to {folder.path}: {error}. Make room there. {self._what_is_left()}"
                ) from None

    def _steps(self, track: Track, interrupts: Interrupts) -> None:
        recipe = self._recipe
        self._evaluate_if_due(track)
        with console.Progress("step", recipe.steps, self._done) as progress:
            for step in range(self._done + 1, recipe.steps + 1):
                metrics = self._work.step(step, interrupts.hold)
                self._ranks.lead(partial(files.append_lines, self._folder.metrics, [{"step": step, **metrics}]))
                self._done = step
                if step % recipe.save_every == 0 or step == recipe.steps:
                    self._save()
                track(step, metrics)
                shown = (f"{key} {metrics[key]:{form}}" for key, form in _SHOWN.items() if metrics.get(key) is not None)
                skipped = (f"{key} {count}" for key, count in metrics.items() if key.startswith("skipped_") and count)
                progress.update(step, "  ".join([*shown, *skipped]))
                interrupts.release()
                self._evaluate_if_due(track)

    def _save(self) -> None:
        if self._ranks.lead(lambda: self._done > self._folder.saved_step):
            self._folder.save(self._done, self._work.parts, self._recipe.keep_checkpoints, self._ranks)
            self._ranks.lead(self._work.after_save)

    def _evaluate_if_due(self, track: Track) -> None:
        step, recipe, work = self._done, self._recipe, self._work
        due = step in (0, recipe.steps) or (recipe.eval_every and step % recipe.eval_every == 0)
        if not (due and work.held_out) or self._ranks.lead(self._folder.evaluation(step).exists):
            return
        console.note(f"Evaluating {len(work.held_out.problems):,} held-out problems at step {step}.")
        answered = [problem for batch in work.evaluator.answer(work.held_out.problems) for problem in batch]
        self._ranks.lead(lambda: files.write_lines(self._folder.evaluation(step), (p.stored() for p in answered)))
        result = summarise(recipe.eval_data or "", answered, recipe.held_out_sampling, recipe.seed)
        figures = {name: getattr(result, name) for name in ("accuracy", "reward", "tokens", "cut_off")}
        track(step, {f"held_out/{name}": value for name, value in figures.items()})
        console.note(
            "held-out  " + "  ".join(f"{name} {value:.3f}" for name, value in figures.items() if value is not None)
        )

    def _what_is_left(self) -> str:
        step = self._folder.saved_step
        return f"The checkpoint of step {step} is whole." if step else "No checkpoint had been saved yet."


def stored_evaluation(folder: RunFolder, recipe: RunRecipe, step: int) -> Evaluation:
    answered = [Answered.restored(line) for line in files.read_lines(folder.evaluation(step))]
    return summarise(recipe.eval_data or "", answered, recipe.held_out_sampling, recipe.seed)
