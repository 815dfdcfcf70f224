"""A multi-turn environment passes the policy's turns to the episodes' processes, and their observations back."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stridewise.core.arrays import Tokens, as_tokens
from stridewise.core.problems import Problem
from stridewise.core.protocols import Attempt, Tokenizer
from stridewise.core.rollouts import Episode, Group, Rollout
from stridewise.core.verdicts import Reason, Verdict
from stridewise.tasks.envs.question import QuestionEnv, opens_reasoning
from stridewise.tasks.envs.settings import EnvSettings
from stridewise.tasks.envs.sources import maker_of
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
    problem: Problem
    worker: int
    turns: int = 0
    reward: float = 0.0


class MultiTurnEnv:
    def __init__(self, spec: EnvSpec, tokenizer: Tokenizer, settings: EnvSettings, system_prompt: str | None) -> None:
        self._tokenizer, self._turns = tokenizer, Turns(tokenizer, system_prompt)
        self.at_once, self._max_turns = settings.world_episodes, settings.max_turns
        self._workers = EnvWorkers(spec, settings.world_seconds)
        self._states: dict[Episode, _EpisodeState] = {}
        self._warnings = console.Warnings()
        self._failed_episodes = 0
        """The number of failures among the episodes of the latest `begin`."""
        self._failed_problems = 0

    def close(self) -> None:
        self._workers.close()

    def begin(self, problems: Sequence[Problem], seeds: Sequence[int], count: int) -> list[list[Tokens | Verdict]]:
        workers = iter(self._workers.take(len(problems) * count))
        self._states = {(g, m): _EpisodeState(p, next(workers)) for g, p in enumerate(problems) for m in range(count)}
        self._failed_episodes = 0
        resets = [(s.worker, ["reset", s.problem.grading["task"], seeds[g]]) for (g, _), s in self._states.items()]
        openings = list(map(self._opening, self._states.values(), self._workers.ask(resets)))
        return [openings[g * count : (g + 1) * count] for g in range(len(problems))]

    def respond(self, attempts: Sequence[Attempt]) -> list[Tokens | Verdict]:
        moves = []
        for attempt in attempts:
            tokens, given = attempt.rollout.tokens, np.flatnonzero(~attempt.rollout.mask)
            start = given[-1] + 1 if len(given) else 0
            thinking = opens_reasoning(self._tokenizer, tokens[:start] if start else attempt.prompt)
            turn = tokens[start:]
            moves.append((attempt.episode, turn, without_thinking(self._tokenizer.decode(turn), thinking).strip()))
        return self._step(moves)

    def demonstrate(self, problems: Sequence[Problem], seeds: Sequence[int]) -> list[Group]:
        """Return an episode of the environment's expert for each problem, tokenized as the policy's would be."""
        groups: list[Group] = []
        for start in range(0, len(problems), self.at_once):
            groups += self._demonstrate(problems[start : start + self.at_once], seeds[start : start + self.at_once])
        return groups

    def _demonstrate(self, problems: Sequence[Problem], seeds: Sequence[int]) -> list[Group]:
        latest = [opening for [opening] in self.begin(problems, seeds, 1)]
        parts: list[list[Tokens]] = [[] for _ in problems]  # each is a prompt, a turn, a reply, a turn and so on
        while going := [g for g, reply in enumerate(latest) if not isinstance(reply, Verdict)]:
            moves = []
            actions = self._workers.ask([(self._states[g, 0].worker, ["expert"]) for g in going])
            for g, action in zip(going, actions, strict=True):
                if isinstance(action, Failure):
                    latest[g] = self._failed(problems[g], f"the environment's expert failed: {action.cause}")
                else:
                    parts[g] += [np.asarray(latest[g]), self._tokenizer.complete(action)[0]]
                    moves.append(((g, 0), parts[g][-1], action))
            for ((g, _), _, _), reply in zip(moves, self._step(moves), strict=True):
                latest[g] = reply
        return [_demonstrated(*each) for each in zip(problems, parts, latest, strict=True)]

    def _step(self, moves: Sequence[tuple[Episode, Tokens, str]]) -> list[Tokens | Verdict]:
        results = self._workers.ask([(self._states[episode].worker, ["step", action]) for episode, _, action in moves])
        replies: list[Tokens | Verdict] = []
        for (episode, turn, _), result in zip(moves, results, strict=True):
            state = self._states[episode]
            if isinstance(result, Failure):
                replies.append(self._failed(state.problem, f"the environment failed in a step: {result.cause}"))
                continue
            observation, reward, done = result
            state.turns, state.reward = state.turns + 1, state.reward + reward
            if done or state.turns >= self._max_turns:
                reason = Reason.RIGHT if state.reward >= WON else Reason.WRONG
                replies.append(Verdict(reason, round(state.reward, 9), detail="" if done else "out of turns"))
                self._failed_problems = 0
            else:
                replies.append(self._turns.reply(turn, observation))
        return replies

    def _opening(self, state: _EpisodeState, observation: str | Failure) -> Tokens | Verdict:
        if isinstance(observation, Failure):
            return self._failed(state.problem, f"the environment failed in a reset: {observation.cause}")
        prompt, context = self._turns.opening(observation), self._tokenizer.context
        if len(prompt) >= context:
            cause = f"its first observation makes {len(prompt):,} tokens, and the model's context is {context:,}"
            return self._failed(state.problem, cause)
        return prompt

    def _failed(self, problem: Problem, cause: str) -> Verdict:
        cause, kind = cause.rstrip("."), re.sub(r"\d+", "", cause)
        self._warnings.once(kind, f"{problem.id}: {cause}. Such episodes are counted and left out.")
        self._failed_episodes += 1
        if self._failed_episodes == len(self._states):
            self._failed_problems += len({g for g, _ in self._states})
            if self._failed_problems >= MAX_FAILED_PROBLEMS:
                raise RunError(
                    f"No episode of the last {self._failed_problems} problems could be run. In {problem.id}, {cause}. "
                    "Fix that, and run the same command."
                )
        return Verdict.of(Reason.GRADER_ERROR, detail=cause)


def _demonstrated(problem: Problem, parts: Sequence[Tokens], verdict: Tokens | Verdict) -> Group:
    assert isinstance(verdict, Verdict)
    prompt, *rest = parts or [as_tokens([])]
    tokens = np.concatenate([as_tokens([]), *rest])
    mask = np.repeat(np.arange(len(rest)) % 2 == 0, as_tokens([len(part) for part in rest]))
    zeros = np.zeros(len(tokens), np.float32)
    return Group(problem, prompt, (Rollout(tokens, mask, zeros, zeros, verdict=verdict),))


@dataclass(frozen=True)
class TaskEnv(QuestionEnv):
    """Serves a job's questions and its multi-turn problems. An environment starts when it is first needed."""

    settings: EnvSettings = field(default_factory=EnvSettings)
    _envs: dict[EnvSpec, MultiTurnEnv] = field(default_factory=dict)

    def has_turns(self, problem: Problem) -> bool:
        return maker_of(problem) is not None

    def multi_turn_env(self, problem: Problem) -> MultiTurnEnv | None:
        if not (spec := maker_of(problem)):
            return None
        if spec not in self._envs:
            self._envs[spec] = MultiTurnEnv(spec, self.tokenizer, self.settings, self.system_prompt)
        return self._envs[spec]

    def close(self) -> None:
        while self._envs:
            self._envs.popitem()[1].close()
