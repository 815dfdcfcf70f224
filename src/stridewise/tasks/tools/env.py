"""A question with tools is an environment with no state: all that it needs is in the episode's tokens."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from stridewise.core.arrays import Tokens
from stridewise.core.env import Attempt, Observation, Reply
from stridewise.core.problems import Problem, TurnExtras
from stridewise.core.tool_format import ToolCall, ToolFormat, tool_name
from stridewise.core.verdicts import Verdict
from stridewise.tasks.data.conversations import prompt_extras, with_tools
from stridewise.tasks.envs.question import QuestionEnv, opens_reasoning
from stridewise.tasks.graders.manager import Completion
from stridewise.tasks.tools.results import Content, call_metrics, fault_counts
from stridewise.tasks.tools.toolbox import Toolbox
from stridewise.utils.console import Warnings


@dataclass(frozen=True, eq=False)
class Turn:
    """One turn of the policy, with the reply that followed it, if any."""

    tokens: Tokens
    thinking: bool
    """Whether the turn began inside an open `<think>`."""
    content: str
    calls: Sequence[ToolCall]
    reply: Tokens
    form: ToolFormat


@dataclass(frozen=True, kw_only=True)
class ToolEnv(QuestionEnv):
    """With an empty toolbox, a response is one turn, and a record's tools are only shown."""

    toolbox: Toolbox
    tools_column: str | None = None
    _warnings: Warnings = field(default_factory=Warnings)

    def close(self) -> None:
        self.toolbox.close()

    def has_turns(self, problem: Problem) -> bool:
        return bool(self.toolbox.names)

    def call_start(self, turn: Tokens) -> int:
        return self.tokenizer.tool_format.call_start(turn) if self.toolbox.names else super().call_start(turn)

    def respond(self, attempts: Sequence[Attempt]) -> Sequence[Reply | Future[Reply]]:
        if not self.toolbox.names:
            return super().respond(attempts)
        episodes = [list(self._turns(attempt)) for attempt in attempts]
        replies = {place: self._reply(turns) for place, turns in enumerate(episodes) if self._goes_on(turns)}
        ended = [place for place in range(len(attempts)) if place not in replies]
        verdicts = dict(zip(ended, self._verdicts([(attempts[p], episodes[p]) for p in ended]), strict=True))
        return [replies[place] if place in replies else verdicts[place] for place in range(len(attempts))]

    def _extras(self, problem: Problem) -> TurnExtras:
        extras = prompt_extras(problem, self.tools_column)
        for name in map(tool_name, extras.tools) if self.toolbox.names else ():
            if name not in self.toolbox.names:
                fault = f"{problem.id} lists the tool {name}, which no --tool gives. A call of it gets an error."
                self._warnings.once("no function", fault)
        return with_tools(extras, self.toolbox.schemas)

    def _turns(self, attempt: Attempt) -> Iterator[Turn]:
        """The calls of a turn that was cut off do not count."""
        rollout = attempt.rollout
        extras = self._extras(attempt.problem)
        form = self.tokenizer.tool_format.with_kwargs(extras.template_kwargs)
        before = rollout.context_at(attempt.prompt, rollout.revealed)
        prefill = attempt.problem.prefill + self.tokenizer.decode(rollout.tokens[: rollout.revealed])
        for (start, stop), (following, _) in pairwise([*rollout.turn_spans, (len(rollout.tokens), 0)]):
            tokens, reply = rollout.tokens[start:stop], rollout.tokens[stop:following]
            thinking = opens_reasoning(self.tokenizer, before, prefill)
            content, calls = form.parse(tokens, thinking, extras.tools)
            yield Turn(tokens, thinking, content, [] if rollout.cut_off and not len(reply) else calls, reply, form)
            before = reply
            prefill = ""

    def _goes_on(self, turns: Sequence[Turn]) -> bool:
        earlier = sum(len(turn.calls) for turn in turns[:-1])
        return bool(turns[-1].calls) and earlier <= self.toolbox.settings.max_tool_calls

    def _reply(self, turns: Sequence[Turn]) -> Reply | Future[Reply]:
        last = turns[-1]
        calls_so_far = sum(len(turn.calls) for turn in turns[:-1])
        results = self.toolbox.start(last.calls, calls_so_far, last.form.example)
        return _when_done(results, lambda texts: last.form.encode_results(last.tokens, self._names(last), texts))

    def _names(self, turn: Turn) -> list[str]:
        """Some templates repeat a tool's name beside its result, and a name that the model made up may be any text."""
        return [call.name if call.name in self.toolbox.names else "unknown" for call in turn.calls]

    def _verdicts(self, ended: Sequence[tuple[Attempt, Sequence[Turn]]]) -> list[Verdict]:
        """A grader reads the last turn alone, so neither a call nor a result can pass for the answer."""
        completions, metrics = [], []
        for attempt, turns in ended:
            rollout, last = attempt.rollout, turns[-1]
            messages = list(self._as_messages(turns, lambda _, text: text))
            completions.append(
                Completion(
                    attempt.problem,
                    "" if last.calls else self.tokenizer.decode(last.tokens),
                    rollout.cut_off,
                    last.thinking,
                    rollout.tokens,
                    attempt.episode.trainer_state,
                    episode_text=rollout.text,
                    messages=messages,
                    trl_messages=list(self._as_messages(turns, self.toolbox.contents.of)),
                )
            )
            metrics.append(self._metrics(turns, [m["content"] for m in messages if m["role"] == "tool"]))
        verdicts = self.reward_manager.judge(completions)
        return [replace(v, metrics={**v.metrics, **counts}) for v, counts in zip(verdicts, metrics, strict=True)]

    def _as_messages(
        self, turns: Sequence[Turn], content_of: Callable[[ToolCall, str], Content]
    ) -> Iterator[dict[str, Any]]:
        for turn in turns:
            if turn.calls:
                yield {"role": "assistant", "content": turn.content, "tool_calls": [c.as_json() for c in turn.calls]}
            else:
                yield {"role": "assistant", "content": self.tokenizer.decode(turn.tokens)}
            if turn.calls and len(turn.reply):
                results = turn.form.decode_results(turn.reply, self._names(turn))
                for call, result in zip(turn.calls, results, strict=True):
                    yield {"role": "tool", "name": call.name, "content": content_of(call, result)}

    def _metrics(self, turns: Sequence[Turn], results: Sequence[str]) -> dict[str, float]:
        faults = fault_counts(results)
        faults["over_limit"] += len(turns[-1].calls)
        return call_metrics(self.toolbox.names, [call.name for turn in turns for call in turn.calls], faults)


def _when_done(results: Sequence[str | Future[str]], encode: Callable[[list[str]], Tokens]) -> Reply | Future[Reply]:
    """Encode the results at once if they are all there, or else as soon as the last has come."""

    def encoded() -> Observation:
        return Observation(encode([result if isinstance(result, str) else result.result() for result in results]))

    running = [result for result in results if isinstance(result, Future)]
    if not running:
        return encoded()
    reply: Future[Reply] = Future()
    reply.set_running_or_notify_cancel()
    others = threading.Semaphore(len(running) - 1)

    def one_done(_: Future[str]) -> None:
        if not others.acquire(blocking=False):
            try:
                reply.set_result(encoded())
            except BaseException as error:  # A reply that never came would stall the step.
                reply.set_exception(error)

    for future in running:
        future.add_done_callback(one_done)
    return reply
