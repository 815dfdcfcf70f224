"""How a response was judged, and what its judges are told of the run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self


class Reason(StrEnum):
    RIGHT = "right"
    WRONG = "wrong"
    NO_ANSWER = "no answer"
    CUT_OFF = "cut off"
    TIME_OUT = "time-out"
    GRADER_ERROR = "grader error"
    SCORED = "scored"
    """A reward function gave a score that says neither right nor wrong."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """How a response was judged. A reward of None means that it was not: such a response is never trained on."""

    reason: Reason
    reward: float | None
    extracted: str | None = None
    detail: str = ""
    inferred: bool = field(default=False, compare=False)
    """Only a lone function's score of 1 or 0 says right or wrong. Methods use that, but it gives no accuracy."""
    metrics: Mapping[str, float] = field(default_factory=dict, compare=False)
    """Each function's unweighted score as `reward/NAME`, and the numbers that it logged as `logged/NAME`."""
    logged: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """What the functions gave to `log_extra`, or returned beside their `score`."""
    failures: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The cause of each failure, by the function's name."""
    turn_rewards: tuple[float, ...] = field(default=(), compare=False)
    """The part of the reward that each turn of the whole episode earned, or none if the Env does not say."""
    snapshots: tuple[bytes, ...] = field(default=(), compare=False, repr=False)
    """The Env's state before each turn, if it offers that and `Episode.branches` asked for it. It is never stored."""

    @classmethod
    def of(cls, reason: Reason, extracted: str | None = None, detail: str = "") -> Self:
        """Make the verdict of a grader, which pays 1 for a right answer and 0 for any other."""
        return cls(reason, None if reason is Reason.GRADER_ERROR else float(reason is Reason.RIGHT), extracted, detail)

    @property
    def correct(self) -> bool | None:
        unknown = self.reward is None or self.reason in (Reason.GRADER_ERROR, Reason.SCORED)
        return None if unknown else self.reason is Reason.RIGHT

    @property
    def scores(self) -> dict[str, float]:
        """The unweighted score of each term of the reward, by its name."""
        return {key.removeprefix("reward/"): score for key, score in self.metrics.items() if key.startswith("reward/")}

    @property
    def stated_reason(self) -> Reason:
        """The reason from which accuracies and counts of right answers are made."""
        return Reason.SCORED if self.inferred else self.reason


TRACKED_ACCURACY = "grader/accuracy"
TRACKED_NO_ANSWER = "grader/no_answer"
"""The keys in `Verdict.metrics` of what the grader says when it is no part of the reward. No method reads them."""
NO_REWARD = ""
"""The key in `Verdict.failures` if no function failed, but none applied to the response."""
AGENT = "agent"
"""The key in `Verdict.failures` if the user's agent failed."""


@dataclass(frozen=True)
class TrainerState:
    """What a reward function gets as `trainer_state`. The names are those of transformers' `TrainerState`."""

    global_step: int = 0
    """The number of steps that came before, so 0 during the first."""
    max_steps: int = 1
    epoch: float = 0.0
    num_train_epochs: int = 1
    logging_steps: int = 1
    is_world_process_zero: bool = True


UNTRAINED = TrainerState()
"""The state outside a run."""
