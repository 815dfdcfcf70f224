"""What all environments with a state share: their episodes' rewards, limits, snapshots, failures and verdicts.

Whether an episode is won is decided by the first of these that applies: `reward_threshold`, the grader beside a class
for TRL, the instance's attribute `won`, a reward function's `acc`, and the rewards of an environment that pays nothing
but a final 0 or 1. Snapshots are never stored, so a redirection and a resumed run still replay.
"""

import pickle
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stridewise.core.arrays import Tokens
from stridewise.core.env import Attempt, Env, Episode, Observation, Reply
from stridewise.core.problems import Problem
from stridewise.core.verdicts import Reason, Verdict
from stridewise.tasks.envs.failures import Failure, FailureWatch
from stridewise.tasks.envs.question import opens_reasoning
from stridewise.tasks.envs.settings import EnvSettings
from stridewise.tasks.envs.transcript import Transcript
from stridewise.tasks.graders.manager import Completion
from stridewise.tasks.tools.env import ToolEnv


@dataclass
class Progress:
    """All that an episode has come to, apart from the state of its instance."""

    posed: Problem
    """The problem as the policy first saw it, and as reward functions get it."""
    rewards: list[float] = field(default_factory=list)
    won: bool | None = None
    """What the environment says, if it does."""
    transcript: Transcript = field(default_factory=Transcript)


@dataclass(frozen=True)
class Outcome:
    """What one turn led to."""

    reply: Tokens | None
    """The tokens before the next turn, or None if the episode is over."""
    reward: float = 0.0


class StatefulEnv(Env):
    """A subclass keeps an instance of the user's class for each episode. Its calls take many episodes at once."""

    def __init__(self, questions: ToolEnv, settings: EnvSettings) -> None:
        self._questions = questions
        self._tokenizer = questions.tokenizer
        self._settings = settings
        self._progress: dict[Episode, Progress] = {}
        self._snapshots: dict[Episode, list[bytes]] = {}
        self._failures = FailureWatch()
        self._tool_names: Sequence[str] = questions.toolbox.names
        self._offers_snapshots = False

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _reset(self, episodes: Sequence[Episode]) -> Sequence[tuple[Problem, Tokens] | Failure]:
        """Give each episode an instance. Return the problem that it poses, and the prompt."""

    @abstractmethod
    def _act(self, attempts: Sequence[Attempt]) -> Sequence[Outcome | Failure]: ...

    @abstractmethod
    def _states(self, episodes: Sequence[Episode]) -> Sequence[Any]:
        """Return the snapshot of each episode's instance, or a Failure."""

    @abstractmethod
    def _restore(self, states: Mapping[Episode, Any]) -> Sequence[Failure | None]: ...

    @abstractmethod
    def _scored(self, completions: Mapping[Episode, Completion], done: bool) -> Sequence[Completion | Failure]:
        """Add what the environment itself makes of each episode. `done` says that they came to their own ends."""

    def prompt(self, problem: Problem) -> Tokens:
        return self._questions.prompt(problem)

    def has_turns(self, problem: Problem) -> bool:
        return True

    def has_state(self, problem: Problem) -> bool:
        return True

    def at_once(self, problem: Problem) -> int:
        return self._settings.world_episodes

    def begin(self, episodes: Sequence[Episode]) -> list[Reply]:
        """An episode with a snapshot is reset first, so that a snapshot need not hold what `reset` sets."""
        self._failures.begin(episodes)
        reached: dict[Episode, Tokens | Failure] = {}
        for episode, opening in zip(episodes, self._reset(episodes), strict=True):
            reached[episode] = opening if isinstance(opening, Failure) else self._opened(episode, *opening)
        reached |= self._restored([e for e, seen in reached.items() if e.snapshot and not isinstance(seen, Failure)])
        return list(self._replies(reached).values())

    def respond(self, attempts: Sequence[Attempt]) -> list[Reply]:
        return self._answer(attempts, self._act(attempts))

    def cut_off(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        verdicts = self._verdicts(attempts, unfinished="the context is full").values()
        return [replace(v, reason=Reason.CUT_OFF) if v.reason is Reason.WRONG else v for v in verdicts]

    def end(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            self._progress.pop(episode, None)
            self._snapshots.pop(episode, None)

    def _is_thinking(self, attempt: Attempt) -> bool:
        """Say whether the latest turn began inside an open `<think>`."""
        spans = attempt.rollout.turn_spans
        prefill = "" if spans[1:] else self._progress[attempt.episode].posed.prefill
        return opens_reasoning(self._tokenizer, attempt.rollout.context_at(attempt.prompt, spans[-1][0]), prefill)

    def _opened(self, episode: Episode, posed: Problem, prompt: Tokens) -> Tokens | Failure:
        context = self._tokenizer.context
        if len(prompt) >= context:
            return Failure(
                f"its first observation makes {len(prompt):,} tokens, and the model's context is {context:,}"
            )
        self._progress[episode] = Progress(replace(posed, own_grading=episode.problem.own_grading))
        return prompt

    def _answer(self, attempts: Sequence[Attempt], outcomes: Sequence[Outcome | Failure]) -> list[Reply]:
        reached: dict[Episode, Tokens | Failure] = {}
        done = []
        out_of_turns = []
        for attempt, outcome in zip(attempts, outcomes, strict=True):
            if isinstance(outcome, Failure):
                reached[attempt.episode] = outcome
                continue
            rewards = self._progress[attempt.episode].rewards
            rewards.append(outcome.reward)
            if outcome.reply is None:
                done.append(attempt)
            elif len(rewards) >= self._settings.max_turns:
                out_of_turns.append(attempt)
            else:
                reached[attempt.episode] = outcome.reply
        replies = self._replies(reached)
        replies.update(self._verdicts(done))
        replies.update(self._verdicts(out_of_turns, unfinished="out of turns"))
        return [replies[attempt.episode] for attempt in attempts]

    def _replies(self, reached: Mapping[Episode, Tokens | Failure]) -> dict[Episode, Reply]:
        """Take the snapshots that are wanted before the next turn, and count the failures."""
        reached = dict(reached)
        wanted = [e for e, seen in reached.items() if e.branches and not isinstance(seen, Failure)]
        if wanted and self._offers_snapshots:
            for episode, state in zip(wanted, self._states(wanted), strict=True):
                if isinstance(state, Failure):
                    reached[episode] = state.during("a snapshot")
                else:
                    progress = self._progress[episode]
                    kept = (state, reached[episode], progress.rewards, progress.won, progress.transcript)
                    self._snapshots.setdefault(episode, []).append(pickle.dumps(kept))
        return {
            episode: self._failures.failed(episode.problem, seen) if isinstance(seen, Failure) else Observation(seen)
            for episode, seen in reached.items()
        }

    def _restored(self, episodes: Sequence[Episode]) -> dict[Episode, Tokens | Failure]:
        states = {}
        reached: dict[Episode, Tokens | Failure] = {}
        for episode in episodes:
            assert episode.snapshot
            states[episode], reached[episode], *so_far = pickle.loads(episode.snapshot)
            self._progress[episode] = Progress(self._progress[episode].posed, *so_far)
        for episode, failure in zip(states, self._restore(states), strict=True):
            if failure:
                reached[episode] = failure.during("restoring a snapshot")
        return reached

    def _verdicts(self, attempts: Sequence[Attempt], unfinished: str = "") -> dict[Episode, Verdict]:
        """Judge episodes that end. `unfinished` says why, if they did not come to their own ends."""
        if not attempts:
            return {}
        completions = {attempt.episode: self._completion(attempt) for attempt in attempts}
        scored = dict(zip(completions, self._scored(completions, done=not unfinished), strict=True))
        sound = {episode: found for episode, found in scored.items() if isinstance(found, Completion)}
        judged = dict(zip(sound, self._questions.reward_manager.judge(list(sound.values())), strict=True))
        if judged:
            self._failures.succeeded()
        return {
            episode: self._failures.failed(episode.problem, found)
            if isinstance(found, Failure)
            else self._with_history(episode, judged[episode], unfinished)
            for episode, found in scored.items()
        }

    def _completion(self, attempt: Attempt) -> Completion:
        progress = self._progress[attempt.episode]
        return Completion(
            progress.posed,
            progress.transcript.last_text,
            attempt.rollout.cut_off,
            self._is_thinking(attempt),
            attempt.rollout.tokens,
            attempt.episode.trainer_state,
            episode_text=attempt.rollout.text,
            messages=progress.transcript.messages,
            trl_messages=progress.transcript.trl_messages,
        )

    def _with_history(self, episode: Episode, verdict: Verdict, unfinished: str) -> Verdict:
        """Whatever was paid for the episode as a whole counts for its last turn."""
        progress = self._progress[episode]
        turn_rewards = list(progress.rewards)
        if verdict.reward is not None:
            turn_rewards[-1] += round(verdict.reward - sum(turn_rewards), 9)
        return replace(
            verdict,
            detail=verdict.detail or unfinished,
            metrics={**verdict.metrics, **progress.transcript.metrics(self._tool_names)},
            turn_rewards=tuple(turn_rewards),
            snapshots=tuple(self._snapshots.get(episode, ())),
        )
