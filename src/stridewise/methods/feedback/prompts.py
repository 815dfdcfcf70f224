"""The prompts of the verifier and of the redirected policy. Nothing here is ever given a gold answer."""

import re
from collections.abc import Sequence

from stridewise.methods.feedback.critiques import Review, remark
from stridewise.methods.feedback.settings import FeedbackPrompts


def verifier_prompt(prompts: FeedbackPrompts, question: str, steps: Sequence[str], tail: str = "") -> str:
    lines = [f"Step {number}: {step}" for number, step in enumerate(steps, 1)]
    shown = "\n".join([*lines, tail]).strip()
    return fill(prompts.verifier_prompt, problem=question, steps=shown, count=str(len(steps)))


def redirect_prompt(prompts: FeedbackPrompts, question: str, review: Review, anchor: int) -> str:
    """Show the steps up to the anchor, each with its critique and verdict."""
    return _redirection(prompts.redirect_prompt, prompts, question, review, anchor)


def redirect_note(prompts: FeedbackPrompts, review: Review, anchor: int) -> str:
    """Return the redirection for an episode that has its own prompt. It lacks the problem and any preamble."""
    template = prompts.redirect_prompt
    start = min(template.index(place) for place in ("{problem}", "{review}", "{instruction}"))
    return _redirection(template[start:], prompts, "", review, anchor).strip()


def _redirection(template: str, prompts: FeedbackPrompts, question: str, review: Review, anchor: int) -> str:
    lines = (
        f"Step {t + 1}: {review.steps[t]}\n{remark(review.analyses[t] if prompts.analyses else '', review.verdicts[t])}"
        for t in range(anchor)
    )
    instruction = fill(prompts.mend if anchor == review.first_error else prompts.branch, step=str(anchor))
    return fill(template, problem=question, review="\n".join(lines), instruction=instruction)


def kept_steps(review: Review, anchor: int) -> int:
    """The wrong step is written again; before it, the policy goes on from the anchor."""
    return anchor - 1 if anchor == review.first_error else anchor


def fill(template: str, **values: str) -> str:
    """Fill in one pass, so that braces in LaTeX, in a problem or in a response stay as they are."""
    return re.sub(r"\{(\w+)\}", lambda place: values.get(place[1], place[0]), template)
