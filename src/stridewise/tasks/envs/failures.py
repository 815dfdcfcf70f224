"""An environment that fails costs its episode. One that fails in every episode stops the job."""

import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stridewise.core.env import Episode
from stridewise.core.problems import Problem
from stridewise.core.verdicts import Reason, Verdict
from stridewise.utils import console
from stridewise.utils.errors import RunError, brief

MAX_FAILED_PROBLEMS = 16
"""After this many problems in a row with no graded episode, the environment is broken and not just unlucky."""
_PACKAGE = str(Path(__file__).parents[2])


@dataclass(frozen=True)
class Failure:
    cause: str
    for_user: bool = False
    """The cause is a complete message for the user."""

    def during(self, what: str) -> "Failure":
        return Failure(f"the environment failed in {what}: {self.cause}")


class UnusableEnvironment(Exception):
    """A fault that ends the job at once, since every later episode would meet it. The text is for the user."""


def describe(error: BaseException) -> str:
    """Name an error and the line of the user's code that led to it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_PACKAGE)]
    place = f" at line {frames[0].lineno} of {Path(frames[0].filename).name}" if frames else ""
    return f"{type(error).__name__}{place}: {brief(error)}"


class FailureWatch:
    """A count of failed episodes, which warns once of each kind of failure."""

    def __init__(self) -> None:
        self._warnings = console.Warnings()
        self._batch: Sequence[Episode] = ()
        self._failed_in_batch = 0
        self._failed_problems = 0

    def begin(self, batch: Sequence[Episode]) -> None:
        self._batch = batch
        self._failed_in_batch = 0

    def succeeded(self) -> None:
        self._failed_problems = 0

    def failed(self, problem: Problem, failure: Failure) -> Verdict:
        """Return the verdict of the episode, which has no reward."""
        cause = failure.cause.rstrip(".")
        self._warnings.once(
            re.sub(r"\d+", "", cause), f"{problem.id}: {cause}. Such episodes are counted and left out."
        )
        self._failed_in_batch += 1
        if self._failed_in_batch == len(self._batch):
            self._failed_problems += len({(episode.problem.id, episode.seed) for episode in self._batch})
            if self._failed_problems >= MAX_FAILED_PROBLEMS:
                raise RunError(
                    f"No episode of the last {self._failed_problems} problems could be run. In {problem.id}, {cause}. "
                    "Fix that, and run the same command."
                )
        return Verdict.of(Reason.GRADER_ERROR, detail=cause)
