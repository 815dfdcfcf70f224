"""A multi-turn environment passes the policy's turns to the episodes' processes, and their observations back."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stridewise.core.arrays import Tokens, as_tokens
from stridewise.core.env import Attempt, Env, Episode, Observation, Reply
from stridewise.core.problems import Problem
from stridewise.core.rollouts import Group, Rollout
from stridewise.core.verdicts import Reason, Verdict
from stridewise.tasks.envs.question import QuestionEnv, opens_reasoning
from stridewise.tasks.envs.settings import EnvSettings
from stridewise.tasks.envs.turns import Turns
from stridewise.tasks.envs.workers import EnvSpec, EnvWorkers, Failure
from stridewise.tasks.graders.markers import without_thinking
from stridewise.utils import console
from stridewise.utils.errors import RunError

WON = 1 - 1e-9
"""An episode is won if its rewards add up to 1."""
MAX_FAILED_PROBLEMS = 16
"""After this many problems in a row with no graded episode, the environment is broken and not just unlucky."""


@dataclass
class _EpisodeState:
    worker: int
    rewards: list[float] = field(default_factory=list)


class MultiTurnEnv(Env):
    def __init__(self, spec: EnvSpec, questions: QuestionEnv, settings: EnvSettings) -> None:
        self._questions = questions
        self._tokenizer = questions.tokenizer
        self._turns = Turns(questions.tokenizer, questions.system_prompt)
        self._settings = settings
        self._workers = EnvWorkers(spec, settings.world_seconds)
        self._states: dict[Episode, _EpisodeState] = {}
        self._warnings = console.Warnings()
        self._failed_episodes = 0
        """The number of failures among the episodes of the latest `begin`."""
        self._failed_problems = 0

    def close(self) -> None:
        self._workers.close()

    def prompt(self, problem: Problem) -> Tokens:
        return self._questions.prompt(problem)

    def has_turns(self, problem: Problem) -> bool:
        return True

    def has_state(self, problem: Problem) -> bool:
        return True

    def at_once(self, problem: Problem) -> int:
        return self._settings.world_episodes

    def begin(self, episodes: Sequence[Episode]) -> list[Reply]:
        workers = self._workers.take(len(episodes))
        self._states = {episode: _EpisodeState(worker) for episode, worker in zip(episodes, workers, strict=True)}
        self._failed_episodes = 0
        resets = [(s.worker, ["reset", e.problem.grading["task"], e.seed]) for e, s in self._states.items()]
        return list(map(self._opening, episodes, self._workers.ask(resets)))

    def respond(self, attempts: Sequence[Attempt]) -> list[Reply]:
        moves = []
        for attempt in attempts:
            start, _ = attempt.rollout.turn_spans[-1]
            thinking = opens_reasoning(self._tokenizer, attempt.rollout.context_at(attempt.prompt, start))
            action = without_thinking(self._tokenizer.decode(attempt.turn), thinking).strip()
            moves.append((attempt.episode, attempt.turn, action))
        return self._step(moves)

    def end(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            self._states.pop(episode, None)

    def demonstrate(self, problems: Sequence[Problem], seeds: Sequence[int]) -> list[Group]:
        """Return an episode of the environment's expert for each problem, tokenized as the policy's would be."""
        episodes = [Episode(problem, seed) for problem, seed in zip(problems, seeds, strict=True)]
        at_once = self._settings.world_episodes
        groups: list[Group] = []
        for start in range(0, len(episodes), at_once):
            groups += self._demonstrate(episodes[start : start + at_once])
        return groups

    def _demonstrate(self, episodes: Sequence[Episode]) -> list[Group]:
        latest = dict(zip(episodes, self.begin(episodes), strict=True))
        parts: dict[Episode, list[Tokens]] = {episode: [] for episode in episodes}  # a prompt, a turn, a reply...
        while going := {episode: reply for episode, reply in latest.items() if isinstance(reply, Observation)}:
            moves = []
            actions = self._workers.ask([(self._states[episode].worker, ["expert"]) for episode in going])
            for (episode, observation), action in zip(going.items(), actions, strict=True):
                if isinstance(action, Failure):
                    latest[episode] = self._failed(episode.problem, f"the environment's expert failed: {action.cause}")
                else:
                    turn, _ = self._tokenizer.complete(action)
                    parts[episode] += [observation.tokens, turn]
                    moves.append((episode, turn, action))
            for (episode, _, _), reply in zip(moves, self._step(moves), strict=True):
                latest[episode] = reply
        return [_demonstrated(episode.problem, parts[episode], latest[episode]) for episode in episodes]

    def _step(self, moves: Sequence[tuple[Episode, Tokens, str]]) -> list[Reply]:
        results = self._workers.ask([(self._states[episode].worker, ["step", action]) for episode, _, action in moves])
        replies: list[Reply] = []
        for (episode, turn, _), result in zip(moves, results, strict=True):
            if isinstance(result, Failure):
                replies.append(self._failed(episode.problem, f"the environment failed in a step: {result.cause}"))
                continue
            observation, reward, done = result
            rewards = self._states[episode].rewards
            rewards.append(reward)
            if done or len(rewards) >= self._settings.max_turns:
                reason = Reason.RIGHT if sum(rewards) >= WON else Reason.WRONG
                detail = "" if done else "out of turns"
                replies.append(Verdict(reason, round(sum(rewards), 9), detail=detail, turn_rewards=tuple(rewards)))
                self._failed_problems = 0
            else:
                replies.append(Observation(self._turns.reply(turn, observation)))
        return replies

    def _opening(self, episode: Episode, observation: str | Failure) -> Reply:
        if isinstance(observation, Failure):
            return self._failed(episode.problem, f"the environment failed in a reset: {observation.cause}")
        prompt, context = self._turns.opening(observation), self._tokenizer.context
        if len(prompt) >= context:
            cause = f"its first observation makes {len(prompt):,} tokens, and the model's context is {context:,}"
            return self._failed(episode.problem, cause)
        return Observation(prompt)

    def _failed(self, problem: Problem, cause: str) -> Verdict:
        cause, kind = cause.rstrip("."), re.sub(r"\d+", "", cause)
        self._warnings.once(kind, f"{problem.id}: {cause}. Such episodes are counted and left out.")
        self._failed_episodes += 1
        if self._failed_episodes == len(self._states):
            self._failed_problems += len({(episode.problem.id, episode.seed) for episode in self._states})
            if self._failed_problems >= MAX_FAILED_PROBLEMS:
                raise RunError(
                    f"No episode of the last {self._failed_problems} problems could be run. In {problem.id}, {cause}. "
                    "Fix that, and run the same command."
                )
        return Verdict.of(Reason.GRADER_ERROR, detail=cause)


def _demonstrated(problem: Problem, parts: Sequence[Tokens], verdict: Reply) -> Group:
    assert isinstance(verdict, Verdict)
    prompt, *rest = parts or [as_tokens([])]
    tokens = np.concatenate([as_tokens([]), *rest])
    mask = np.repeat(np.arange(len(rest)) % 2 == 0, as_tokens([len(part) for part in rest]))
    zeros = np.zeros(len(tokens), np.float32)
    return Group(problem, prompt, (Rollout(tokens, mask, zeros, zeros, verdict=verdict),))
