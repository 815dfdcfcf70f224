"""Agents' episodes with a scripted policy, through the real endpoint."""

import json
import os
import time
import urllib.error
import urllib.request
from contextlib import closing, contextmanager
from functools import cache

import numpy as np
import tooling

from stridewise.core.problems import Message, Problem
from stridewise.core.samples import Sample
from stridewise.tasks.agents.env import AgentEnv
from stridewise.tasks.agents.settings import AgentSettings
from stridewise.tasks.envs.question import QuestionEnv
from stridewise.tasks.graders.manager import RewardManager
from stridewise.tasks.graders.settings import GradingSettings
from stridewise.trainer.play import Sampling
from stridewise.trainer.rollout import roll_out
from stridewise.utils.user_code import ScriptObject

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"  # Or else openai-agents sends its traces to OpenAI.

PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "echo", "description": "Repeat.", "parameters": PARAMETERS}}]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def user(text):
    return {"role": "user", "content": text}


def problem(answer="42", **columns):
    return Problem("a test", (Message("user", "What is 6 * 7?"),), answer, columns=columns or {"question": "?"})


@cache
def _shared_client():
    import openai

    return openai.OpenAI(api_key="unset", max_retries=0)


def client(endpoint, **options):
    return _shared_client().with_options(base_url=endpoint.base_url, api_key=endpoint.api_key, **options)


def ask(endpoint, messages, **parameters):
    """Return the first choice that the real client gets."""
    return client(endpoint).chat.completions.create(model=endpoint.model, messages=messages, **parameters).choices[0]


def post(endpoint, body, key=None, route="/chat/completions"):
    """Return the status and the JSON of a request with any body."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Authorization": f"Bearer {key or endpoint.api_key}"}
    try:
        response = urllib.request.urlopen(urllib.request.Request(endpoint.base_url + route, data, headers))
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)


class Policy:
    """A sampler that says these things, one a round, and then repeats the last. It obeys the limits of a turn."""

    def __init__(self, tokenizer, turns, before_round=lambda: None):
        self._tokenizer = tokenizer
        self._turns = list(turns)
        self._before_round = before_round
        self.rounds = []

    def sample(self, requests):
        self._before_round()
        text = self._turns[min(len(self.rounds), len(self._turns) - 1)]
        self.rounds.append(requests)
        return [[self._sample(request, text)] * request.count for request in requests]

    def _sample(self, request, text):
        whole = self._tokenizer.complete(text)[0] if isinstance(text, str) else text
        stops = (end for end in range(1, len(whole)) if request.until and request.until(whole[:end]))
        whole = whole[: next(stops, None)]
        tokens = whole[: request.max_new_tokens]
        return Sample(tokens, np.zeros(len(tokens)), np.zeros(len(tokens)), len(tokens) < len(whole))


@contextmanager
def agent_env(agent, tokenizer, max_turns=20, reward=(), system_prompt=None, **settings):
    grading = GradingSettings(reward=[ScriptObject(function.__name__, function) for function in reward])
    settings = AgentSettings(agent=ScriptObject("agent", agent), **{"agent_seconds": 60} | settings)
    with RewardManager(grading) as reward_manager:
        questions = QuestionEnv(tokenizer, reward_manager, system_prompt)
        with closing(AgentEnv(settings, questions, max_turns)) as env:
            yield env


def play_groups(agent, turns, tokenizer=None, problems=None, group_size=1, before_round=lambda: None, **settings):
    tokenizer = tokenizer or tooling.tokenizer("qwen3")
    problems = problems or [problem()]
    policy = Policy(tokenizer, turns, before_round)
    with agent_env(agent, tokenizer, **settings) as env:
        return roll_out(problems, range(len(problems)), policy, env, tokenizer, Sampling(group_size, 2000, 1.0))


def play(agent, turns=("Hello.",), tokenizer=None, **settings):
    """Return the group and the rollout of one episode, which the agent must not fail."""
    [group] = play_groups(agent, turns, tokenizer, **settings)
    [rollout] = group.rollouts
    assert rollout.reward is not None, rollout.verdict.detail
    return group, rollout


def contexts(group, rollout):
    """Return the ids that the policy saw before each of its turns."""
    return [rollout.context_at(group.prompt, start).tolist() for start, _ in rollout.turn_spans]
