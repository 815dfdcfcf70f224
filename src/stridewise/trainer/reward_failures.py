"""Stop a job whose reward function fails on every response, since it would learn or measure nothing."""

from collections.abc import Sequence

from stridewise.core.rollouts import Group
from stridewise.core.verdicts import AGENT, NO_REWARD, TrainerState, Verdict
from stridewise.utils.errors import InputError, RunError

MAX_FAILED_PROBLEMS = 4
"""If whole batches fail for this many problems in a row, the function is broken, and the problems are not just hard."""
MAX_UNREWARDED_PROBLEMS = 64
"""A function may return None for problems of another task, so a run gets this many to earn its first reward."""


class RewardFailures:
    """A count of failures in the verdicts of all ranks, so that they stop together, and not for one rank's share."""

    def __init__(self) -> None:
        self._failed_problems: dict[str, int] = {}

    def count_step(self, groups: Sequence[Group], state: TrainerState) -> None:
        done = state.global_step * len(groups)
        enough = state.global_step + 1 == state.max_steps or done + len(groups) >= MAX_UNREWARDED_PROBLEMS
        self.count([[r.verdict for r in group.rollouts] for group in groups], done, enough)

    def count(self, batch: Sequence[Sequence[Verdict | None]], done: int = 0, enough: bool = False) -> None:
        """Take the verdicts of each problem of a batch, which follows `done` problems of the same job.

        With `enough`, the job has come far enough to be stopped if no function has applied to any response yet.
        """
        failures = [verdict.failures if verdict else {} for verdicts in batch for verdict in verdicts]
        if not failures:
            return
        everywhere = {name: cause for name, cause in failures[0].items() if all(name in other for other in failures)}
        self._failed_problems = {name: self._failed_problems.get(name, 0) + len(batch) for name in everywhere}
        for name, problems in self._failed_problems.items():
            never_worked = problems >= done + len(batch)
            where = "the problem" if problems == 1 else f"{problems:,} problems in a row"
            cause = everywhere[name].rstrip(".")
            if name == NO_REWARD:
                if never_worked and enough:
                    raise InputError(f"No response to {where} got a reward: {cause}. Return a number for them.")
            elif never_worked or problems >= MAX_FAILED_PROBLEMS:
                kind = InputError if never_worked else RunError
                failing = (
                    "The agent failed in every episode of" if name == AGENT else "A reward failed on every response to"
                )
                raise kind(f"{failing} {where}: {cause}. Fix that function.")
