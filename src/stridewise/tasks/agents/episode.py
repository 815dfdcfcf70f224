"""One episode of an agent, between the calls that its client makes and the turns that the trainer samples.

Calls take their turns one at a time, in the order in which they came. All changes run on the server's event loop.

A deterministic agent's run resumes exactly, with one limit: a call that comes over a second after its turn was answered
joins a later batch, which can change the rounding of its log-probs.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from stridewise.core.arrays import Tokens
from stridewise.core.env import Observation
from stridewise.core.verdicts import Reason
from stridewise.tasks.agents.chat_requests import ApiError, ChatRequest
from stridewise.tasks.agents.chat_responses import ChatResponse
from stridewise.tasks.agents.conversation import CONTEXT_EXCEEDED, Conversation, Prompt
from stridewise.tasks.agents.outcomes import Ending, Failed, Outcome, Returned, Unfinished, failure_of, outcome_of
from stridewise.tasks.agents.running import RunningAgent
from stridewise.utils.errors import InputError
from stridewise.utils.secrets import REDACTED

TOO_LARGE = "request_too_large"
_TOO_MANY_CALLS = "max_turns_exceeded"
_USED_UP = {
    _TOO_MANY_CALLS: "ran out of calls",
    CONTEXT_EXCEEDED: "ran out of context",
    TOO_LARGE: "ran out of context",
}
"""The refusals that a policy which goes on for too long brings about."""

Event = Observation | Ending
"""What the agent does next, as the trainer sees it."""


def episode_over() -> ApiError:
    return ApiError("The API key is wrong, or its episode is over.", "invalid_api_key", status=401)


@dataclass(eq=False)
class Call:
    body: bytes
    prompt: Prompt
    answer: "asyncio.Future[ChatResponse | ApiError]"


class AgentEpisode:
    def __init__(
        self, key: str, agent: RunningAgent, conversation: Conversation, max_calls: int, seconds: float
    ) -> None:
        self.key = key
        self.agent = agent
        self._conversation = conversation
        self._max_calls = max_calls
        self._seconds = seconds
        self._waiting: deque[Call] = deque()
        """The calls that have no answer yet. The first is the one that is being sampled."""
        self._dropped: list[Call] = []
        """The calls whose clients went away without their answers."""
        self._refusals: list[ApiError] = []
        """The refusals since the last call that was taken."""
        self._next_event: Future[Event] | None = None
        """Set while the trainer waits for the agent."""
        self._outcome: Outcome | None = None
        self._error: Exception | None = None
        """An error that stops the job."""
        self._timer: asyncio.TimerHandle | None = None
        self._times_holding_loop = 0

    def begin(self, event: Future[Event]) -> None:
        loop = asyncio.get_running_loop()

        def on_result(result: Future[Any]) -> None:
            with suppress(RuntimeError):  # The server has closed.
                loop.call_soon_threadsafe(self.guarded, lambda: self._agent_ended(result))

        self._await_agent(event)
        self.agent.result.add_done_callback(on_result)
        self.agent.start()

    def answer(self, turn: Tokens, event: Future[Event]) -> None:
        """Give a sampled turn to the call that it was sampled for."""
        call = self._waiting.popleft()
        response = self._conversation.answer(call.prompt, turn)
        if not call.answer.done():
            call.answer.set_result(response)
        self._times_holding_loop = 0
        self._await_agent(event)

    def end(self) -> None:
        """An agent that is still running gets errors for its calls, and its usual time to clean up."""
        self._conclude(Failed("was stopped"))
        if not self.agent.result.done():
            self._start_timer()

    def ending(self, outcome: Outcome) -> Ending:
        return Ending(outcome, tuple(self._conversation.responses), self._conversation.rows)

    def guarded(self, action: Callable[[], None], event: Future[Event] | None = None) -> None:
        """Do the action. If it raises, the trainer gets the error, and does not wait for ever."""
        try:
            action()
        except Exception as error:
            self._next_event = event or self._next_event
            self._stop_job(error)

    def take(self, body: bytes, request: ChatRequest) -> Call:
        """Accept a call, or raise ApiError. A client that lost its connection and tries again gets the same call."""
        if self._outcome:
            raise episode_over()
        if retried := next((call for call in self._dropped if call.body == body), None):
            self._dropped.remove(retried)
            return retried
        if len(self._conversation.responses) + len(self._waiting) >= self._max_calls:
            raise ApiError(f"The episode has made all its calls, since max_turns={self._max_calls}.", _TOO_MANY_CALLS)

        call = Call(body, self._conversation.prompt(request), asyncio.get_running_loop().create_future())
        self._waiting.append(call)
        self._refusals.clear()
        self._tell_trainer()
        return call

    def note_refusal(self, error: ApiError) -> None:
        """An agent that keeps on trying after a limit is not left to do so until its time is up."""
        self._refusals = [*self._refusals[-self._max_calls :], error]
        over_limit = sum(refusal.code == _TOO_MANY_CALLS for refusal in self._refusals)
        if over_limit > self._max_calls and not self._waiting:
            self._conclude(Unfinished(_USED_UP[_TOO_MANY_CALLS]))
            self.agent.stop()

    def note_dropped(self, call: Call) -> None:
        self._dropped.append(call)

    def note_waiting(self) -> None:
        """Notice an async agent that waits for a call without awaiting it. No other episode could then make one."""
        self._times_holding_loop = self._times_holding_loop + 1 if self.agent.holds_loop else 0
        if self._times_holding_loop == 3:
            self.agent.stop()
            self._stop_job(
                InputError(
                    "The agent is async and blocks its event loop while it waits for the model, so its episodes cannot "
                    "run together. Await an async client such as AsyncOpenAI, or define the agent with a plain def."
                )
            )

    def _await_agent(self, event: Future[Event]) -> None:
        self._next_event = event
        self._start_timer()
        self._tell_trainer()

    def _tell_trainer(self) -> None:
        """Hand over the next event, if the trainer waits and there is one. That stops the agent's time."""
        event = self._next_event
        if event is None or not (self._error or self._outcome or self._waiting):
            return
        self._next_event = None
        self._stop_timer()
        with suppress(InvalidStateError):  # The trainer has cancelled it.
            if self._error:
                event.set_exception(self._error)
            elif self._outcome:
                event.set_result(self.ending(self._outcome))
            else:
                event.set_result(self._conversation.observation(self._waiting[0].prompt))

    def _agent_ended(self, result: Future[Any]) -> None:
        self._stop_timer()
        if self._outcome:
            return
        responses = self._conversation.responses
        error = result.exception()
        outcome: Outcome = failure_of(error) if error else outcome_of(result.result(), len(responses))
        if not responses:
            outcome = self._without_turns(outcome, has_raised=bool(error))
        elif not error and _is_nothing(result.result()) and (responses[-1].calls or self._used_up):
            outcome = Unfinished(self._used_up or "was still calling tools when the agent gave up")
        elif error and self._used_up:
            outcome = Unfinished(self._used_up)
        self._conclude(outcome)

    def _without_turns(self, outcome: Outcome, has_raised: bool) -> Failed:
        """Say why the policy has had no turn."""
        if has_raised and isinstance(outcome, Failed):
            return outcome
        if self._refusals:
            return Failed(f"had its call refused: {self._refusals[-1]}")
        return Failed("made no call to its endpoint")

    @property
    def _used_up(self) -> str | None:
        """The limit that the agent's latest call ran into, if the policy has had a turn in which to cause that."""
        return _USED_UP.get(self._refusals[-1].code) if self._refusals and self._conversation.responses else None

    def _time_out(self) -> None:
        cause = f"neither called the model nor returned within agent_seconds={self._seconds:g}"
        if not self._conversation.responses:
            cause += ". If its episodes wait for each other, lower agent_episodes to the number that can run at once"
        self._conclude(Unfinished(self._used_up) if self._used_up else Failed(cause, Reason.TIME_OUT))
        self.agent.stop()

    def _stop_job(self, error: Exception) -> None:
        self._error = error
        self._conclude(Failed("was stopped"))

    def _conclude(self, outcome: Outcome) -> None:
        self._outcome = self._outcome or self._without_key(outcome)
        for call in self._waiting:
            if not call.answer.done():
                call.answer.set_result(episode_over())
        self._tell_trainer()

    def _without_key(self, outcome: Outcome) -> Outcome:
        def hidden(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: hidden(item) for name, item in value.items()}
            if isinstance(value, list):
                return [hidden(item) for item in value]
            return value.replace(self.key, REDACTED) if isinstance(value, str) else value

        if isinstance(outcome, Returned):
            return replace(outcome, answer=hidden(outcome.answer), logged=hidden(outcome.logged))
        return replace(outcome, cause=hidden(outcome.cause))

    def _start_timer(self) -> None:
        self._stop_timer()
        self._timer = asyncio.get_running_loop().call_later(self._seconds, self._time_out)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None


def _is_nothing(value: Any) -> bool:
    """Say whether an agent returned what a loop does that ends on a turn of calls, whose content is None."""
    return value is None or (isinstance(value, dict) and value.get("answer", "") is None and "reward" not in value)
