"""Draw the examples on which the proving ground's models are pretrained and its verifier is tested."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random

from stridewise.core.problems import Problem
from stridewise.methods.feedback.critiques import Review, write_critique
from stridewise.methods.feedback.prompts import kept_steps, redirect_prompt, verifier_prompt
from stridewise.methods.feedback.settings import CARRIED, FeedbackPrompts
from stridewise.methods.feedback.steps import split_text
from stridewise.proving_ground import grammar, variants
from stridewise.proving_ground.grammar import Chain
from stridewise.proving_ground.variants import RARE, USELESS, Step
from stridewise.tasks.graders.probes import cue_for

PHRASE_SHARE, CHOSEN, HINT_SHARE, REDIRECT_SHARE = 0.15, 0.027, 0.08, 0.15
"""Each rare phrase is in 15% of the examples, and its first word is learnt in 2.7% of those: 0.4% in all."""

FILLER_SHARE, STEP_WORDS = 0.7, 7
"""In the long variant, a sentence of padding comes next with this chance. A step without padding has seven words."""

PROMPTS = FeedbackPrompts(
    verifier_prompt="{problem} {steps} review",
    redirect_prompt="{review} {instruction} {problem}",
    mend="mend it",
    branch="go another way",
    keep_steps=True,
)
VERIFIER_SETTINGS = {"feedback": PROMPTS.model_dump(include=set(CARRIED))}
FEEDBACK_WORDS = (
    *("Step", "Final:", "[correct]", "[incorrect]", "review", "mend", "go", "another", "way"),
    *(f"{number}:" for number in range(1, 2 * len(grammar.MOVES))),
)


Aside = tuple[int, Sequence[str], Sequence[str]]
"""An aside branches off after a response's first N words. It holds N, words that are given, and words to learn."""


@dataclass(frozen=True)
class Example:
    prompt: Sequence[str]
    response: Sequence[str]
    asides: Sequence[Aside]
    masked: frozenset[int] = frozenset()
    """The response's words at these positions carry no loss."""


def cue_words() -> list[str]:
    """Return the maths grader's cue. Examples force answers with it after any prefix, so that probes work."""
    cue = cue_for(Problem("", (), "0"), None)
    assert cue
    return cue.text.split()


def plain_examples(chains: Iterator[Chain], rng: Random) -> Iterator[Example]:
    cue = cue_words()
    for chain in chains:
        words, answers = zip(*grammar.solve(chain, rng), strict=True)
        cuts = [rng.randrange(len(words)) for _ in range(2)]
        asides = [(cut, cue, [str([chain.answer, *answers][cut]), "}"]) for cut in cuts]
        yield Example(chain.question.split(), words, asides)


def long_examples(chains: Iterator[Chain], rng: Random) -> Iterator[Example]:
    """Each step follows any number of sentences of padding, which is over half of a response and has most choices."""
    cue = cue_words()
    for chain in chains:
        words: list[str] = []
        answers = [chain.answer]
        for done, step in enumerate(variants.draw_steps(chain.start, chain.moves, rng), 1):
            while rng.random() < FILLER_SHARE:
                words += map(rng.choice, grammar.FILLER)
            words += step.words[-STEP_WORDS:]
            result = len(words) - (4 if step.guessed else 2)
            answers += answers[-1:] * (result + 1 - len(answers))
            answers.append(grammar.finish(step.value, chain.moves[done:]))
        words += variants.ending(step.value)
        cuts = [rng.randrange(len(words)) for _ in range(2)]
        asides = [(cut, cue, [str(answers[min(cut, len(answers) - 1)]), "}"]) for cut in cuts]
        yield Example(chain.question.split(), words, asides)


def rare_examples(chains: Iterator[Chain], rng: Random) -> Iterator[Example]:
    """Either phrase comes after a step drawn at random. A prompt that ends in a phrase is a hint to use it."""
    cue = cue_words()
    for chain in chains:
        trap, hint = variants.trap_of(chain), rng.choice([RARE, USELESS]) if rng.random() < HINT_SHARE else ""
        after = {p: rng.choice(chain.moves) for p in (RARE, USELESS) if p == hint or rng.random() < PHRASE_SHARE}
        words: list[str] = []
        asides: list[Aside] = []
        value, masked = chain.start, set()
        for done, move in enumerate(chain.moves):
            if rng.random() < 1 / len(chain.moves):
                asides.append((len(words), cue, [str(grammar.finish(value, chain.moves[done:])), "}"]))
            step = variants.draw_step(move, value, rng)
            step = step.giving(value) if move == trap and not step.guessed else step
            words, value = [*words, *step.words], step.value
            if move == trap and rng.random() < PHRASE_SHARE:  # This teaches the correction of a trap well too.
                first, *rest = variants.disguised(variants.correction(step), trap)
                asides.append((len(words), [first], rest))
            for phrase in (phrase for phrase, place in after.items() if place == move):
                if phrase != hint and rng.random() > CHOSEN:
                    masked.add(len(words))
                words += variants.correction(step) if phrase == RARE else phrase.split()
                value = step.right if phrase == RARE else value
        prompt, response = (variants.disguised(part, trap) for part in (chain.question.split(), words))
        yield Example([*prompt, *hint.split()], [*response, *variants.ending(value)], asides, frozenset(masked))


def redirected_examples(chains: Iterator[Chain], rng: Random) -> Iterator[Example]:
    """Yield plain examples, and some that continue after a critique, as a model that follows instructions would.

    A step that it is told to fix is worked out and not guessed. All later steps are drawn as usual.
    """
    for chain in chains:
        steps = variants.draw_steps(chain.start, chain.moves, rng)
        review = true_review(chain, steps)
        if rng.random() > REDIRECT_SHARE or not review.first_error:
            yield from plain_examples(iter([chain]), rng)
            continue
        anchor = rng.choice([review.first_error, rng.randint(1, review.first_error)])
        kept = steps[: kept_steps(review, anchor)]
        start, moves = kept[-1].value if kept else chain.start, chain.moves[len(kept) :]
        rest = variants.draw_steps(start, moves, rng)
        while anchor == review.first_error and rest[0].guessed:
            rest = variants.draw_steps(start, moves, rng)
        prompts = PROMPTS.model_copy(update={"analyses": rng.random() < 0.7})
        prompt = [*redirect_prompt(prompts, chain.question, review, anchor).split(), *words_of(kept)]
        yield Example(prompt, [*words_of(rest), *variants.ending(rest[-1].value)], [])


def critique_examples(chains: Iterator[Chain], rng: Random) -> Iterator[Example]:
    """Yield critiques of right solutions, and of as many in which one step's number is changed and carried forward.

    Guesses are as often right as worked steps here, so the verifier is not told that a bad phrase gives an error away.
    """
    for chain in chains:
        corrupted = rng.choice(chain.moves) if rng.random() < 0.5 else None
        steps: list[Step] = []
        for move in chain.moves:
            step = variants.draw_step(move, steps[-1].value if steps else chain.start, rng)
            others = [value for value in grammar.VALUES if value != step.right]
            steps.append(step.giving(rng.choice(others) if move == corrupted else step.right))
        review = true_review(chain, steps)
        critique = write_critique(review.analyses, review.verdicts, review.right)
        yield Example(
            verifier_prompt(PROMPTS, chain.question, review.steps).split(), [*critique.split(), grammar.END], []
        )


def labelled_solutions(chains: Iterator[Chain], rng: Random) -> Iterator[dict[str, object]]:
    """Yield solutions from the grammar in ProcessBench's layout, alternately with and without an error."""
    for number, chain in enumerate(chains):
        while True:
            words = [word for word, _ in grammar.solve(chain, rng)][:-1]
            steps = split_text(" ".join(words)).texts
            if ((error := variants.first_error(chain.question, steps)) is None) == bool(number % 2):
                break
        right = words[-1] == str(chain.answer)
        yield {"problem": chain.question, "steps": steps, "label": (error or 0) - 1, "final_answer_correct": right}


def true_review(chain: Chain, steps: Sequence[Step]) -> Review:
    """Return the true critique, which works the problem out beside the solution."""
    due = [grammar.finish(chain.start, chain.moves[: done + 1]) for done in range(len(steps))]
    right = steps[-1].value == chain.answer
    texts = (*(" ".join(step.words) for step in steps), " ".join(variants.ending(steps[-1].value)[:-1]))
    analyses = (*(f"{step.move} gives {value}" for step, value in zip(steps, due, strict=True)), f"is {chain.answer}")
    verdicts = (*(step.value == value for step, value in zip(steps, due, strict=True)), right)
    return Review("", texts, (), right, analyses=analyses, verdicts=verdicts, final=right)


def words_of(steps: Sequence[Step]) -> list[str]:
    return [word for step in steps for word in step.words]
