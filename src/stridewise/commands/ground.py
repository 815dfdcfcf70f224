"""`ground`: build the proving ground."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from random import Random
from typing import Literal, get_args

from stridewise.analysis.evaluation import Evaluation
from stridewise.commands.evaluate import evaluate
from stridewise.core.seeds import derive
from stridewise.methods.feedback.settings import CARRIED
from stridewise.methods.feedback.steps import split_text
from stridewise.runs.manifest import FORMAT, claim, read_manifest, refuse_changes
from stridewise.tasks.synthetic.ground import corpus, grammar, variants
from stridewise.utils import files
from stridewise.utils.errors import InputError, suggest
from stridewise.utils.paths import PathLike

Variant = Literal["plain", "rare", "feedback"]

MANIFEST = "truth.json"
SIZES: dict[grammar.Split, int] = {"train": 4000, "validation": 400, "test": 400}
WARM_UP_STEPS, VERIFIER_STEPS = 900, 500
_CORPORA = {
    "plain": (corpus.plain_lessons, ()),
    "rare": (corpus.rare_lessons, variants.RARE_WORDS),
    "feedback": (corpus.redirected_lessons, corpus.FEEDBACK_WORDS),
}


def ground(out: PathLike, *, chain: tuple[int, int] = (3, 6), seed: int = 0, variant: Variant = "plain") -> Evaluation:
    """Write `model/`, `train.jsonl`, `validation.jsonl`, `test.jsonl` and `truth.json` to `out`.

    `chain` is the fewest and the most steps in a problem. The problems of the `rare` variant need a rare phrase, and
    the `feedback` variant has a verifier too. Returns the model's accuracy on the test problems.
    """
    out, (shortest, longest) = Path(out).expanduser(), chain
    if not 3 <= shortest <= longest <= len(grammar.MOVES):
        raise InputError(
            f"Chains of {shortest} to {longest} steps cannot be built. Choose from 3 to {len(grammar.MOVES)}."
        )
    if variant not in get_args(Variant):
        raise InputError(f"There is no variant '{variant}'. {suggest(variant, get_args(Variant))}")
    settings = {"chain": [shortest, longest], "seed": seed, "variant": variant}
    with claim(out, MANIFEST):
        if (out / MANIFEST).exists():
            refuse_changes(out, {"variant": "plain"} | read_manifest(out / MANIFEST)["settings"], settings)
        phrases = {"good": grammar.GOOD, "bad": grammar.BAD, "neutral": grammar.NEUTRAL, "padding": [grammar.PADDING]}
        if variant == "rare":
            phrases |= {"rare": [variants.RARE], "useless": [variants.USELESS]}
        files.write_json(out / MANIFEST, {"format": FORMAT, **phrases, "settings": settings})
        for split, size in SIZES.items():
            drawn = _distinct(grammar.chains(split, shortest, longest, Random(derive(seed, split))))
            files.write_lines(out / f"{split}.jsonl", islice(_rows(drawn, variant), size))
        _warm_up(out, chain, seed, variant)
        if variant == "feedback":
            files.write_lines(out / "steps.jsonl", islice(_labelled(chain, seed), SIZES["test"]))
    [result] = evaluate(
        model=out / "model", data=out / "test.jsonl", samples=2, max_new_tokens=16 * longest + 16, seed=seed
    )
    return result


def _distinct(chains: Iterator[grammar.Chain]) -> Iterator[grammar.Chain]:
    seen = set()
    return (chain for chain in chains if chain not in seen and not seen.add(chain))  # type: ignore[func-returns-value]


def _rows(chains: Iterator[grammar.Chain], variant: Variant) -> Iterator[dict[str, str]]:
    for chain in variants.trapped(chains) if variant == "rare" else chains:
        words = variants.disguised(chain.question.split(), variants.trap_of(chain) if variant == "rare" else None)
        yield {"question": " ".join(words), "answer": str(chain.answer)}


def _labelled(lengths: tuple[int, int], seed: int) -> Iterator[dict[str, object]]:
    """Solutions from the grammar in ProcessBench's layout, by turns with and without an error."""
    rng = Random(derive(seed, "labels"))
    for number, chain in enumerate(grammar.chains("test", *lengths, rng)):
        while True:
            words = [word for word, _ in grammar.solve(chain, rng)][:-1]
            steps = split_text(" ".join(words)).texts
            if ((error := variants.first_error(chain.question, steps)) is None) == bool(number % 2):
                break
        right = words[-1] == str(chain.answer)
        yield {"problem": chain.question, "steps": steps, "label": (error or 0) - 1, "final_answer_correct": right}


def _warm_up(out: Path, lengths: tuple[int, int], seed: int, variant: Variant) -> None:
    """The verifier goes on from the policy's weights, briefly, so that it has the format and a weak skill."""
    from stridewise.tasks.synthetic.ground.pretraining import pretrain

    lessons, own_words = _CORPORA[variant]
    words = [*grammar.WORDS, *corpus.demand(), "}", *own_words]
    if not (out / "model").exists():
        rng = Random(derive(seed, "corpus"))
        with files.atomic_write(out / "model") as scratch:
            pretrain(scratch, words, lessons(grammar.chains("train", *lengths, rng), rng), WARM_UP_STEPS, seed)
    if variant == "feedback" and not (out / "verifier").exists():
        rng = Random(derive(seed, "critiques"))
        critiques = corpus.critique_lessons(grammar.chains("train", *lengths, rng), rng)
        with files.atomic_write(out / "verifier") as scratch:
            pretrain(scratch, words, critiques, VERIFIER_STEPS, seed, start=out / "model")
            files.write_json(scratch / "stridewise.json", {"feedback": corpus.PROMPTS.model_dump(include=set(CARRIED))})
