"""Two plainer ways to get a phrase into responses: pay for it, or ask for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stridewise.core.seeds import generator
from stridewise.core.types import Problem, Rollout
from stridewise.methods.phrases import Library
from stridewise.methods.ctrl_r.settings import CtrlRSettings


@dataclass(frozen=True)
class PhraseBonus:
    size: float

    def __call__(self, rollout: Rollout) -> float:
        return self.size if rollout.correct and rollout.phrases else 0.0


def hinted(problems: Sequence[Problem], library: Library, settings: CtrlRSettings, seed: int) -> list[Problem]:
    """Each problem draws a pattern, and one of its phrases."""
    rng, patterns = generator(seed, "hints"), list(library.values())

    def one(problem: Problem) -> Problem:
        if not settings.hint or rng.random() < settings.unguided:
            return problem
        phrases = patterns[rng.integers(len(patterns))]
        hint = settings.hint.replace("{phrase}", phrases[rng.integers(len(phrases))])
        *earlier, last = problem.messages
        return replace(problem, messages=(*earlier, replace(last, content=f"{last.content}\n\n{hint}")))

    return [one(problem) for problem in problems]
