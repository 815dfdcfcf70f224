"""The Env of a job, which passes each episode to the Env of its problem."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from stridewise.core.arrays import Tokens
from stridewise.core.env import Attempt, Env, Episode, Reply
from stridewise.core.problems import Problem
from stridewise.tasks.envs.multi_turn import MultiTurnEnv
from stridewise.tasks.envs.settings import EnvSettings
from stridewise.tasks.envs.sources import maker_of
from stridewise.tasks.envs.workers import EnvSpec
from stridewise.tasks.tools.env import ToolEnv

Item = TypeVar("Item", Episode, Attempt)
Replies = Sequence[Reply | Future[Reply]]


class TaskEnv(Env):
    """An environment's processes start when its first problem needs them."""

    def __init__(self, questions: ToolEnv, settings: EnvSettings, agent: Env | None = None) -> None:
        """An agent, if there is one, takes the episodes of the problems that have no environment."""
        self.questions = questions
        self.tokenizer = questions.tokenizer
        self.reward_manager = questions.reward_manager
        self._settings = settings
        self._agent = agent
        self._environments: dict[EnvSpec, MultiTurnEnv] = {}

    def env_of(self, problem: Problem) -> Env:
        spec = maker_of(problem)
        if spec is None:
            return self._agent or self.questions
        if spec not in self._environments:
            self._environments[spec] = MultiTurnEnv(spec, self.questions, self._settings)
        return self._environments[spec]

    def begin(self, episodes: Sequence[Episode]) -> Replies:
        return self._ask(episodes, lambda env, share: env.begin(share))

    def respond(self, attempts: Sequence[Attempt]) -> Replies:
        return self._ask(attempts, lambda env, share: env.respond(share))

    def end(self, episodes: Sequence[Episode]) -> None:
        for env, share in self._shares(episodes):
            env.end(share)

    def prompt(self, problem: Problem) -> Tokens:
        return self.questions.prompt(problem)

    def has_turns(self, problem: Problem) -> bool:
        return self.env_of(problem).has_turns(problem)

    def has_state(self, problem: Problem) -> bool:
        return self.env_of(problem).has_state(problem)

    def at_once(self, problem: Problem) -> int | None:
        return self.env_of(problem).at_once(problem)

    def call_start(self, turn: Tokens) -> int:
        return (self._agent or self.questions).call_start(turn)

    def close(self) -> None:
        while self._environments:
            _, environment = self._environments.popitem()
            environment.close()

    def _ask(self, items: Sequence[Item], call: Callable[[Env, Sequence[Item]], Replies]) -> Replies:
        replies: dict[Item, Reply | Future[Reply]] = {}
        for env, share in self._shares(items):
            replies.update(zip(share, call(env, share), strict=True))
        return [replies[item] for item in items]

    def _shares(self, items: Sequence[Item]) -> list[tuple[Env, list[Item]]]:
        shares: dict[int, tuple[Env, list[Item]]] = {}
        for item in items:
            env = self.env_of(item.problem)
            _, share = shares.setdefault(id(env), (env, []))
            share.append(item)
        return list(shares.values())
