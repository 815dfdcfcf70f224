"""Grade with reasoning-gym's own scorers. Several pass the answer to `eval`, so all run in the sandbox for code."""

import json
import threading

from stridewise.core.problems import Problem
from stridewise.core.verdicts import Reason, Verdict
from stridewise.tasks.graders.gym_checks import may_be_scored
from stridewise.tasks.graders.markers import AnswerText, marked_answer
from stridewise.tasks.graders.words import find_text
from stridewise.tasks.graders.work import GymJob
from stridewise.utils.processes import START_SECONDS, Child

_SETUP = """
import base64, json, os, pickle
os.environ["MPL_IGNORE_SYSTEM_FONTS"] = "1"
import reasoning_gym
dataset = reasoning_gym.create_dataset({task!r}, size=10, seed=0, **json.loads({options!r}))
def score(answer, entry):
    return float(dataset.score_answer(answer, pickle.loads(base64.b64decode(entry))))
"""
"""The runner runs this once for each task, and then forks for each answer, so that no answer can affect another."""


def find_gym(reply: AnswerText) -> str | None:
    """The full stop of "The answer is 42." is no part of the answer, unless the gold ends in one too."""
    marked = marked_answer(reply)
    if marked and not marked.enclosed and not (reply.problem and reply.problem.answer.endswith(".")):
        return marked.text.removesuffix(".") or None
    return find_text(reply)


def compare_gym(problem: Problem, answer: str) -> bool | GymJob:
    if not may_be_scored(problem, answer):
        return False
    grading = problem.grading
    return GymJob(grading["task"], json.dumps(grading["config"], sort_keys=True), grading["entry"], answer)


def gym_fault(problem: Problem) -> str | None:
    return None if "entry" in problem.grading else "only --data reasoning-gym:NAME has what its scorer needs"


def score(runner: Child, job: GymJob, seconds: float, cancelled: threading.Event) -> Verdict:
    """Only a score of exactly 1 is right. Any other is the reward of a wrong answer."""
    setup = _SETUP.format(task=job.task, options=job.options)
    request = {"setup": setup, "program": "", "function": "score", "arguments": [job.answer, job.entry]}
    reply = runner.ask(request, START_SECONDS + seconds, cancelled)
    if "limit" in reply:
        return Verdict.of(Reason.TIME_OUT, detail=f"the scorer ran out of {reply['limit']}")
    value = reply.get("returned")
    if not (isinstance(value, float) and 0 <= value < 1.001):  # Some scorers raise an error on nonsense.
        return Verdict.of(Reason.WRONG, detail=f"the scorer failed: {reply.get('error', 'it gave no score')}")
    return Verdict(Reason.RIGHT if value == 1 else Reason.WRONG, min(value, 1.0))
