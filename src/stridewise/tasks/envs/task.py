"""The Env of a job, which passes each episode to the Env of its problem."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from stridewise.core.arrays import Tokens
from stridewise.core.env import Attempt, Env, Episode, Reply
from stridewise.core.problems import Problem
from stridewise.core.rollouts import Group
from stridewise.core.verdicts import Verdict
from stridewise.tasks.envs.factory import FactoryEnv
from stridewise.tasks.envs.factory_records import FactoryRecord
from stridewise.tasks.envs.multi_turn import MultiTurnEnv
from stridewise.tasks.envs.settings import EnvSettings
from stridewise.tasks.envs.sources import maker_of
from stridewise.tasks.envs.stateful import StatefulEnv
from stridewise.tasks.envs.workers import EnvSpec
from stridewise.tasks.tools.env import ToolEnv

Item = TypeVar("Item", Episode, Attempt)
Answer = TypeVar("Answer")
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
        self._environments: dict[EnvSpec | str, StatefulEnv] = {}
        """Each environment by its spec, or by the name of its factory."""

    def env_of(self, problem: Problem) -> Env:
        maker = maker_of(problem)
        if maker is None:
            return self._agent or self.questions
        key = maker.factory if isinstance(maker, FactoryRecord) else maker
        if key not in self._environments:
            self._environments[key] = self._opened(key, problem)
        return self._environments[key]

    def begin(self, episodes: Sequence[Episode]) -> Replies:
        return self._ask(episodes, lambda env, share: env.begin(share))

    def respond(self, attempts: Sequence[Attempt]) -> Replies:
        return self._ask(attempts, lambda env, share: env.respond(share))

    def cut_off(self, attempts: Sequence[Attempt]) -> Sequence[Verdict]:
        return self._ask(attempts, lambda env, share: env.cut_off(share))

    def end(self, episodes: Sequence[Episode]) -> None:
        for env, share in self._shares(episodes):
            env.end(share)

    def revised(self, group: Group) -> Group:
        return self.env_of(group.problem).revised(group)

    def prompt(self, problem: Problem) -> Tokens:
        return self.questions.prompt(problem)

    def has_turns(self, problem: Problem) -> bool:
        return self.env_of(problem).has_turns(problem)

    def has_state(self, problem: Problem) -> bool:
        return self.env_of(problem).has_state(problem)

    def at_once(self, problem: Problem) -> int | None:
        return self.env_of(problem).at_once(problem)

    def call_start(self, turn: Tokens) -> int:
        if self._settings.environment_factory:
            return self.tokenizer.tool_format.call_start(turn)
        return (self._agent or self.questions).call_start(turn)

    def close(self) -> None:
        while self._environments:
            _, environment = self._environments.popitem()
            environment.close()

    def _opened(self, key: EnvSpec | str, problem: Problem) -> StatefulEnv:
        if isinstance(key, EnvSpec):
            return MultiTurnEnv(key, self.questions, self._settings)
        has_functions = self.reward_manager.of(problem).has_functions
        return FactoryEnv(self._settings.environment_factory[key], self.questions, self._settings, has_functions)

    def _ask(self, items: Sequence[Item], call: Callable[[Env, Sequence[Item]], Sequence[Answer]]) -> list[Answer]:
        replies: dict[Item, Answer] = {}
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
