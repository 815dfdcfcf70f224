"""The *stuck* variant has problems that retries do not solve, and that a critique of the right step does.

Nearly every step of the corpus is careless, which makes its result one too low, so no error can cancel another:

    careful     now work slowly up2 gives 11 .
    careless    let us guess up2 about 10 .

After a critique that marks a careless step, the corpus does that step with care, and half of the later ones.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, takewhile
from pathlib import Path
from random import Random

from stridewise.methods.feedback.critiques import Review, write_critique
from stridewise.methods.feedback.prompts import kept_steps, redirect_prompt, verifier_prompt
from stridewise.methods.feedback.settings import CARRIED, FeedbackPrompts
from stridewise.proving_ground import grammar, variants
from stridewise.proving_ground.corpus import FEEDBACK_WORDS, Example, true_review, words_of
from stridewise.proving_ground.grammar import Chain
from stridewise.proving_ground.variants import Step
from stridewise.utils import files

CARELESS = "about"
WORDS = (*FEEDBACK_WORDS, CARELESS, "on")
CARE = 0.08
"""The chance that a reasoning step is careful."""
CARE_AFTER_CRITIQUE = 0.5
REDIRECT_SHARE = 0.4
"""The share of the examples that continue after a critique."""
PLACED_SHARE = 0.6
"""The chance that a redirection is placed at the first error, and not drawn at random."""
ORACLE_SHARE = 1 / 13
"""The oracle has a critique in this share of its problems, as one step in 13 of stride-feedback is a redirection."""

PROMPTS = FeedbackPrompts(
    verifier_prompt="{problem} {steps} review",
    redirect_prompt="{problem} {review} {instruction}",
    mend="mend it",
    branch="go on",
)
VERIFIER_SETTINGS = {"feedback": PROMPTS.model_dump(include=set(CARRIED))}


def policy_examples(chains: Iterator[Chain], rng: Random) -> Iterator[Example]:
    """Yield unaided solutions, and continuations after a critique, which may mark a right step or none."""
    for chain in _usable(chains):
        prompt = chain.question
        kept = 0
        steps = _solve(chain, CARE, rng)
        if rng.random() < REDIRECT_SHARE:
            steps = _solve(chain, rng.choice([CARE, 0.7]), rng)
            review = true_review(chain, steps)
            error = review.first_error
            anchor = error if error and rng.random() < PLACED_SHARE else rng.randint(1, error or len(steps))
            if rng.random() < 0.3:
                review = replace(review, verdicts=(*[True] * (anchor - 1), False))
            prompt = redirect_prompt(PROMPTS, prompt, review, anchor)
            kept = kept_steps(review, anchor)
            steps = _solve(chain, 1, rng, steps[:kept])[:anchor]  # A marked step is done again with care.
            steps = _solve(chain, CARE_AFTER_CRITIQUE if anchor == error else CARE, rng, steps)
        yield Example(prompt.split(), [*words_of(steps[kept:]), *variants.ending(steps[-1].value)], [])


def critique_examples(chains: Iterator[Chain], rng: Random) -> Iterator[Example]:
    for chain in _usable(chains):
        review = _judged(chain, rng)
        critique = write_critique(review.analyses, review.verdicts, review.right)
        prompt = verifier_prompt(PROMPTS, chain.question, review.steps)
        yield Example(prompt.split(), [*critique.split(), grammar.END], [])


def write_split(out: Path, split: grammar.Split, chains: Iterator[Chain], size: int, rng: Random) -> None:
    """The training problems are also written for the oracle and with solutions, and the test problems in two forms."""
    distinct: dict[Chain, None] = {}
    for chain in takewhile(lambda _: len(distinct) < size, _usable(chains)):
        distinct[chain] = None
    files.write_lines(out / f"{split}.jsonl", map(_row, distinct))
    if split == "train":
        rows = (_hinted(chain, rng) if n < ORACLE_SHARE * size else _row(chain) for n, chain in enumerate(distinct))
        files.write_lines(out / "oracle.jsonl", rows)
        files.write_lines(out / "worked.jsonl", (_worked(chain, rng) for chain in distinct))
    if split == "test":
        files.write_lines(out / "hinted.jsonl", (_hinted(chain, rng) for chain in distinct))
        files.write_lines(out / "steps.jsonl", (_labelled(chain, rng) for chain in distinct))


def _usable(chains: Iterator[Chain]) -> Iterator[Chain]:
    """Leave out the chains in which careless steps could reach the end of the range of values."""
    for chain in chains:
        if min(accumulate((grammar.MOVES[move] - 1 for move in chain.moves), initial=chain.start)) >= 0:
            yield chain


def _solve(chain: Chain, care: float, rng: Random, kept: Sequence[Step] = ()) -> list[Step]:
    steps = list(kept)
    for move in chain.moves[len(kept) :]:
        before = steps[-1].value if steps else chain.start
        careful = rng.random() < care
        value = grammar.finish(before, [move]) - (not careful)
        phrase, verb = (rng.choice(grammar.GOOD), "gives") if careful else (rng.choice(grammar.BAD), CARELESS)
        steps.append(Step((*phrase.split(), move, verb, str(value), "."), move, before, value))
    return steps


def _judged(chain: Chain, rng: Random) -> Review:
    """Return the true critique of a solution that is right, or has careless steps, or has one number changed."""
    kind = rng.random()
    steps = _solve(chain, rng.choice([CARE, 0.7]) if kind < 0.3 else 1, rng)
    if kind > 0.8:
        *before, step = steps[: rng.randint(1, len(steps))]
        changed = step.giving(rng.choice([value for value in grammar.VALUES if value != step.right]))
        steps = _solve(chain, 1, rng, [*before, changed])
    return true_review(chain, steps)


def _row(chain: Chain) -> dict[str, str]:
    return {"question": chain.question, "answer": str(chain.answer)}


def _worked(chain: Chain, rng: Random) -> dict[str, str]:
    """Return the problem with a careful solution, which has a line for each step and one for the answer."""
    steps = [" ".join(step.words) for step in _solve(chain, 1, rng)]
    return _row(chain) | {"solution": "\n".join([*steps, f"the answer is {chain.answer}"])}


def _hinted(chain: Chain, rng: Random) -> dict[str, str]:
    """Return the problem with a failed attempt, and the true critique of that up to its first error."""
    while not (review := true_review(chain, _solve(chain, CARE, rng))).first_error:
        pass
    return _row(chain) | {"question": redirect_prompt(PROMPTS, chain.question, review, review.first_error)}


def _labelled(chain: Chain, rng: Random) -> dict[str, object]:
    review = _judged(chain, rng)
    label = (review.first_error or 0) - 1
    return {"problem": chain.question, "steps": review.steps, "label": label, "final_answer_correct": review.right}
