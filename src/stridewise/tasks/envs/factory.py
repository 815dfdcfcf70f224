"""TRL's `environment_factory`: an object with `reset(**record)`, methods that are tools, and perhaps `get_reward`.

The instances live in this process, since reward functions are given the objects themselves.

Unlike in TRL, the episodes of a group draw the same numbers from `random` and `numpy.random`, one turn's calls run in
the order in which they were written, and an episode fails if `reset` or a method returns an image. The reward of
`get_reward` has the weight 1 and the metric `reward/CLASS`. With no data, `eval_data="environment_factory"` evaluates
100 more problems.
"""

import copy
import inspect
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from stridewise.core.arrays import Tokens
from stridewise.core.env import Attempt, Episode
from stridewise.core.problems import Problem, TurnExtras
from stridewise.core.tool_format import Schema, ToolCall, ToolFormat
from stridewise.tasks.data.conversations import prompt_extras, with_tools
from stridewise.tasks.envs.factory_records import record_of
from stridewise.tasks.envs.failures import Failure, describe
from stridewise.tasks.envs.instances import as_reward, as_text, stated_win
from stridewise.tasks.envs.method_calls import RandomStream, call_all
from stridewise.tasks.envs.question import QuestionEnv
from stridewise.tasks.envs.settings import EnvSettings
from stridewise.tasks.envs.stateful import Outcome, StatefulEnv
from stridewise.tasks.envs.turns import Escaper
from stridewise.tasks.graders.manager import Completion
from stridewise.tasks.graders.reward_arguments import Earned
from stridewise.tasks.tools.env import ToolEnv
from stridewise.tasks.tools.results import Fault, Result
from stridewise.utils import console
from stridewise.utils.errors import InputError
from stridewise.utils.user_calls import TimedOut
from stridewise.utils.user_code import Spec, load_function


@dataclass(frozen=True, kw_only=True)
class _PromptsWithTools(QuestionEnv):
    schemas: Sequence[Schema]

    def _extras(self, problem: Problem) -> TurnExtras:
        return with_tools(prompt_extras(problem, None), self.schemas)


@dataclass
class _Lease:
    """An instance, while an episode has it."""

    instance: Any
    stream: RandomStream
    is_broken: bool = False


class FactoryEnv(StatefulEnv):
    """An episode ends with the first turn that calls no tool. Instances are reused, unless they have failed."""

    def __init__(self, spec: Spec, questions: ToolEnv, settings: EnvSettings, has_reward_functions: bool) -> None:
        super().__init__(questions, settings)
        self._factory = load_function(spec)
        self._toolbox = questions.toolbox
        self._escape = Escaper(questions.tokenizer)
        self._warnings = console.Warnings()
        self._leases: dict[Episode, _Lease] = {}

        [first] = call_all([(RandomStream(0), self._factory)], settings.world_seconds)
        if isinstance(first, BaseException):
            raise InputError(f"The environment_factory {spec} failed: {self._failure(first).cause}. Fix its code.")
        self._idle = [first]
        self._name = type(first).__name__
        members = [name for name, _ in inspect.getmembers(type(first), inspect.isfunction)]
        self._methods = [name for name in members if name not in ("reset", "get_reward") and not name.startswith("_")]
        self._gives_reward = "get_reward" in members
        self._offers_snapshots = {"_snapshot", "_restore"} <= set(members)
        self._refuse_faults(members, has_reward_functions)
        self._tool_names = [*self._toolbox.names, *self._methods]
        self._schemas = [*self._toolbox.schemas, *(self._toolbox.describe(getattr(first, m)) for m in self._methods)]
        self._prompts = _PromptsWithTools(
            questions.tokenizer, questions.reward_manager, questions.system_prompt, schemas=self._schemas
        )

    def _refuse_faults(self, members: Sequence[str], has_reward_functions: bool) -> None:
        if "reset" not in members:
            raise InputError(f"The environment {self._name} has no method 'reset'. Define reset(self, **record).")
        if shared := [name for name in self._methods if name in self._toolbox.names]:
            raise InputError(f"A tool and a method of {self._name} have the name {shared[0]}. Rename one.")
        if not (self._gives_reward or has_reward_functions or len(self._settings.environment_factory) > 1):
            raise InputError(
                f"Nothing rewards the episodes of {self._name}. Give it a method get_reward, or give --reward: a "
                "function that reads `environments`, or `grader` to compare the last turn with a gold answer."
            )

    def close(self) -> None:
        self._idle.clear()

    def end(self, episodes: Sequence[Episode]) -> None:
        super().end(episodes)
        for episode in episodes:
            lease = self._leases.pop(episode, None)
            if lease and not lease.is_broken:
                self._idle.append(lease.instance)

    def _call(self, calls: Mapping[Episode, Callable[[], Any]]) -> list[Any]:
        """Return each call's value or error."""
        work = [(self._leases[episode].stream, call) for episode, call in calls.items()]
        return call_all(work, self._settings.world_seconds)

    def _call_each(self, episodes: Sequence[Episode], work: Callable[[Episode, Any], Any]) -> list[Any]:
        """Return the value of the work on each episode and its instance, or a Failure."""
        values = self._call({episode: partial(work, episode, self._leases[episode].instance) for episode in episodes})
        return [
            self._broken(episode, value) if isinstance(value, BaseException) else value
            for episode, value in zip(episodes, values, strict=True)
        ]

    def _broken(self, episode: Episode, error: BaseException) -> Failure:
        self._leases[episode].is_broken = True
        return self._failure(error)

    def _failure(self, error: BaseException) -> Failure:
        if isinstance(error, TimedOut):
            return Failure(f"no answer within world_seconds={self._settings.world_seconds:g}")
        return Failure(describe(error))

    def _reset(self, episodes: Sequence[Episode]) -> list[tuple[Problem, Tokens] | Failure]:
        failures = {episode: failure for episode in episodes if (failure := self._lease(episode))}
        leased = [episode for episode in episodes if episode not in failures]
        observed = self._call_each(leased, lambda e, instance: instance.reset(**record_of(e.problem).arguments()))
        observations = dict(zip(leased, observed, strict=True)) | failures
        openings: dict[tuple[int, str], tuple[Problem, Tokens]] = {}

        def opening(problem: Problem, observation: Any) -> tuple[Problem, Tokens] | Failure:
            if isinstance(observation, Failure):
                return observation.during("a reset")
            try:
                text = "" if observation is None else _text_of(observation, "what reset returns")
                if (id(problem), text) not in openings:
                    record = record_of(problem)
                    prompt = self._prompts.prompt(record.posed(self._escape(text)))
                    openings[id(problem), text] = record.posed(text), prompt
            except (TypeError, InputError) as error:
                return Failure(str(error)).during("a reset")
            return openings[id(problem), text]

        return [opening(episode.problem, observations[episode]) for episode in episodes]

    def _lease(self, episode: Episode) -> Failure | None:
        """A constructor draws from a stream of its own, so a new instance plays an episode as a used one does."""
        if self._idle:
            instance = self._idle.pop()
        else:
            [instance] = call_all([(RandomStream(0), self._factory)], self._settings.world_seconds)
            if isinstance(instance, BaseException):
                return self._failure(instance)
        self._leases[episode] = _Lease(instance, RandomStream(episode.seed))
        return None

    def _states(self, episodes: Sequence[Episode]) -> list[Any]:
        states = self._call_each(episodes, lambda _, instance: pickle.dumps(instance._snapshot()))
        return [
            state if isinstance(state, Failure) else (state, self._leases[episode].stream.state)
            for episode, state in zip(episodes, states, strict=True)
        ]

    def _restore(self, states: Mapping[Episode, Any]) -> list[Failure | None]:
        results = self._call_each(list(states), lambda e, instance: instance._restore(pickle.loads(states[e][0])))
        for episode, (_, random_state) in states.items():
            self._leases[episode].stream.state = random_state
        return [result if isinstance(result, Failure) else None for result in results]

    def _act(self, attempts: Sequence[Attempt]) -> list[Outcome | Failure]:
        """The calls of a turn that was cut off do not count."""
        parsed = {
            a.episode: self._format(a.episode).parse(a.turn, self._is_thinking(a), self._schemas) for a in attempts
        }
        calls = {a.episode: [] if a.rollout.cut_off else parsed[a.episode][1] for a in attempts}
        results = self._results(calls)

        outcomes: list[Outcome | Failure] = []
        for attempt in attempts:
            episode = attempt.episode
            transcript = self._progress[episode].transcript
            answers = results[episode]
            if isinstance(answers, Failure):
                outcomes.append(answers)
            elif not answers:
                transcript.add("assistant", self._tokenizer.decode(attempt.turn))
                outcomes.append(Outcome(None))
            else:
                content, _ = parsed[episode]
                transcript.add_calls(content, calls[episode], answers)
                names = [call.name if call.name in self._tool_names else "unknown" for call in calls[episode]]
                texts = [answer.text for answer in answers]
                outcomes.append(Outcome(self._format(episode).encode_results(attempt.turn, names, texts)))
        return outcomes

    def _format(self, episode: Episode) -> ToolFormat:
        template_kwargs = prompt_extras(self._progress[episode].posed, None).template_kwargs
        return self._tokenizer.tool_format.with_kwargs(template_kwargs)

    def _results(self, calls: Mapping[Episode, Sequence[ToolCall]]) -> Mapping[Episode, list[Result] | Failure]:
        """Run the first call of every episode, then the second, and so on, so that each episode's are in order."""
        results: dict[Episode, list[Result]] = {episode: [] for episode in calls}
        failures: dict[Episode, Failure] = {}
        for place in range(max(map(len, calls.values()), default=0)):
            due = {e: turn[place] for e, turn in calls.items() if place < len(turn) and e not in failures}
            for episode, result in self._run(due).items():
                if isinstance(result, Failure):
                    failures[episode] = result.during(due[episode].name)
                else:
                    results[episode].append(result)
        return {**results, **failures}

    def _run(self, calls: Mapping[Episode, ToolCall]) -> dict[Episode, Result | Failure]:
        methods = {
            episode: partial(getattr(self._leases[episode].instance, call.name), **copy.deepcopy(call.arguments))
            for episode, call in calls.items()
            if call.name in self._methods
        }
        values = dict(zip(methods, self._call(methods), strict=True))
        results = {episode: self._result(episode, calls[episode].name, value) for episode, value in values.items()}

        running = {}
        for episode, call in calls.items():
            if call.name and call.name not in self._tool_names:
                results[episode] = Result.of_error(Fault.UNKNOWN, f"Tool {call.name} not found.")
            elif episode not in results:
                running[episode] = self._toolbox.run(call, self._format(episode).example)
        return results | {episode: self._toolbox.finished(calls[episode], run) for episode, run in running.items()}

    def _result(self, episode: Episode, method: str, value: Any) -> Result | Failure:
        """The model reads what it would under TRL. After a time-out or an exit, the instance's state is unknown."""
        if isinstance(value, Exception):
            told = f"{self._name}.{method} raised {describe(value).rstrip('.')}. The model is told, and it is counted."
            self._warnings.once(f"{method} {type(value).__name__}", told)
            return Result.of_error(Fault.EXCEPTIONS, as_text(str(value), "an error"))
        if isinstance(value, BaseException):
            return self._broken(episode, value)
        try:
            text = _text_of(value if _is_content(value) else str(value), "a result")
        except TypeError as error:
            return Failure(str(error))
        return Result(text, Result.of_value(value).content)

    def _scored(self, completions: Mapping[Episode, Completion], done: bool) -> list[Completion | Failure]:
        episodes = list(completions)
        rewards = [None] * len(episodes)
        if self._gives_reward:
            rewards = self._call_each(episodes, lambda _, instance: instance.get_reward())
        return [self._with_reward(e, completions[e], reward) for e, reward in zip(episodes, rewards, strict=True)]

    def _with_reward(self, episode: Episode, completion: Completion, reward: Any) -> Completion | Failure:
        if isinstance(reward, Failure):
            return reward.during("get_reward")
        instance = self._leases[episode].instance
        try:
            earned = Earned(self._name, None if reward is None else as_reward(reward), stated_win(instance))
        except Exception as error:
            return self._broken(episode, error).during("get_reward")
        return replace(completion, earned=earned, environment=instance)


def _is_content(value: Any) -> bool:
    """Say whether a value is a list of the parts of a message, such as `{"type": "text", "text": "..."}`."""
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(part, Mapping) and part.get("type") in ("text", "image") for part in value)


def _text_of(value: Any, what: str) -> str:
    if not _is_content(value):
        return as_text(value, what)
    if any(part["type"] == "image" for part in value):
        raise TypeError(f"{what} has an image, and only the record of a problem can have images")
    return "".join(as_text(part.get("text"), what) for part in value)
