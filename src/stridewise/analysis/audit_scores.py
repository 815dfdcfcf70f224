"""The figures of an audit, from groups that have the truth's columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.analysis.agreement import ceiling, correlations, estimate, overlap, step_means
from stridewise.analysis.truth import TRUE_ADVANTAGES, TRUE_NOISE, TRUE_STARTS
from stridewise.core.arrays import Floats
from stridewise.core.rollouts import Assignment, Group, Rollout, rollouts_of
from stridewise.core.seeds import generator
from stridewise.runs.audit_folder import Entropies, Summary
from stridewise.trainer.metrics import why_no_signal
from stridewise.utils.errors import RunError


@dataclass(frozen=True)
class ShuffledTruth:
    """A control that gives each step the true advantage of a random step of the same response."""

    name = "shuffled"

    def assign(self, groups: Sequence[Group]) -> Assignment:
        advantages = []
        for group in groups:
            draws = generator(self.name, group.seed or 0)
            advantages += [_shuffled(rollout, draws) for rollout in group.rollouts]
        return Assignment(advantages)


def _shuffled(rollout: Rollout, draws: np.random.Generator) -> Floats:
    if (starts := TRUE_STARTS.get(rollout)) is None:
        return np.zeros(len(rollout.tokens))
    return np.repeat(draws.permutation(TRUE_ADVANTAGES.of(rollout)), np.diff(starts, append=len(rollout.tokens)))


def weighted_credit(rollout: Rollout) -> Floats:
    assert rollout.advantage is not None
    return rollout.advantage if rollout.weight is None else rollout.advantage * rollout.weight


def agreements(credited: Sequence[Group]) -> Floats:
    """Return a credit's agreement with the truth, and then that of each resample."""
    rollouts, problems = _with_truth(credited)
    credits = [step_means(weighted_credit(r), r.mask, TRUE_STARTS.of(r)) for r in rollouts]
    return correlations(credits, [TRUE_ADVANTAGES.of(r) for r in rollouts], problems)


def summarise(groups: Sequence[Group]) -> Summary:
    rollouts, problems = _with_truth(groups)
    if not rollouts:
        raise RunError(
            "No response has two steps, so there is nothing to agree on. A step is a turn, a line or a sentence."
        )
    truths = [TRUE_ADVANTAGES.of(r) for r in rollouts]
    noises = [TRUE_NOISE.of(r) for r in rollouts]
    if not any(values.any() for values in (*truths, *noises)):
        raise RunError(f"Every continuation earned the same, so no step has an advantage. {why_no_signal(groups)}")
    first = [truth + noise for truth, noise in zip(truths, noises, strict=True)]
    second = [truth - noise for truth, noise in zip(truths, noises, strict=True)]
    return Summary(
        problems=len(groups),
        responses=len(rollouts),
        steps=sum(map(len, truths)),
        ceiling=ceiling(truths, noises, problems),
        reliability=estimate(correlations(first, second, problems)),
        entropy=_entropies(groups),
    )


def _with_truth(groups: Sequence[Group]) -> tuple[list[Rollout], list[int]]:
    """Return the rollouts that have a truth, and the number of each one's group."""
    numbers = {r: number for number, group in enumerate(groups) for r in group.rollouts}
    rollouts = [r for r in numbers if TRUE_STARTS.get(r) is not None]
    return rollouts, [numbers[r] for r in rollouts]


def _entropies(groups: Sequence[Group]) -> Entropies | None:
    rollouts = [r for r in rollouts_of(groups) if r.length]
    right, wrong = ([r.entropy[r.mask] for r in rollouts if r.correct is side] for side in (True, False))
    if not right or not wrong:
        return None
    tokens = [np.concatenate(side) for side in (right, wrong)]
    means = [np.array([entropy.mean() for entropy in side]) for side in (right, wrong)]
    return Entropies(float(tokens[0].mean()), float(tokens[1].mean()), overlap(*tokens), overlap(*means))
