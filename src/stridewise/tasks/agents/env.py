"""An agent is an Env with a state. Its calls are the observations, and what it returns makes the verdict."""

import copy
import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import TYPE_CHECKING, Any

from stridewise.core.arrays import Tokens
from stridewise.core.env import Attempt, Env, Episode, Reply
from stridewise.core.problems import Problem
from stridewise.core.verdicts import Verdict
from stridewise.tasks.agents.conversation import Conversation
from stridewise.tasks.agents.episode import AgentEpisode
from stridewise.tasks.agents.loading import Endpoint, allow_open_files, load_agent
from stridewise.tasks.agents.outcomes import Ending, Unfinished
from stridewise.tasks.agents.running import RunningAgent
from stridewise.tasks.agents.settings import AgentSettings
from stridewise.tasks.agents.verdicts import AgentJudge
from stridewise.tasks.envs.question import QuestionEnv

if TYPE_CHECKING:
    from stridewise.tasks.agents.server import AgentServer

CLEAN_UP_SECONDS = 2.0
"""How long the end of a job waits for agents that are still running."""


class AgentEnv(Env):
    """The server starts with the first episode."""

    def __init__(self, settings: AgentSettings, questions: QuestionEnv, max_turns: int) -> None:
        assert settings.agent
        self._function = load_agent(settings.agent)
        self._settings = settings
        self._questions = questions
        self._max_turns = max_turns
        self._judge = AgentJudge(questions.reward_manager, settings.unfinished_reward)
        self._lock = threading.Lock()
        self._started_server: AgentServer | None = None
        self._episodes: dict[Episode, AgentEpisode] = {}
        self._running: set[RunningAgent] = set()

    def prompt(self, problem: Problem) -> Tokens:
        return self._questions.prompt(problem)

    def has_turns(self, problem: Problem) -> bool:
        return True

    def has_state(self, problem: Problem) -> bool:
        return True

    def at_once(self, problem: Problem) -> int:
        return self._settings.agent_episodes

    def call_start(self, turn: Tokens) -> int:
        start = self._questions.tokenizer.tool_format.call_start(turn)
        return start if start < len(turn) else 0

    def begin(self, episodes: Sequence[Episode]) -> Sequence[Future[Reply]]:
        allow_open_files(len(episodes) + len(self._episodes))
        server = self._server()
        replies = []
        for episode in episodes:
            under_way = self._new_episode(episode, server.base_url)
            self._episodes[episode] = under_way
            server.episodes[under_way.key] = under_way
            reply = _JudgedOnReading(partial(self._judge.verdict, episode.problem))
            server.soon(under_way.guarded, partial(under_way.begin, reply), reply)
            replies.append(reply)
        return replies

    def respond(self, attempts: Sequence[Attempt]) -> Sequence[Future[Reply]]:
        replies: dict[Attempt, _JudgedOnReading] = {}
        verdicts: dict[Attempt, Verdict] = {}

        def verdict_of(attempt: Attempt, _: Ending) -> Verdict:
            """Judge all the episodes of this turn that have ended by now."""
            if attempt not in verdicts:
                endings = {other: reply.ending for other, reply in replies.items() if other not in verdicts}
                verdicts.update(self._judge.verdicts({other: ending for other, ending in endings.items() if ending}))
            return verdicts[attempt]

        for attempt in attempts:
            under_way = self._episodes[attempt.episode]
            reply = _JudgedOnReading(partial(verdict_of, attempt))
            self._server().soon(under_way.guarded, partial(under_way.answer, attempt.turn, reply), reply)
            replies[attempt] = reply
        return list(replies.values())

    def cut_off(self, attempts: Sequence[Attempt]) -> Sequence[Verdict]:
        """The endpoint refuses a call that fills the context, so only a method's note to the policy leads here."""
        outcome = Unfinished("ran out of context")
        endings = {attempt: self._episodes[attempt.episode].ending(outcome) for attempt in attempts}
        return list(self._judge.verdicts(endings).values())

    def end(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            if under_way := self._episodes.pop(episode, None):
                server = self._server()
                server.episodes.pop(under_way.key, None)
                server.soon(under_way.end)

    def close(self) -> None:
        self.end(list(self._episodes))
        wait([agent.result for agent in list(self._running)], CLEAN_UP_SECONDS)
        for agent in list(self._running):
            agent.stop()
        if self._started_server:
            self._started_server.close()
            self._started_server = None

    def _server(self) -> "AgentServer":
        from stridewise.tasks.agents.server import AgentServer

        with self._lock:
            self._started_server = self._started_server or AgentServer()
            return self._started_server

    def _new_episode(self, episode: Episode, base_url: str) -> AgentEpisode:
        key = f"sk-{secrets.token_hex(20).upper()}"
        endpoint = Endpoint(base_url, key, seed=episode.seed % 2**32)
        agent = RunningAgent(partial(self._function, _record_of(episode.problem), endpoint))
        self._running.add(agent)
        agent.result.add_done_callback(lambda _: self._running.discard(agent))
        conversation = Conversation(self._questions.tokenizer, self._questions.system_prompt)
        return AgentEpisode(key, agent, conversation, self._max_turns, self._settings.agent_seconds)


class _JudgedOnReading(Future[Any]):
    """A future of an agent's next event, whose ending is judged by the thread that reads it.

    So reward functions run on the trainer's thread, as they do without an agent. Some need its signals.
    """

    def __init__(self, judge: Callable[[Ending], Verdict]) -> None:
        super().__init__()
        self._judge = judge

    @property
    def ending(self) -> Ending | None:
        """The episode's ending, if that has come."""
        event = super().result() if self.done() and not self.cancelled() else None
        return event if isinstance(event, Ending) else None

    def result(self, timeout: float | None = None) -> Reply:
        event = super().result(timeout)
        return self._judge(event) if isinstance(event, Ending) else event


def _record_of(problem: Problem) -> dict[str, Any]:
    """Return a copy of the record that the agent may change."""
    return copy.deepcopy(dict(problem.columns)) or {"question": problem.question, "answer": problem.answer}
