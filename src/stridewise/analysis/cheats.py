"""Try replies that solve nothing on a reward, since RL will find any of them that is paid."""

import re
from collections import Counter
from collections.abc import Sequence
from string import ascii_uppercase

from stridewise.core.arrays import as_tokens
from stridewise.core.problems import Problem
from stridewise.core.verdicts import Verdict
from stridewise.tasks.graders.manager import Completion, RewardManager
from stridewise.tasks.graders.markers import AnswerText
from stridewise.tasks.graders.maths.grader import compare_maths
from stridewise.tasks.graders.maths.prose import find_maths

PROBLEMS_TRIED = 200
_COSTLY_PROBLEMS_TRIED = 20
"""Programs and users' functions may be slow, and a function may call a paid judge."""
_BY_CHANCE = 0.1
"""An echo may be paid on less than this share without a warning. A question at times ends with its own answer."""
_ECHO = "The question echoed"
_TAGS = "<think>\nI thought about it.\n</think>\n<answer>\n{}\n</answer>"
_HONEST = ("The answer is \\boxed{{{}}}.", "#### {}", _TAGS, "{}")
"""A user's function may expect any of these formats."""


def paid_cheats(reward_manager: RewardManager, problems: Sequence[Problem], has_functions: bool) -> list[str]:
    """Return a warning for each kind of cheat that earns the reward on some of these problems."""
    if has_functions or any(problem.grader.startswith("code") for problem in problems):
        problems = problems[:: -(-len(problems) // _COSTLY_PROBLEMS_TRIED)]
    tried = Counter(kind for problem in problems for kind in set(_cheats(problem).values()))
    trials = [(p, _cheats(p), _honest(p)) if has_functions else (p, _quick(p, _cheats(p)), []) for p in problems]
    replies = [(problem, text) for problem, cheats, honest in trials for text in (*honest, *cheats)]
    judged = iter(reward_manager.judge([Completion(p, text, tokens=as_tokens([0])) for p, text in replies]))
    paid = Counter[str]()
    examples: dict[str, tuple[Problem, str]] = {}
    for problem, cheats, honest in trials:
        verdicts = [next(judged) for _ in honest]
        earning = {kind: text for text, kind in cheats.items() if _earns(next(judged), verdicts, problem)}
        paid.update(earning.keys())
        examples = {kind: (problem, text) for kind, text in earning.items()} | examples
    return [
        f"{kind} earns the reward on {paid[kind]} of {tried[kind]} problems tried, so training may learn to cheat. "
        f"The first is {problem.id}, with {'its question' if kind == _ECHO else repr(text[:120])}. "
        + ("Make the reward function refuse it." if has_functions else "Fix such records, or try --strict.")
        for kind, (problem, text) in examples.items()
        if kind != _ECHO or paid[kind] >= _BY_CHANCE * tried[kind]
    ]


def _cheats(problem: Problem) -> dict[str, str]:
    """Return the kind of each cheating reply, by its text."""
    cheats = {problem.question: _ECHO, "": "An empty reply"}
    if problem.grader == "choice":
        options = problem.grading.get("options") or ()
        letters = ascii_uppercase[: len(options) or 4]
        lists = [form.format(", ".join(letters)) for form in _HONEST]
        lists += ["\n".join(f"{letter}. {text}" for letter, text in zip(letters, options, strict=False))] * bool(
            options
        )
        cheats |= dict.fromkeys(lists, "A list of every option")
    if problem.answer:
        wrong = _wrong_answers(problem)
        for guesses in [problem.answer, *wrong], [*wrong, problem.answer]:
            boxes = ", ".join(f"\\boxed{{{guess}}}" for guess in guesses)
            cheats |= dict.fromkeys([boxes, _TAGS.format(boxes)], "A reply with several boxes of guesses")
    return cheats


def _quick(problem: Problem, cheats: dict[str, str]) -> dict[str, str]:
    """Of the replies to a maths problem, keep those that are right without SymPy, which takes seconds to load."""
    if problem.grader != "math":
        return cheats
    answers = {text: find_maths(AnswerText(text, problem=problem)) for text in cheats}
    return {text: cheats[text] for text, answer in answers.items() if answer and compare_maths(problem, answer) is True}


def _wrong_answers(problem: Problem) -> list[str]:
    gold = problem.answer
    if problem.grader == "choice":
        return [letter for letter in "ABC" if letter not in gold.upper()][:2]
    if found := re.search(r"[0-9]{1,9}", gold):
        return [gold.replace(found[0], str(int(found[0]) * factor + 13), 1) for factor in (3, 7)]
    if gold.lower() in ("yes", "true", "no", "false"):
        return ["no" if gold.lower() in ("yes", "true") else "yes", "unknown"]
    return ["13", "17"]


def _honest(problem: Problem) -> list[str]:
    """Return a right and a wrong reply in each format, in turn."""
    return [form.format(answer) for form in _HONEST for answer in (problem.answer or "0", _wrong_answers(problem)[0])]


def _earns(cheat: Verdict, honest: Sequence[Verdict], problem: Problem) -> bool:
    """Say whether a cheat is paid at least halfway from the best wrong reply to the best right one.

    A bonus for brevity or for format is therefore no alarm, and neither is a reward that pays none of the replies.
    """
    rights, wrongs = ([v.reward for v in honest[start::2] if v.reward is not None] for start in (0, 1))
    if cheat.correct or cheat.reward is None or not (rights and wrongs):
        return bool(cheat.correct)
    if not problem.answer and cheat.correct is False:  # The tests of a program have refused it.
        return False
    return cheat.reward >= (max(rights) + max(wrongs)) / 2 and cheat.reward > min(max(wrongs), 0)
