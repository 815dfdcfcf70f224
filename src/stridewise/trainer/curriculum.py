"""The curriculum draws problems by their pass rates so far, so that fewer groups are all right or all wrong.

A problem's pass rate p has a Beta posterior, and its weight is the expected variance of one response's outcome:

    weight = E[p (1 - p)] = a b / ((a + b) (a + b + 1))        a = right + m,  b = wrong + 1 - m

m is the recent pass rate of the problem's subject, or of all problems that have none. It alone weighs an unseen one.

So in a run shorter than an epoch, the curriculum does little more than choose among subjects. Part credit counts as
wrong. The groups that DAPO's refills drop count too. The metrics `curriculum/problems/KIND` and `curriculum/draws/KIND`
are each kind's share of the problems and of the next draws.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from stridewise.core.arrays import Floats, Metrics
from stridewise.core.problems import Problem
from stridewise.core.rollouts import Group
from stridewise.core.seeds import generator
from stridewise.core.verdicts import Reason
from stridewise.trainer.data_order import Order
from stridewise.trainer.mixture_order import with_set_shares
from stridewise.utils import console

PROBLEM_DECAY = 0.5
SUBJECT_DECAY = 0.95
"""Each new group scales the earlier counts of its problem and of its subject by these, since the policy changes."""
LEAST_PRIOR = 0.05
"""m stays this far from 0 and 1, so that every problem is drawn again some time."""
_FILE = "pass_rates.safetensors"


class Curriculum(Order[Problem]):
    """A step's draws depend on the seed and on the steps before it, which every rank has seen whole."""

    depends_on = ("data",)

    def __init__(
        self,
        problems: Sequence[Problem],
        per_step: int,
        seed: int,
        offset: int = 0,
        weights: Mapping[str, float] | None = None,
    ) -> None:
        """With the `weights` of a mixture, each set keeps its share, and the pass rates decide within it."""
        super().__init__(problems, per_step, seed, offset)
        self._set_weights = weights
        self._places = {id(problem): place for place, problem in enumerate(problems)}
        names, self._subjects = np.unique([problem.subject or "" for problem in problems], return_inverse=True)
        self._counts = np.zeros((len(problems), 2))
        self._subject_counts = np.zeros((len(names), 2))
        """Each row has the decayed numbers of right and of wrong responses."""
        self._drawn: dict[int, NDArray[np.int64]] = {}
        """A method may ask for the batch of an earlier step."""
        self._warnings = console.Warnings()

    def batch(self, step: int) -> list[Problem]:
        return [self._records[place] for place in self._batch(step)]

    def extra_draws(self, count: int, step: int, purpose: str) -> list[Problem]:
        return [self._records[place] for place in self._draw(count, step, purpose)]

    def observe(self, step: int, groups: Sequence[Group]) -> Metrics:
        drawn = self._drawn[step] = self._batch(step)
        repeats = float(self._counts[drawn].any(axis=1).mean())
        for group in groups:
            verdicts = [r.verdict for r in group.rollouts if r.verdict and r.verdict.reward is not None]
            if any(verdict.reason is Reason.SCORED for verdict in verdicts):
                text = "The curriculum counts a score that is neither right nor wrong as wrong. Set reward_threshold."
                self._warnings.once("scored", text)
            if verdicts:
                right = sum(bool(verdict.correct) for verdict in verdicts)
                new = (right, len(verdicts) - right)
                place = self._places[id(group.problem)]
                subject = self._subjects[place]
                self._counts[place] = PROBLEM_DECAY * self._counts[place] + new
                self._subject_counts[subject] = SUBJECT_DECAY * self._subject_counts[subject] + new
        return {"curriculum/repeats": repeats, **self._shares()} if groups else {}

    def chances(self) -> Floats:
        """Return each problem's chance of being the next one drawn."""
        rates = (self._subject_counts[:, 0] + 1) / (self._subject_counts.sum(axis=1) + 2)
        prior = rates.clip(LEAST_PRIOR, 1 - LEAST_PRIOR)[self._subjects]
        a = self._counts[:, 0] + prior
        b = self._counts[:, 1] + 1 - prior
        weights = a * b / ((a + b) * (a + b + 1))
        if self._set_weights:
            return with_set_shares(weights, self._records, self._set_weights)
        return weights / weights.sum()

    def save(self, folder: Path) -> None:
        steps = np.array(list(self._drawn), np.int64)
        batches = list(self._drawn.values())
        ends = np.cumsum([len(batch) for batch in batches])
        drawn = {"steps": steps, "ends": ends, "drawn": np.concatenate([np.zeros(0, np.int64), *batches])}
        save_file({"problems": self._counts, "subjects": self._subject_counts, **drawn}, folder / _FILE)

    def load(self, folder: Path) -> None:
        stored = load_file(folder / _FILE)
        if (stored["problems"].shape, stored["subjects"].shape) != (self._counts.shape, self._subject_counts.shape):
            console.warn("The curriculum starts afresh, since the usable problems or their subjects have changed.")
            return
        self._counts = stored["problems"]
        self._subject_counts = stored["subjects"]
        starts = [0, *stored["ends"]]
        self._drawn = {int(s): stored["drawn"][starts[n] : starts[n + 1]] for n, s in enumerate(stored["steps"])}

    def _batch(self, step: int) -> NDArray[np.int64]:
        return self._drawn[step] if step in self._drawn else self._draw(self._per_step, step, "curriculum")

    def _draw(self, count: int, step: int, purpose: str) -> NDArray[np.int64]:
        size = len(self._records)
        return generator(self._seed, step, purpose).choice(size, count, replace=count > size, p=self.chances())

    def _shares(self) -> Metrics:
        """Sort the problems by pass rate, and give each kind's share of the problems and of the next draws."""
        right = self._counts[:, 0]
        total = self._counts.sum(axis=1)
        chances = self.chances()
        kinds = {
            "unseen": total == 0,
            "hard": right < 0.1 * total,
            "mixed": (total > 0) & (right >= 0.1 * total) & (right <= 0.9 * total),
            "easy": right > 0.9 * total,
        }
        return {
            **{f"curriculum/problems/{name}": float(members.mean()) for name, members in kinds.items()},
            **{f"curriculum/draws/{name}": float(chances[members].sum()) for name, members in kinds.items()},
        }
