"""The endpoint answers as OpenAI's does, refuses in its shape, and leaves nothing behind."""

import asyncio
import gc
import os
import socket
import sys
import threading
import time
from pathlib import Path

import openai
import pytest
import tooling
from agent_helpers import TOOLS, Policy, agent_env, ask, client, play, play_groups, post, problem, until, user

from stridewise.tasks.agents import loading, server
from stridewise.tasks.agents.episode import AgentEpisode
from stridewise.trainer.play import Sampling
from stridewise.trainer.rollout import roll_out
from stridewise.utils.errors import InputError

GO = {"messages": [user("Go.")]}
CALLS = tooling.call("echo", text="é") + "\n" + tooling.call("echo", text="b")


def test_a_stream_adds_up_to_the_same_response():
    seen = []

    def agent(row, endpoint):
        completions = client(endpoint).chat.completions
        seen.append(completions.create(model="any", tools=TOOLS, **GO))
        with completions.stream(model="any", tools=TOOLS, stream_options={"include_usage": True}, **GO) as stream:
            seen.append(stream.get_final_completion())
        return [model.id for model in client(endpoint).models.list()] == [endpoint.model]

    group, rollout = play(agent, [f"<think>\nHm.\n</think>\n\nWait.\n{CALLS}"])
    assert rollout.reward == 1
    for completion in seen:
        [choice] = completion.choices
        message = choice.message
        assert (choice.finish_reason, message.content, message.reasoning_content) == ("tool_calls", "Wait.", "Hm.")
        assert [call.function.arguments for call in message.tool_calls] == ['{"text": "é"}', '{"text": "b"}']
        usage = completion.usage
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(group.prompt), rollout.length / 2)
    assert len({call.id for completion in seen for call in completion.choices[0].message.tool_calls}) == 4


@pytest.mark.parametrize(
    ("turn", "parameters", "calls"),
    [
        (CALLS, {"parallel_tool_calls": False}, 1),
        (CALLS, {"tool_choice": "none"}, 0),
        (CALLS + " and", {"max_tokens": len(tooling.tokenizer().encode(CALLS))}, 0),
        ('<tool_call>\n{"name": "echo", \n</tool_call>', {}, 0),
        (tooling.call("echo", text="\ud83d"), {}, 0),
    ],
)
def test_what_is_no_call_comes_as_content(turn, parameters, calls):
    choices = []
    play(lambda _, endpoint: choices.append(ask(endpoint, **GO, tools=TOOLS, **parameters)) or 1, [turn])
    message = choices[0].message
    assert len(message.tool_calls or ()) == calls
    assert message.content == (None if calls else turn.removesuffix(" and"))


def test_sampling_settings_are_overridden_with_one_warning(capsys):
    tokenizer = tooling.tokenizer("qwen3")
    policy = Policy(tokenizer, ["Hello."])

    def agent(row, endpoint):
        return bool(ask(endpoint, **GO, temperature=0, top_p=0.5, presence_penalty=0, tool_choice="required"))

    with agent_env(agent, tokenizer) as env:
        roll_out([problem()], [0], policy, env, tokenizer, Sampling(3, 20, 0.7))
    [[request]] = policy.rounds
    assert (request.temperature, request.count) == (0.7, 3)
    [warning] = capsys.readouterr().err.splitlines()
    assert "set temperature, top_p, tool_choice." in warning


def test_bad_requests_get_errors_in_openais_shape_and_cost_no_episode():
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    broken_call = {"role": "assistant", "tool_calls": [{"function": {"name": "echo", "arguments": "{"}}]}
    cases = [
        ({"body": GO, "key": "wrong"}, 401, "invalid_api_key"),
        ({"body": GO, "route": "/responses"}, 404, "unknown_url"),
        ({"body": GO, "route": "/models"}, 405, "unknown_url"),
        ({"body": b'{"messages": ['}, 400, "invalid_json"),
        ({"body": b"\xff"}, 400, "invalid_json"),
        ({"body": []}, 400, "invalid_json"),
        ({"body": b" " * (server.MAX_REQUEST_BYTES + 1)}, 413, "request_too_large"),
        ({"body": {}}, 400, "missing_required_parameter"),
        ({"body": {"messages": "Go."}}, 400, "invalid_type"),
        ({"body": {"messages": [{"role": "judge"}]}}, 400, "invalid_value"),
        ({"body": {"messages": [user([image])]}}, 400, "unsupported_value"),
        ({"body": {"messages": [user("Go."), broken_call]}}, 400, "invalid_value"),
        ({"body": {"messages": [user("x" * 500)]}}, 400, "context_length_exceeded"),
        ({"body": GO | {"n": 2}}, 400, "unsupported_value"),
        ({"body": GO | {"response_format": {"type": "json_schema"}}}, 400, "unsupported_value"),
        ({"body": GO | {"logprobs": True}}, 400, "unsupported_parameter"),
        ({"body": GO | {"max_tokens": 0}}, 400, "invalid_value"),
        ({"body": GO | {"stop": [1]}}, 400, "invalid_value"),
        ({"body": GO | {"tools": [{"type": "web_search"}]}}, 400, "invalid_value"),
        ({"body": GO | {"chat_template_kwargs": {"unread": 1}}}, 400, "invalid_value"),
    ]
    answers = []
    finished = []
    tokenizer = tooling.tokenizer("qwen3", context=400)

    def agent(row, endpoint):
        if row["bad"]:
            answers.extend(post(endpoint, **request) for request, _, _ in cases)
        finished.append(endpoint)
        status, _ = post(endpoint, {"messages": [user("Half an emoji: \ud83d")]})
        return status == 200

    with agent_env(agent, tokenizer) as env:
        problems = [problem(bad=True), problem(bad=False)]
        groups = roll_out(problems, [0, 1], Policy(tokenizer, ["Hello."]), env, tokenizer, Sampling(1, 20, 1.0))
        with pytest.raises(openai.AuthenticationError, match="its episode is over"):
            ask(finished[0], **GO)
    assert [(status, answer["error"]["code"]) for status, answer in answers] == [case[1:] for case in cases]
    assert all(set(answer["error"]) == {"message", "type", "param", "code"} for _, answer in answers)
    assert [(group.rollouts[0].reward, group.rollouts[0].turns) for group in groups] == [(1, 1)] * 2
    assert finished[0].base_url.startswith("http://127.0.0.1:") and finished[0].api_key != finished[1].api_key


def test_a_call_that_is_tried_again_is_sampled_once(monkeypatch):
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 60)
    dropped = threading.Event()
    note_dropped = AgentEpisode.note_dropped
    monkeypatch.setattr(AgentEpisode, "note_dropped", lambda *given: (note_dropped(*given), dropped.set()))

    def agent(row, endpoint):
        with pytest.raises(openai.APITimeoutError):
            client(endpoint, timeout=0.3).chat.completions.create(model=endpoint.model, **GO)
        dropped.wait(30)
        return ask(endpoint, **GO).message.content == "First."

    _, rollout = play(agent, ["First.", "Second."], before_round=lambda: dropped.wait(30))
    assert (rollout.turns, rollout.reward) == (1, 1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_wait_for_the_model_counts_neither_for_the_client_nor_for_the_agent(monkeypatch, stream):
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.05)

    def agent(row, endpoint):
        response = client(endpoint, timeout=1).chat.completions.create(model=endpoint.model, stream=stream, **GO)
        return (next(iter(response)).choices[0].delta if stream else response.choices[0].message).content == "Hello."

    assert play(agent, before_round=lambda: time.sleep(1.2), agent_seconds=1)[1].reward == 1


def test_a_client_that_would_use_a_proxy_is_refused(monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with openai.OpenAI(api_key="unset"), pytest.raises(InputError, match="NO_PROXY before Python starts"):
        play(lambda row, endpoint: 1)


def test_a_proxy_is_bypassed(monkeypatch):
    monkeypatch.setattr(loading, "_has_openai_client", lambda: False)  # Other tests share one.

    def agent(row, endpoint):
        with openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, max_retries=0, timeout=5) as fresh:
            return bool(fresh.chat.completions.create(model=endpoint.model, **GO))

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "example.invalid")
        monkeypatch.setenv("NO_PROXY", "example.invalid")
        assert play(agent)[1].reward == 1
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert os.environ["NO_PROXY"] == "example.invalid,127.0.0.1"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(InputError, match="An agent needs the 'agents' extra"):
        play(lambda row, endpoint: 1)


def test_an_async_agent_with_a_blocking_client_is_refused(monkeypatch):
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.05)

    async def agent(row, endpoint):
        return bool(ask(endpoint, **GO))

    with pytest.raises(InputError, match="AsyncOpenAI"):
        play_groups(agent, ["Hello."], group_size=2)


def test_an_interrupt_ends_the_agents_which_clean_up():
    cleaned = []

    def agent(row, endpoint):
        try:
            return ask(endpoint, **GO).message.content
        finally:
            cleaned.append(endpoint)

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        play_groups(agent, ["Hello."], group_size=4, before_round=interrupt)
    until(lambda: len(cleaned) == 4)


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="open files are counted in /proc")
@pytest.mark.parametrize("is_async", [False, True])
def test_256_episodes_are_sampled_together_and_leave_nothing_behind(is_async):
    tokenizer = tooling.tokenizer()
    async_client = openai.AsyncOpenAI(api_key="unset")

    def plain_agent(row, endpoint):
        return post(endpoint, GO)[0] == 200

    async def async_agent(row, endpoint):
        await asyncio.sleep(0)
        episodes_client = async_client.with_options(base_url=endpoint.base_url, api_key=endpoint.api_key)
        return bool(await episodes_client.chat.completions.create(model=endpoint.model, **GO))

    def held():
        return threading.active_count(), len(list(Path("/proc/self/fd").iterdir()))

    policy = Policy(tokenizer, ["Hello."])
    with agent_env(async_agent if is_async else plain_agent, tokenizer) as env:
        roll_out([problem()], [0], policy, env, tokenizer, Sampling(1, 20, 1.0))
        threads, files = held()
        groups = roll_out([problem()] * 32, range(32), policy, env, tokenizer, Sampling(8, 20, 1.0))
        until(lambda: held()[0] <= threads and held()[1] <= files)
        until(lambda: gc.collect() >= 0 and sum(type(thing) is AgentEpisode for thing in gc.get_objects()) < 8)
    assert sum(request.count for request in policy.rounds[1]) == 256
    assert [rollout.reward for group in groups for rollout in group.rollouts] == [1] * 256
    assert not [thread for thread in threading.enumerate() if thread.name == "agent server"]
