"""The one protocol for whatever answers the policy: a grader, tools, an environment or an agent.

An observation is the tokens before the policy's next turn. It either extends the context or begins a new row, and may
limit that turn. An Env knows nothing of continuations: `trainer/retracing.py` brings it to the middle of an episode.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from stridewise.core.arrays import Tokens
from stridewise.core.problems import Problem
from stridewise.core.rollouts import Group, Rollout
from stridewise.core.verdicts import UNTRAINED, Reason, TrainerState, Verdict


@dataclass(frozen=True, eq=False)
class Episode:
    """One episode that is under way. The object is the same in every turn, so an Env may use it as a key."""

    problem: Problem
    seed: int
    """The seed of the environment's own random choices. The episodes of a group have the same."""
    trainer_state: TrainerState = UNTRAINED
    branches: bool = False
    """Whether a method may go on from the middle of this episode, so that snapshots are worth taking."""
    snapshot: bytes | None = None
    """One of `Verdict.snapshots`. The Env then restores it, and returns the observation of that moment again."""


@dataclass(frozen=True)
class TurnLimits:
    """What ends one turn sooner than the run's own limits would."""

    max_new_tokens: int | None = None
    stop: tuple[str, ...] = ()


NO_LIMITS = TurnLimits()


@dataclass(frozen=True, eq=False)
class Observation:
    """The tokens that come before the policy's next turn. An episode's first observation is its prompt."""

    tokens: Tokens
    new_row: bool = False
    """Whether the context is rewritten, so that the next turn sees these tokens and no others.

    If the problem has images, the tokens then hold the placeholders of all of them, as its prompt does.
    """
    limits: TurnLimits = NO_LIMITS

    def __post_init__(self) -> None:
        if not len(self.tokens):
            raise ValueError("An observation needs at least one token, from which the policy goes on.")


@dataclass(frozen=True, eq=False)
class Attempt:
    """An episode up to the end of the policy's latest turn."""

    episode: Episode
    prompt: Tokens
    rollout: Rollout

    @property
    def problem(self) -> Problem:
        return self.episode.problem

    @property
    def turn(self) -> Tokens:
        """The policy's latest turn."""
        start, stop = self.rollout.turn_spans[-1]
        return self.rollout.tokens[start:stop]


Reply = Observation | Verdict
"""An Env's answer to the beginning of an episode, or to a turn. A verdict ends the episode."""


class Env(Protocol):
    """An Env begins episodes, answers their turns and ends them. The defaults are those of a graded question.

    A reply may be a future, and the other episodes go on while it is not done.
    """

    def begin(self, episodes: Sequence[Episode]) -> Sequence[Reply | Future[Reply]]:
        """Return each episode's first observation, or the verdict of one that could not begin."""
        problems = {id(episode.problem): episode.problem for episode in episodes}
        prompts = {key: Observation(self.prompt(problem)) for key, problem in problems.items()}
        return [prompts[id(episode.problem)] for episode in episodes]

    def respond(self, attempts: Sequence[Attempt]) -> Sequence[Reply | Future[Reply]]:
        """Answer each attempt's latest turn."""

    def cut_off(self, attempts: Sequence[Attempt]) -> Sequence[Verdict]:
        """Judge episodes that end because the reply to their latest turn leaves no room in the context."""
        return [Verdict.of(Reason.CUT_OFF)] * len(attempts)

    def end(self, episodes: Sequence[Episode]) -> None:
        """Release what the episodes hold, whether or not they are over, or have begun."""
        return

    def revised(self, group: Group) -> Group:
        """Return a group that has ended, without the verdicts that episodes which ended later have put in doubt."""
        return group

    def prompt(self, problem: Problem) -> Tokens:
        """Return the problem's messages as a prompt. Where episodes have no state, that is their first observation."""

    def has_turns(self, problem: Problem) -> bool:
        """Say whether an episode of this problem may have more than one turn."""
        return False

    def has_state(self, problem: Problem) -> bool:
        """Say whether replies depend on more than the problem and the tokens so far.

        To go on from the middle of such an episode, the trainer begins a new one and repeats the recorded turns.
        """
        return False

    def at_once(self, problem: Problem) -> int | None:
        """Return the most episodes of this kind that should be under way together, or None for any number."""
        return None

    def call_start(self, turn: Tokens) -> int:
        """Return where the call of a tool begins, in a turn that got a reply."""
        return 0
