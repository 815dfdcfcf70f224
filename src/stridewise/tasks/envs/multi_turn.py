"""An environment with `reset` and `step`. Each episode's instance lives in a process of its own.

A turn that calls a tool counts toward `max_turns`. Reward functions get the first observation as `prompts`, the last
turn as `completions`, all turns as `completion_messages` and the argument of `reset` as `problem`. A class from a
script is pickled, so it must open its files and clients in `__init__`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from stridewise.core.arrays import Tokens, as_tokens
from stridewise.core.env import Attempt, Episode, Observation, Reply
from stridewise.core.problems import Message, Problem
from stridewise.core.rollouts import Group, Rollout
from stridewise.core.tool_format import ToolCall
from stridewise.core.verdicts import Verdict
from stridewise.tasks.envs.failures import Failure
from stridewise.tasks.envs.settings import EnvSettings
from stridewise.tasks.envs.stateful import Outcome, StatefulEnv
from stridewise.tasks.envs.turns import Turns
from stridewise.tasks.envs.wins import Wins
from stridewise.tasks.envs.workers import EnvSpec, EnvWorkers
from stridewise.tasks.graders.manager import Completion
from stridewise.tasks.graders.markers import without_thinking
from stridewise.tasks.graders.reward_arguments import Earned
from stridewise.tasks.tools.env import ToolEnv
from stridewise.utils import console


class MultiTurnEnv(StatefulEnv):
    """A turn that calls a tool gets the tool's result. Any other turn is an action."""

    def __init__(self, spec: EnvSpec, questions: ToolEnv, settings: EnvSettings) -> None:
        super().__init__(questions, settings)
        self._toolbox = questions.toolbox
        self._turns = Turns(questions.tokenizer, questions.system_prompt, self._toolbox.schemas)
        self._workers = EnvWorkers(spec, settings.world_seconds)
        self._worker_of: dict[Episode, int] = {}
        self._offers_snapshots = spec.offers_snapshots
        self._wins = Wins()
        self._at_once = settings.world_episodes
        if spec.has_sessions:
            self._open_sessions()

    def _open_sessions(self) -> None:
        wanted = self._settings.world_episodes
        try:
            self._at_once = self._workers.open_sessions(wanted)
        except BaseException:
            self.close()
            raise
        if self._at_once < wanted:
            console.warn(
                f"The server grants sessions for {self._at_once} of the {wanted} episodes that could run at once, "
                f"which is slower. Give its create_app max_concurrent_envs={wanted}, and its class "
                "SUPPORTS_CONCURRENT_SESSIONS = True."
            )

    def at_once(self, problem: Problem) -> int:
        return self._at_once

    def close(self) -> None:
        self._workers.close()

    def end(self, episodes: Sequence[Episode]) -> None:
        super().end(episodes)
        for episode in episodes:
            self._worker_of.pop(episode, None)

    def revised(self, group: Group) -> Group:
        return self._wins.revised(group) if self._judges_alone(group.problem) else group

    def demonstrate(self, problems: Sequence[Problem], seeds: Sequence[int]) -> list[Group]:
        """Return an episode of the environment's expert for each problem, tokenized as the policy's would be."""
        episodes = [Episode(problem, seed) for problem, seed in zip(problems, seeds, strict=True)]
        groups: list[Group] = []
        for start in range(0, len(episodes), self._at_once):
            batch = episodes[start : start + self._at_once]
            try:
                groups += self._demonstrate(batch)
            finally:
                self.end(batch)
        return [self.revised(group) for group in groups]

    def _ask(self, calls: Mapping[Episode, Sequence[Any]]) -> list[Any]:
        return self._workers.ask([(self._worker_of[episode], call) for episode, call in calls.items()])

    def _reset(self, episodes: Sequence[Episode]) -> list[tuple[Problem, Tokens] | Failure]:
        workers = self._workers.take(len(episodes), busy=set(self._worker_of.values()))
        self._worker_of.update(zip(episodes, workers, strict=True))
        observations = self._ask({e: ["reset", e.problem.grading["task"], e.seed] for e in episodes})
        return [
            seen.during("a reset")
            if isinstance(seen, Failure)
            else (_posed(e.problem, seen), self._turns.opening(seen))
            for e, seen in zip(episodes, observations, strict=True)
        ]

    def _states(self, episodes: Sequence[Episode]) -> list[Any]:
        return self._ask({episode: ["snapshot"] for episode in episodes})

    def _restore(self, states: Mapping[Episode, Any]) -> list[Failure | None]:
        return self._ask({episode: ["restore", state] for episode, state in states.items()})

    def _act(self, attempts: Sequence[Attempt]) -> list[Outcome | Failure]:
        actions = {}
        calling = {}
        for attempt in attempts:
            thinking = self._is_thinking(attempt)
            content, calls = self._calls_in(attempt.turn, thinking)
            if calls:
                calls_so_far = len(self._progress[attempt.episode].transcript.called)
                running = self._toolbox.start(calls, calls_so_far, self._tokenizer.tool_format.example)
                calling[attempt] = content, calls, running
            else:
                actions[attempt] = without_thinking(self._tokenizer.decode(attempt.turn), thinking).strip()

        outcomes = dict(zip(actions, self._step(actions), strict=True))
        for attempt, (content, calls, running) in calling.items():
            results = list(map(self._toolbox.finished, calls, running))
            self._progress[attempt.episode].transcript.add_calls(content, calls, results)
            names = [call.name if call.name in self._tool_names else "unknown" for call in calls]
            texts = [result.text for result in results]
            outcomes[attempt] = Outcome(self._tokenizer.tool_format.encode_results(attempt.turn, names, texts))
        return [outcomes[attempt] for attempt in attempts]

    def _calls_in(self, turn: Tokens, thinking: bool) -> tuple[str, Sequence[ToolCall]]:
        if not self._tool_names:
            return "", ()
        return self._tokenizer.tool_format.parse(turn, thinking, self._toolbox.schemas)

    def _step(self, actions: Mapping[Attempt, str]) -> list[Outcome | Failure]:
        results = self._ask({attempt.episode: ["step", action] for attempt, action in actions.items()})
        outcomes: list[Outcome | Failure] = []
        for attempt, result in zip(actions, results, strict=True):
            if isinstance(result, Failure):
                outcomes.append(result.during("a step"))
                continue
            observation, reward, done, won = result
            turn = attempt.turn
            progress = self._progress[attempt.episode]
            progress.won = won
            progress.transcript.add("assistant", self._tokenizer.decode(turn))
            progress.transcript.add("user", observation)
            outcomes.append(Outcome(None if done else self._turns.reply(turn, observation), reward))
        return outcomes

    def _scored(self, completions: Mapping[Episode, Completion], done: bool) -> list[Completion | Failure]:
        scored: list[Completion | Failure] = []
        for episode, completion in completions.items():
            progress = self._progress[episode]
            won = self._wins.judge(progress, done) if self._judges_alone(episode.problem) else progress.won
            scored.append(replace(completion, earned=Earned(Earned.OF_STEPS, round(sum(progress.rewards), 9), won)))
        return scored

    def _judges_alone(self, problem: Problem) -> bool:
        """Say whether no reward function or threshold has a part in deciding which episodes are won."""
        rewards = self._questions.reward_manager.of(problem)
        return not (rewards.has_functions or rewards.has_threshold)

    def _demonstrate(self, episodes: Sequence[Episode]) -> list[Group]:
        latest: dict[Episode, Reply] = dict(zip(episodes, self.begin(episodes), strict=True))
        nothing = as_tokens([])
        played = {episode: Attempt(episode, nothing, Rollout.unsampled(nothing)) for episode in episodes}
        while going := {episode: reply for episode, reply in latest.items() if isinstance(reply, Observation)}:
            actions = {}
            advice = self._ask({episode: ["expert"] for episode in going})
            for (episode, observation), action in zip(going.items(), advice, strict=True):
                if isinstance(action, Failure):
                    latest[episode] = self._failures.failed(episode.problem, action.during("its expert"))
                else:
                    played[episode] = self._extended(played[episode], observation.tokens, action)
                    actions[played[episode]] = action
            for attempt, reply in zip(actions, self._answer(list(actions), self._step(actions)), strict=True):
                latest[attempt.episode] = reply

        groups = []
        for episode, attempt in played.items():
            verdict = latest[episode]
            assert isinstance(verdict, Verdict)
            groups.append(Group(episode.problem, attempt.prompt, (replace(attempt.rollout, verdict=verdict),)))
        return groups

    def _extended(self, attempt: Attempt, observation: Tokens, action: str) -> Attempt:
        turn, _ = self._tokenizer.complete(action)
        said = Rollout.unsampled(turn)
        said = replace(said, mask=~said.mask)
        if not len(attempt.prompt):
            return Attempt(attempt.episode, observation, said)
        return replace(attempt, rollout=attempt.rollout.followed_by(Rollout.unsampled(observation)).followed_by(said))


def _posed(problem: Problem, observation: str) -> Problem:
    return replace(problem, messages=(Message("user", observation),), columns={"problem": problem.grading["task"]})
