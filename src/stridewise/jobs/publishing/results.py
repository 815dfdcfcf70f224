"""The results on a model card: the held-out scores before and after, and what they do not show."""

from collections.abc import Mapping

from stridewise.analysis.diagnosis.watch import diagnose_run
from stridewise.analysis.evaluation import Evaluation
from stridewise.analysis.overlap import keys_in_training, overlap_note
from stridewise.analysis.report.held_out import Scores
from stridewise.jobs.publishing.markdown import code, table
from stridewise.jobs.publishing.names import public_text
from stridewise.runs.folder import RunFolder

_HEADING = ("Problems", "Model", "Score (95% interval)", "Tokens", "Cut off", "Change (95% interval)")


def results_of(folder: RunFolder, step: int) -> list[str]:
    """Return the paragraphs about the policy of this step. No other step's score is shown in its place."""
    evaluated = folder.steps("evals")
    if step not in evaluated:
        return ["These weights were not evaluated on held-out problems, so nothing is known of how well they do."]

    scores = Scores(folder, keys_in_training(folder))
    steps = [shown for shown in (0, step) if shown in evaluated]
    sets = folder.manifest().settings["eval_data"]
    subjects = list(sets) if isinstance(sets, Mapping) and len(sets) > 1 else []
    rows = _rows(scores, steps, None, 1)
    for subject in subjects:
        rows += _rows(scores, steps, subject, len(subjects))

    result = scores.summary(scores.answered(step))
    paragraphs = [table(_HEADING, rows), _method(result)]
    if result.in_training:
        paragraphs.append(overlap_note(result.in_training, result.held_out))
    if result.unjudged:
        paragraphs.append(f"Responses that could not be judged are left out: {result.unjudged:,}.")
    if len(trained := [other for other in evaluated if other]) > 1:
        paragraphs.append(
            f"The run was evaluated at {len(trained)} trained steps. If this one was chosen for its score, that score "
            "is too high: confirm it on other problems."
        )
    return paragraphs


def warnings_of(folder: RunFolder) -> list[str]:
    """Return the paragraphs about what went wrong in a run, such as a gamed reward, which a score may hide."""
    diagnoses = diagnose_run(folder) if folder.manifest().job == "train" else []
    findings = [f"- {code(public_text(f'{found.title}. {found.finding}'))}" for found in diagnoses]
    return ["The records of the whole run give these warnings:", "\n".join(findings)] if findings else []


def _rows(scores: Scores, steps: list[int], subject: str | None, comparisons: int) -> list[list[str]]:
    answered = {step: scores.answered(step, subject) for step in steps}
    results = {step: scores.summary(problems) for step, problems in answered.items() if problems}
    has_accuracy = all(result.accuracy is not None for result in results.values())
    rows = []
    for step, result in results.items():
        problems = f"{result.problems:,}" + (f" of {code(subject)}" if subject else "")
        rows.append(
            [
                problems + ("" if result.held_out else ", not held out"),
                f"This model, step {step}" if step else "The starting model",
                _score(result, has_accuracy),
                f"{result.tokens:.1f}",
                f"{result.cut_off:.1%}",
                _change(scores, results, subject, comparisons) if step else "",
            ]
        )
    return rows


def _score(result: Evaluation, has_accuracy: bool) -> str:
    if has_accuracy and result.accuracy is not None:
        return f"accuracy {_estimate(result.accuracy, result.accuracy_interval, '.1%')}"
    if result.reward is None:
        return "not judged"
    return f"mean reward {_estimate(result.reward, result.reward_interval, '.3f')}"


def _change(scores: Scores, results: Mapping[int, Evaluation], subject: str | None, comparisons: int) -> str:
    standing = scores.change(results, subject, comparisons)
    difference = standing and (standing.accuracy_difference or standing.reward_difference)
    if not (standing and difference):
        return ""
    form = "+.1%" if standing.accuracy_difference else "+.3f"
    return f"{_estimate(difference.mean, difference.interval, form)}: {difference.verdict}"


def _estimate(value: float, interval: tuple[float, float] | None, form: str) -> str:
    return f"{value:{form}}" + (f" ({interval[0]:{form}} to {interval[1]:{form}})" if interval else "")


def _method(result: Evaluation) -> str:
    sampling = f"{result.samples} per problem at temperature {result.temperature:g}" if result.temperature else "greedy"
    return (
        f"Responses: {sampling}, with at most {result.max_new_tokens:,} tokens. The change is paired by problem. "
        "This is one run with one seed, and the intervals cover only the choice of problems. They speak of this model, "
        "and do not show that its method is better than another."
    )
