"""Find what a run may reveal of each problem's worked solution, before any weights load."""

from collections.abc import Sequence
from dataclasses import replace

from stridewise.core.problems import Problem
from stridewise.tasks.data.solutions import Solution, solutions_in
from stridewise.tasks.envs.task import TaskEnv
from stridewise.utils import console
from stridewise.utils.errors import InputError


def with_revealable(problems: Sequence[Problem], column: str, env: TaskEnv, max_new_tokens: int) -> list[Problem]:
    """Return the problems, each with the text that may be revealed of it, which is empty where none can be."""
    if all(map(env.has_state, problems)):
        raise InputError(
            "prefix_column reveals the start of one response, and an environment or an agent writes its own prompts, "
            "which a worked solution does not answer. Leave it out, or warm the model up with `sft`."
        )

    def fits(solution: Solution) -> bool:
        """A revealed part counts toward the length limit, so the policy must have room for the rest."""
        is_short = len(solution.text.encode(errors="replace")) < max_new_tokens
        return is_short or len(env.tokenizer.encode(solution.text)) < max_new_tokens

    texts = []
    too_long = 0
    for problem, solution in zip(problems, solutions_in(problems, column), strict=True):
        usable = bool(solution.revealable) and not env.has_state(problem)
        if usable and not fits(solution):
            too_long += 1
            usable = False
        texts.append(solution.revealable if usable else "")

    lacking = texts.count("")
    causes = []
    if too_long:
        causes.append(f"{too_long:,} solutions do not fit max_new_tokens={max_new_tokens}: raise that")
    if lacking > too_long:
        causes.append(
            f"{lacking - too_long:,} have no line before the one that holds the answer: write one step to a line"
        )
    if lacking == len(texts):
        raise InputError(f"The column '{column}' gives no problem a prefix. {'. '.join(causes)}.")
    if lacking:
        console.warn(f"{lacking:,} of {len(texts):,} problems get no prefix from '{column}'. {'. '.join(causes)}.")
    return [replace(problem, revealable=text) for problem, text in zip(problems, texts, strict=True)]
