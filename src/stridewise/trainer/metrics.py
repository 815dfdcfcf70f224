"""Describe graded groups, in numbers and in words."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from stridewise.core.arrays import Metrics
from stridewise.core.rollouts import Group, Rollout, rollouts_of
from stridewise.core.verdicts import TRACKED_ACCURACY, Reason, Verdict
from stridewise.utils import console

IDLE_STEPS = 3
NGRAM = 4
"""The number of tokens in the n-grams by which repetition is measured."""
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_SHOWN_FIRST = {"phase": "s", "accuracy": ".0%", TRACKED_ACCURACY: ".0%", "reward": ".3f"}
_SHOWN_LAST = {
    "loss": ".4f",
    "response_tokens": ".0f",
    "cut_off": ".0%",
    "entropy": ".2f",
    "pattern_rate": ".0%",
    "prefix/share": ".0%",
    "unparsable": ".0%",
    "seconds": ".1f",
}


def mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are known."""
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def mean_by_name(records: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Average each value over the records that have it."""
    names = dict.fromkeys(name for record in records for name in record)
    return {name: float(np.mean([record[name] for record in records if name in record])) for name in names}


def describe(groups: Sequence[Group]) -> Metrics:
    rollouts = list(rollouts_of(groups))
    verdicts = [r.verdict for r in rollouts if r.verdict]
    reasons = Counter(verdict.stated_reason for verdict in verdicts)
    entropy = np.concatenate([np.zeros(0), *(r.entropy[r.mask] for r in rollouts)])
    metrics: Metrics = {
        **_scores(verdicts),
        "response_tokens": mean(r.length for r in rollouts),
        "entropy": mean(entropy[np.isfinite(entropy)].tolist()),
        "cut_off": mean(r.cut_off for r in rollouts),
        "no_answer": reasons[Reason.NO_ANSWER] / len(rollouts) if rollouts else None,
        "repetition": repetition(rollouts),
        "uniform_groups": mean(group.uniform for group in groups),
        "time_outs": reasons[Reason.TIME_OUT],
        "missing_rewards": sum(verdict.reward is None for verdict in verdicts),
        **mean_by_name([verdict.metrics for verdict in verdicts]),
    }
    if any(r.phrases is not None for r in rollouts):
        metrics["pattern_rate"] = mean(bool(r.phrases) for r in rollouts)
    if any(r.turns > 1 for r in rollouts):
        metrics["turns"] = mean(r.turns for r in rollouts)
    return metrics | _by_subject(groups)


def repetition(rollouts: Sequence[Rollout]) -> float | None:
    """Return the share of the policy's n-grams that repeat an earlier one of the same turn."""
    if not rollouts:
        return None
    tokens = np.concatenate([r.tokens for r in rollouts]).astype(np.uint64)
    mask = np.concatenate([r.mask for r in rollouts])
    lengths = [len(r.tokens) for r in rollouts]
    turns = np.repeat(np.arange(len(rollouts)), lengths) + np.cumsum(~mask)  # Each turn has a number of its own.
    count = max(0, len(tokens) - NGRAM + 1)
    hashes = turns[:count].astype(np.uint64)
    for shift in range(NGRAM):
        hashes = hashes * _HASH_FACTOR + tokens[shift : shift + count]
    hashes = np.sort(hashes[mask[:count] & (turns[:count] == turns[NGRAM - 1 :])])
    return float(np.count_nonzero(hashes[1:] == hashes[:-1]) / len(hashes)) if len(hashes) else None


def _by_subject(groups: Sequence[Group]) -> Metrics:
    """Score each subject that the step has, such as each task of a mix."""
    metrics: Metrics = {}
    for subject in sorted({group.problem.subject for group in groups if group.problem.subject}):
        verdicts = [r.verdict for g in groups if g.problem.subject == subject for r in g.rollouts if r.verdict]
        metrics |= {f"subject/{subject}/{name}": value for name, value in _scores(verdicts).items()}
    return metrics


def _scores(verdicts: Sequence[Verdict]) -> Metrics:
    scored = any(verdict.stated_reason is Reason.SCORED for verdict in verdicts)
    return {
        "reward": mean(verdict.reward for verdict in verdicts),
        "accuracy": None if scored else mean(verdict.correct for verdict in verdicts),
    }


def progress_line(metrics: Metrics) -> str:
    rewards = {key: ".3g" for key in metrics if key.startswith("reward/")}
    forms = _SHOWN_FIRST | rewards | _SHOWN_LAST
    shown = (f"{key} {metrics[key]:{form}}" for key, form in forms.items() if metrics.get(key) is not None)
    skipped = (f"{key} {count}" for key, count in metrics.items() if key.startswith("skipped_") and count)
    return "  ".join([*shown, *skipped])


class IdleSteps:
    """A watch that warns when several steps in a row have no advantage at all."""

    def __init__(self) -> None:
        self._steps: list[Sequence[Group]] = []

    def count(self, groups: Sequence[Group], metrics: Metrics) -> None:
        if metrics.get("uniform_groups") is None:
            return
        if any(r.advantage is not None and r.advantage.any() for r in rollouts_of(groups)):
            self._steps.clear()
        elif len(self._steps) < IDLE_STEPS:
            self._steps.append(groups)
            if len(self._steps) == IDLE_STEPS:
                reason = why_no_signal([group for groups in self._steps for group in groups])
                console.warn(f"The last {IDLE_STEPS} steps had no advantage at all, so they taught nothing. {reason}")


def why_no_signal(groups: Sequence[Group]) -> str:
    """Say why groups whose responses all earn the same teach nothing, and what to try."""
    verdicts = [r.verdict for r in rollouts_of(groups) if r.verdict]
    reasons = Counter(verdict.stated_reason for verdict in verdicts)
    total = reasons.total()
    if all(len(group.rollouts) == 1 for group in groups):
        return "A group of one response has nothing to be compared with: raise --group-size."
    if sum(verdict.reward is None for verdict in verdicts) > total / 2:
        return "Most responses could not be judged: fix the reward function or the gold answers."
    if sum(r.cut_off and bool(r.verdict and (r.verdict.reward or 0) > 0) for r in rollouts_of(groups)) > total / 2:
        return "Most responses were cut off and still earned a reward: check that it does not pay for length."
    if reasons[Reason.CUT_OFF] > total / 2:
        return "Most responses were cut off: raise --max-new-tokens, or ask for brevity with --system-prompt."
    if reasons[Reason.NO_ANSWER] > total / 2:
        return "No answer was found in most responses: ask for one in \\boxed{} with --system-prompt."
    if reasons[Reason.RIGHT] == total:
        return "All responses were right: use harder problems, or raise --temperature."
    if reasons[Reason.RIGHT] or reasons[Reason.SCORED]:
        return "Responses to the same problem all earned the same: raise --group-size or --temperature."
    return "All responses were wrong: use easier problems or a stronger model, or raise --group-size."
