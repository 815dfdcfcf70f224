"""`ground`: build the proving ground."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from random import Random

from stridewise.analysis.evaluation import Evaluation
from stridewise.errors import InputError
from stridewise.jobs.evaluation import evaluate
from stridewise.records import Problem
from stridewise.resolving import PathLike
from stridewise.runs import files
from stridewise.runs.manifest import FORMAT, claim, read_manifest, refuse_changes
from stridewise.seeds import derive
from stridewise.tasks.graders.cues import cue_for
from stridewise.tasks.ground import grammar

MANIFEST = "truth.json"
SIZES: dict[grammar.Split, int] = {"train": 4000, "validation": 400, "test": 400}
WARM_UP_STEPS = 900


def ground(out: PathLike, *, chain: tuple[int, int] = (3, 6), seed: int = 0) -> Evaluation:
    """Write `model/`, `train.jsonl`, `validation.jsonl`, `test.jsonl` and `truth.json` to `out`.

    `chain` is the fewest and the most steps in a problem. Returns the model's accuracy on the test problems.
    """
    out, (shortest, longest) = Path(out), chain
    if not 3 <= shortest <= longest <= len(grammar.MOVES):
        raise InputError(
            f"Chains of {shortest} to {longest} steps cannot be built. Choose from 3 to {len(grammar.MOVES)}."
        )
    settings = {"chain": [shortest, longest], "seed": seed}
    with claim(out, MANIFEST):
        if (out / MANIFEST).exists():
            refuse_changes(out, read_manifest(out / MANIFEST)["settings"], settings)
        phrases = {"good": grammar.GOOD, "bad": grammar.BAD, "neutral": grammar.NEUTRAL, "padding": [grammar.PADDING]}
        files.write_json(out / MANIFEST, {"format": FORMAT, **phrases, "settings": settings})
        for split, size in SIZES.items():
            drawn = _distinct(grammar.chains(split, shortest, longest, Random(derive(seed, split))))
            rows = ({"question": c.question, "answer": str(c.answer)} for c in islice(drawn, size))
            files.write_lines(out / f"{split}.jsonl", rows)
        if not (out / "model").exists():
            with files.whole(out / "model") as scratch:
                _warm_up(scratch, shortest, longest, seed)
    [result] = evaluate(
        model=out / "model", data=out / "test.jsonl", samples=2, max_new_tokens=16 * longest + 16, seed=seed
    )
    return result


def _distinct(chains: Iterator[grammar.Chain]) -> Iterator[grammar.Chain]:
    seen = set()
    return (chain for chain in chains if chain not in seen and not seen.add(chain))  # type: ignore[func-returns-value]


def _warm_up(folder: Path, shortest: int, longest: int, seed: int) -> None:
    """The corpus has answers forced after any prefix too, so that the maths grader's cue works on this model."""
    from stridewise.engine.pretraining import Lesson, pretrain

    cue = cue_for(Problem("", (), "0"), None)
    assert cue
    demand: Sequence[str] = cue.text.split()
    rng = Random(derive(seed, "corpus"))

    def lessons() -> Iterator[Lesson]:
        for chain in grammar.chains("train", shortest, longest, rng):
            words, answers = zip(*grammar.solve(chain, rng), strict=True)
            cuts = [rng.randrange(len(words)) for _ in range(2)]
            asides = [(cut, demand, [str([chain.answer, *answers][cut]), "}"]) for cut in cuts]
            yield Lesson(chain.question.split(), words, asides)

    pretrain(folder, [*grammar.WORDS, *demand, "}"], lessons(), WARM_UP_STEPS, seed)
