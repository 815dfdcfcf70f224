"""A run's records so far, in the form that the diagnoses read. Adding a step, or asking, costs the same in any run."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from stridewise.analysis.answers import Answered
from stridewise.analysis.diagnosis.held_out import HeldOut
from stridewise.analysis.diagnosis.series import Change, Series, Stretch
from stridewise.analysis.report.curves import GENERATOR, known, phase_of
from stridewise.analysis.report.stored import StoredRollout, read_table
from stridewise.core.diagnostics import Line
from stridewise.core.verdicts import TRACKED_ACCURACY, TRACKED_NO_ANSWER
from stridewise.runs.folder import RunFolder
from stridewise.utils.errors import InputError

WINDOW = 5
"""The fewest steps that stand for the present, in a run that has twice as many."""
ACCURACIES = (TRACKED_ACCURACY, "reward/grader", "accuracy")
"""The metrics that may hold the accuracy of training. The last may rest on a reward, so it is trusted least."""
LEARNED = 0.85
"""The accuracy at which little is left to learn."""
ROLLOUT_STEPS = 2
"""The number of steps whose rollouts are read for a stretch of any length."""


class Records:
    def __init__(self, settings: Mapping[str, Any], folder: RunFolder) -> None:
        self.settings = settings
        self.folder = folder
        self.steps: list[int] = []
        """The steps in which the policy answered its problems. Those of other phases are left out everywhere."""
        self.first: HeldOut | None = None
        self.best: HeldOut | None = None
        self.last: HeldOut | None = None
        self._series: dict[str, Series] = defaultdict(Series)

    def add_step(self, line: Line) -> None:
        if phase_of(line) != GENERATOR:
            return
        self.steps.append(line["step"])
        for metric, value in line.items():
            if known(value) and not metric.startswith(("subject/", "logged/")):
                self._series[metric].add(line["step"], value)

    def add_evaluation(self, step: int, answered: Sequence[Answered]) -> None:
        result = HeldOut.of(step, answered, self.first)
        self.first = self.first or result
        self.last = result
        if result.shares and not (self.best and self.best.accuracy >= result.accuracy):
            self.best = result

    def has(self, metric: str) -> bool:
        return metric in self._series

    def total(self, metric: str) -> float:
        return self._series[metric].total if self.has(metric) else 0.0

    def noise(self, metric: str) -> float:
        return self._series[metric].noise if self.has(metric) else 0.0

    def over(self, metric: str, steps: range) -> Stretch | None:
        return self._series[metric].over(steps) if self.has(metric) else None

    def change(self, metric: str, before: range, after: range) -> Change | None:
        earlier = self.over(metric, before)
        later = self.over(metric, after)
        return Change(earlier, later) if earlier and later else None

    def trend(self, metric: str) -> Change | None:
        return self.change(metric, self.at_first, self.lately)

    def between(self, start: int, stop: int | None = None) -> range:
        """Return the range of step numbers that `steps[start:stop]` covers."""
        places = range(len(self.steps))[start:stop]
        return range(self.steps[places[0]], self.steps[places[-1]] + 1) if places else range(0)

    @property
    def at_first(self) -> range:
        return self.between(0, self._tenth)

    @property
    def lately(self) -> range:
        return self.between(-self._tenth)

    @property
    def _tenth(self) -> int:
        """A tenth of the steps: at least `WINDOW`, and at most half."""
        return max(1, min(max(WINDOW, len(self.steps) // 10), len(self.steps) // 2))

    @property
    def accuracy_metric(self) -> str:
        return next(filter(self.has, ACCURACIES), ACCURACIES[-1])

    @property
    def no_answer_metric(self) -> str:
        return TRACKED_NO_ANSWER if self.has(TRACKED_NO_ANSWER) else "no_answer"

    @property
    def functions(self) -> list[str]:
        """The names of the terms of the reward, other than the grader."""
        names = [metric.removeprefix("reward/") for metric in self._series if metric.startswith("reward/")]
        return [name for name in names if name != "grader"]

    @property
    def grader_is_reward(self) -> bool:
        return not (self.functions or self.settings.get("reward")) and self.has("accuracy")

    @property
    def is_steered(self) -> bool:
        """Whether a curriculum or prefixes keep the problems hard, so that training's scores say little."""
        return bool(self.settings.get("curriculum")) or self.has("prefix/share")

    @property
    def has_learned(self) -> bool:
        accuracy = self.over(self.accuracy_metric, self.lately)
        return bool(accuracy and accuracy.mean >= LEARNED)

    @property
    def has_teacher(self) -> bool:
        return self.has("distill/kl")

    def rollouts(self, steps: range, columns: Sequence[str], from_start: bool = False) -> list[StoredRollout]:
        """Read the policy's rollouts from the last few of these steps, or the first few, as far as they are stored."""
        places = range(self.place_after(steps.start - 1), self.place_after(steps.stop - 1))
        rows: list[StoredRollout] = []
        for place in places[:ROLLOUT_STEPS] if from_start else places[-ROLLOUT_STEPS:]:
            with suppress(InputError):
                rows += read_table(self.folder.rollouts(self.steps[place]), [*columns, "replayed"]).to_pylist()
        return [row for row in rows if not row.get("replayed")]

    def place_after(self, step: int) -> int:
        """Return the index in `steps` of the first that comes after this one."""
        return bisect_right(self.steps, step)


def in_words(steps: range) -> str:
    return f"step {steps.start}" if len(steps) == 1 else f"steps {steps.start} to {steps.stop - 1}"
