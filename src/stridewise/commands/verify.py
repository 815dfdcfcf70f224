"""`verify` scores a verifier on solutions whose first wrong step is known, as ProcessBench does."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean, harmonic_mean
from typing import Any, Unpack

from stridewise.analysis.estimates import Interval, share_interval
from stridewise.commands.options import MoreSettings, VerifyOptions
from stridewise.config.configs import VerifyConfig
from stridewise.config.resolve import resolve
from stridewise.core.problems import Message, Problem
from stridewise.core.protocols import POLICY
from stridewise.core.seeds import derive
from stridewise.jobs.samplers import check_sampler, samplers_for, with_sampler
from stridewise.methods.feedback.carried import carried_settings
from stridewise.methods.feedback.client import REVIEW, Solution, VerifierClient
from stridewise.methods.feedback.critiques import Review
from stridewise.tasks.data.readers.cells import Row, RowError, cell_text, find_column
from stridewise.tasks.data.readers.rows import read_rows
from stridewise.trainer.metrics import mean
from stridewise.utils import console
from stridewise.utils.errors import InputError

AT_ONCE = 64


@dataclass(frozen=True)
class VerifierScore:
    """A verifier's score. Shares run from 0 to 1, or are None if the data has no such solution. Intervals are 95%."""

    data: str
    solutions: int
    f1: float | None
    """The harmonic mean of `errors_placed` and `flawless_passed`, as in ProcessBench."""
    errors_placed: float | None
    """The share of the solutions with an error in which the first step that it marks wrong is the labelled one."""
    errors_placed_interval: Interval | None
    flawless_passed: float | None
    """The share of the others in which it marks no step wrong."""
    flawless_passed_interval: Interval | None
    accuracy_right: float | None
    """The accuracy of its final verdicts on solutions with a right answer."""
    accuracy_wrong: float | None
    malformed: float
    """The share of critiques that lack one verdict for each step. They count as misses."""
    skipped: int
    """The number of solutions that were too long for the verifier. They count as misses too."""


def verify(*, settings: MoreSettings = None, **options: Unpack[VerifyOptions]) -> VerifierScore:
    """Have the verifier `model` critique each solution of `data`, and compare its first wrong step with the label."""
    config = resolve(VerifyConfig, carried_settings(options.get("model")), settings or {}, options)
    if config.model.stop:
        raise InputError("stop ends a policy's responses, and not a verifier's critiques. Leave it out.")
    check_sampler(config)
    labelled = [_labelled(row) for row in read_rows(config.solutions.data, config.reading.reading(held_out=True))]
    if not labelled:
        raise InputError(f"{config.solutions.data} has no solutions. Each needs 'problem', 'steps' and 'label'.")
    count = min(config.solutions.limit or len(labelled), len(labelled))
    # Sets come sorted by label, so their first records would not stand for them.
    chosen = sorted(sorted(range(len(labelled)), key=derive)[:count])
    solutions, labels = zip(*(labelled[place] for place in chosen), strict=True)

    from stridewise.engine.model.source import ModelSource

    source = ModelSource(config.model)
    source.tokenizer.template.refuse_unread_kwargs()
    client = VerifierClient(config.solutions.feedback, source.tokenizer, config.sampling.max_new_tokens)
    reviews: list[Review | None] = []
    with (
        samplers_for(with_sampler(config, source), {POLICY: source}) as samplers,
        console.Progress("solution", count, log_every=10) as progress,
    ):
        for start in range(0, count, AT_ONCE):
            batch = solutions[start : start + AT_ONCE]
            seeds = [derive(config.seed, place) for place in chosen[start : start + AT_ONCE]]
            groups, _ = client.critique(batch, 1, samplers[POLICY].sample, config.sampling.temperature, seeds)
            reviews += [REVIEW.of(group.rollouts[0]) if group else None for group in groups]
            progress.update(len(reviews))
    return score(str(config.solutions.data), [s.review.right for s in solutions], labels, reviews)


def score(
    data: str, outcomes: Sequence[bool], labels: Sequence[int | None], reviews: Sequence[Review | None]
) -> VerifierScore:
    hits = [bool(r and r.verdicts and r.first_error == label) for r, label in zip(reviews, labels, strict=True)]
    placed = [hit for hit, label in zip(hits, labels, strict=True) if label]
    passed = [hit for hit, label in zip(hits, labels, strict=True) if not label]
    finals = [(right, bool(r and r.final is right)) for r, right in zip(reviews, outcomes, strict=True)]
    return VerifierScore(
        data=data,
        solutions=len(reviews),
        f1=float(harmonic_mean([fmean(placed), fmean(passed)])) if placed and passed else None,
        errors_placed=mean(placed),
        errors_placed_interval=share_interval(placed) if placed else None,
        flawless_passed=mean(passed),
        flawless_passed_interval=share_interval(passed) if passed else None,
        accuracy_right=mean(hit for right, hit in finals if right),
        accuracy_wrong=mean(hit for right, hit in finals if not right),
        malformed=sum(bool(r and not r.verdicts) for r in reviews) / len(reviews),
        skipped=sum(r is None for r in reviews),
    )


def _labelled(row: Row) -> tuple[Solution, int | None]:
    """Return the solution with its first wrong step, counting from 1."""

    def get(*names: str) -> Any:
        if not (column := find_column(row.columns, *names)):
            raise RowError(row.where, f"it has no '{names[0]}'. Each record needs 'problem', 'steps' and 'label'.")
        return row.columns[column]

    question = cell_text(get("problem", "question"))
    steps = get("steps")
    label = cell_text(get("label"))
    if isinstance(steps, str):
        text = steps
        steps = [line for line in text.splitlines() if line.strip()]
        with suppress(ValueError, RecursionError):
            steps = json.loads(text) if text.lstrip().startswith("[") else steps
    if not question or not isinstance(steps, list) or not steps or not all(isinstance(step, str) for step in steps):
        raise RowError(row.where, "it needs a problem, and 'steps' as a list of texts or as a step on each line.")
    if label not in map(str, range(-1, len(steps))):
        raise RowError(
            row.where, f"'label' must be the first wrong step, from 0 to {len(steps) - 1}, or -1 if none is."
        )
    stated = cell_text(row.columns.get(find_column(row.columns, "final_answer_correct") or "")).lower()
    right = stated in ("true", "1") if stated else label == "-1"
    problem = Problem(row.where, (Message("user", question),), "")
    return Solution(problem, Review(row.where, tuple(steps), (), right)), int(label) + 1 or None
