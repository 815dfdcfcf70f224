"""The Env of a world: it passes the policy's turns to the episodes' processes, and their observations back."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stridewise.core.protocols import Attempt, Tokenizer
from stridewise.core.types import Group, Problem, Reason, Rollout, Tokens, Verdict, as_tokens
from stridewise.tasks.envs.question import QuestionEnv, opens_reasoning
from stridewise.tasks.envs.settings import EnvSettings
from stridewise.tasks.envs.sources import maker_of, task_of
from stridewise.tasks.envs.turns import Turns
from stridewise.tasks.envs.workers import EnvSpec, EnvWorkers, Failure
from stridewise.tasks.graders.markers import without_thinking
from stridewise.trainer.rollout import Episode
from stridewise.utils import console
from stridewise.utils.errors import RunError

WON = 1 - 1e-9
"""An episode is won if its rewards add up to 1."""
GIVE_UP = 16
"""After so many problems in a row with no judged episode, the world is broken and not just unlucky."""


@dataclass
class _Game:
    problem: Problem
    player: int
    turns: int = 0
    reward: float = 0.0


class MultiTurnEnv:
    def __init__(self, maker: EnvSpec, tokenizer: Tokenizer, settings: EnvSettings, system_prompt: str | None) -> None:
        self._tokenizer, self._turns = tokenizer, Turns(tokenizer, system_prompt)
        self.at_once, self._max_turns = settings.world_episodes, settings.max_turns
        self._players = EnvWorkers(maker, settings.world_seconds)
        self._games: dict[Episode, _Game] = {}
        self._warnings = console.Warnings()
        self._losses = 0
        """Among the episodes that were begun last."""
        self._lost_problems = 0

    def close(self) -> None:
        self._players.close()

    def begin(self, problems: Sequence[Problem], seeds: Sequence[int], count: int) -> list[list[Tokens | Verdict]]:
        players = iter(self._players.take(len(problems) * count))
        self._games = {(g, m): _Game(p, next(players)) for g, p in enumerate(problems) for m in range(count)}
        self._losses = 0
        games = self._games.items()
        seen = self._players.ask([(game.player, ["reset", task_of(game.problem), seeds[g]]) for (g, _), game in games])
        openings = [self._opening(game, text) for game, text in zip(self._games.values(), seen, strict=True)]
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
        """An episode of the world's expert for each problem, with the tokens that the policy's would have."""
        groups: list[Group] = []
        for start in range(0, len(problems), self.at_once):
            groups += self._demonstrate(problems[start : start + self.at_once], seeds[start : start + self.at_once])
        return groups

    def _demonstrate(self, problems: Sequence[Problem], seeds: Sequence[int]) -> list[Group]:
        latest = [opening for [opening] in self.begin(problems, seeds, 1)]
        parts: list[list[Tokens]] = [[] for _ in problems]  # the prompt, a turn, a reply, a turn and so on
        while going := [g for g, reply in enumerate(latest) if not isinstance(reply, Verdict)]:
            moves = []
            actions = self._players.ask([(self._games[g, 0].player, ["expert"]) for g in going])
            for g, action in zip(going, actions, strict=True):
                if isinstance(action, Failure):
                    latest[g] = self._lost(problems[g], f"the world's expert failed: {action.cause}")
                else:
                    parts[g] += [np.asarray(latest[g]), self._tokenizer.complete(action)[0]]
                    moves.append(((g, 0), parts[g][-1], action))
            for ((g, _), _, _), reply in zip(moves, self._step(moves), strict=True):
                latest[g] = reply
        return [_demonstrated(*each) for each in zip(problems, parts, latest, strict=True)]

    def _step(self, moves: Sequence[tuple[Episode, Tokens, str]]) -> list[Tokens | Verdict]:
        results = self._players.ask([(self._games[episode].player, ["step", action]) for episode, _, action in moves])
        replies: list[Tokens | Verdict] = []
        for (episode, turn, _), result in zip(moves, results, strict=True):
            game = self._games[episode]
            if isinstance(result, Failure):
                replies.append(self._lost(game.problem, f"the world failed in a step: {result.cause}"))
                continue
            observation, reward, done = result
            game.turns, game.reward = game.turns + 1, game.reward + reward
            if done or game.turns >= self._max_turns:
                reason = Reason.RIGHT if game.reward >= WON else Reason.WRONG
                replies.append(Verdict(reason, round(game.reward, 9), detail="" if done else "out of turns"))
                self._lost_problems = 0
            else:
                replies.append(self._turns.reply(turn, observation))
        return replies

    def _opening(self, game: _Game, observation: str | Failure) -> Tokens | Verdict:
        if isinstance(observation, Failure):
            return self._lost(game.problem, f"the world failed in a reset: {observation.cause}")
        prompt, context = self._turns.opening(observation), self._tokenizer.context
        if len(prompt) >= context:
            cause = f"its first observation makes {len(prompt):,} tokens, and the model's context is {context:,}"
            return self._lost(game.problem, cause)
        return prompt

    def _lost(self, problem: Problem, cause: str) -> Verdict:
        cause, kind = cause.rstrip("."), re.sub(r"\d+", "", cause)
        self._warnings.once(kind, f"{problem.id}: {cause}. Such episodes are counted and left out.")
        self._losses += 1
        if self._losses == len(self._games):
            self._lost_problems += len({g for g, _ in self._games})
            if self._lost_problems >= GIVE_UP:
                raise RunError(
                    f"No episode of the last {self._lost_problems} problems could be played. In {problem.id}, {cause}. "
                    "Mend that, and run the same command."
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
    """The Env of a job, whose sets of problems may be of either kind. A world starts when it is first needed."""

    settings: EnvSettings = field(default_factory=EnvSettings)
    _worlds: dict[EnvSpec, MultiTurnEnv] = field(default_factory=dict)

    def multi_turn_env(self, problem: Problem) -> MultiTurnEnv | None:
        if not (maker := maker_of(problem)):
            return None
        if maker not in self._worlds:
            self._worlds[maker] = MultiTurnEnv(maker, self.tokenizer, self.settings, self.system_prompt)
        return self._worlds[maker]

    def close(self) -> None:
        while self._worlds:
            self._worlds.popitem()[1].close()
