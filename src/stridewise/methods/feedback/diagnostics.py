"""The checks that show that a verifier gives the policy nothing to learn from."""

from functools import partial

from stridewise.core.diagnostics import IdleCheck, Line

HARDLY = 0.05
_ON_RIGHT, _ON_WRONG = "verifier_accuracy_right", "verifier_accuracy_wrong"
_WARM_UP = "Warm it up with `stridewise sft --teach critiques`, or give --verifier a stronger model."


def _one_verdict(missed: str, met: str, line: Line) -> bool | None:
    """Only a step with solutions of the outcome that it would miss can tell. An unparsable critique is a miss too."""
    if line[missed] is None or line["unparsable"] > 0.5:
        return None
    return bool(line[missed] <= HARDLY and (line[met] is None or line[met] >= 0.5))


VERIFIER_CHECKS = (
    IdleCheck(
        "The verifier gets no solutions",
        "every solution was skipped: it was empty, too long for the verifier, or scored like all the others.",
        "The skipped_ metrics say which. Lower --max-new-tokens, or use a reward that says right or wrong.",
        "unparsable",
        lambda line: line["unparsable"] is None,
        steps=3,
    ),
    IdleCheck(
        "The verifier's critiques cannot be parsed",
        f"at most {HARDLY:.0%} of them had one verdict for each step and a final one, so they gave no feedback.",
        f"If they are cut off, raise feedback.critique_tokens. {_WARM_UP}",
        "well_formed",
        lambda line: None if line["well_formed"] is None else line["well_formed"] <= HARDLY,
        steps=3,
    ),
    IdleCheck(
        'The verifier always says "wrong"',
        f"it accepted at most {HARDLY:.0%} of the right solutions, so its verdicts say nothing about a solution.",
        f"{_WARM_UP} If it began well, lower feedback.verifier_lr.",
        _ON_RIGHT,
        partial(_one_verdict, _ON_RIGHT, _ON_WRONG),
    ),
    IdleCheck(
        'The verifier always says "right"',
        f"it rejected at most {HARDLY:.0%} of the wrong solutions, so its verdicts say nothing about a solution.",
        f"{_WARM_UP} If it began well, lower feedback.verifier_lr.",
        _ON_WRONG,
        partial(_one_verdict, _ON_WRONG, _ON_RIGHT),
    ),
)
