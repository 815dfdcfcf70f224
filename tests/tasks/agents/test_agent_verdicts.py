"""What an agent returns becomes a verdict. Its own failures are unjudged, and the policy's are not."""

import asyncio
import sys
import threading
import time
from contextlib import suppress

import numpy as np
import openai
import pytest
import tooling
from agent_helpers import TOOLS, Policy, agent_env, ask, contexts, play, play_groups, problem, until, user

from stridewise.core.verdicts import Reason
from stridewise.trainer.continuations import Prefix, continue_and_grade
from stridewise.trainer.play import Sampling
from stridewise.trainer.rollout import roll_out
from stridewise.utils.errors import InputError

GO = [user("Go.")]


def verdicts_of(groups):
    return [rollout.verdict for group in groups for rollout in group.rollouts]


def returning(row, endpoint):
    ask(endpoint, GO)
    ask(endpoint, GO)
    return row["value"]


def looping(row, endpoint):
    messages = list(GO)
    while True:
        messages += [ask(endpoint, messages).message, user("Again, " * 10)]


def test_what_an_agent_may_return():
    cases = [
        (0.25, 0.25, Reason.SCORED),
        (np.float32(-2), -2, Reason.SCORED),
        (True, 1, Reason.SCORED),
        ("It is \\boxed{42}.", 1, Reason.RIGHT),
        ("41", 0, Reason.WRONG),
        ("", 0, Reason.NO_ANSWER),
        ({"answer": 42}, 1, Reason.RIGHT),
        ({"reward": 0.5, "answer": "42"}, 0.5, Reason.SCORED),
        ({"reward": 0.5, "acc": True}, 0.5, Reason.RIGHT),
        ({"answer": "42", "turn_rewards": [-0.25, 0]}, 0.75, Reason.RIGHT),
        ({"turn_rewards": np.array([0.5, 0.5])}, 1, Reason.SCORED),
        ({"reward": 2, "turn_rewards": [0.5, 0]}, 2, Reason.SCORED),
    ]
    groups = play_groups(returning, ["Hello."], problems=[problem(value=value) for value, _, _ in cases])
    assert [(v.reward, v.stated_reason) for v in verdicts_of(groups)] == [case[1:] for case in cases]
    assert [group.rollouts[0].turn_rewards for group in groups[-3:]] == [[-0.25, 1], [0.5, 0.5], [0.5, 1.5]]
    assert groups[2].rollouts[0].correct


def test_what_is_no_result_is_unjudged():
    values = [None, float("nan"), [1], {"score": 1}, {"reward": "1"}, {"reward": 1, "turn_rewards": [1]}]
    problems = [*(problem(value=value) for value in values), problem(answer="", value="42")]
    for verdict in verdicts_of(play_groups(returning, ["Hello."], problems=problems)):
        assert verdict.reward is None and verdict.failures["agent"].startswith("the agent returned")


def test_reward_functions_get_the_answers_in_one_call_on_the_trainers_thread():
    calls = []

    def length(completions, **_):
        calls.append((completions, threading.current_thread()))
        return [len(text) for text in completions]

    problems = [problem(answer="", value=value) for value in ("abc", {"answer": "ab", "reward": 0.5}, 0.25)]
    groups = play_groups(returning, ["Hello."], problems=problems, reward=[length])
    assert calls == [(["abc", "ab", "Hello."], threading.current_thread())]
    assert [verdict.reward for verdict in verdicts_of(groups)] == [3, 2.5, 6.25]


def test_an_agent_that_raises_hangs_or_makes_no_call_costs_only_its_episode(capsys):
    stopped = []
    keys = []

    async def hang():
        try:
            await asyncio.sleep(3600)
        finally:
            stopped.append("async")

    def agent(row, endpoint):
        keys.append(endpoint.api_key)
        if row["does"] == "no call":
            return 1
        ask(endpoint, [user(f"My key is {endpoint.api_key}.")])
        if row["does"] == "raise":
            raise KeyError(endpoint.api_key)
        if row["does"] == "exit":
            sys.exit(3)
        try:
            while row["does"] == "hang":
                time.sleep(0.01)
        except BaseException:
            stopped.append("plain")
        return hang() if row["does"] == "await" else {"reward": 1, "key": endpoint.api_key}

    problems = [problem(does=does) for does in ("no call", "raise", "exit", "hang", "await", "well")]
    groups = play_groups(agent, ["Hello."], problems=problems, agent_seconds=1.5)
    verdicts = verdicts_of(groups)
    assert [verdict.reward for verdict in verdicts] == [None] * 5 + [1]
    assert [verdict.metrics["agent/failed"] for verdict in verdicts] == [1] * 5 + [0]
    causes = ["made no call", "raised KeyError at line", "raised SystemExit", "agent_seconds=1.5", "agent_seconds=1.5"]
    assert all(cause in verdict.detail for cause, verdict in zip(causes, verdicts, strict=False))
    until(lambda: sorted(stopped) == ["async", "plain"])
    prompts = [tooling.tokenizer("qwen3").decode(group.prompt) for group in groups]
    assert not any(key in f"{verdicts} {prompts} {capsys.readouterr()}" for key in keys)


def test_a_policy_that_runs_into_a_limit_keeps_its_penalty():
    def trying_for_ever(row, endpoint):
        while True:
            with suppress(openai.BadRequestError):
                ask(endpoint, GO)

    def giving_up(row, endpoint):
        return ask(endpoint, GO, tools=TOOLS).message.content

    small = tooling.tokenizer("qwen3", context=200)
    rollouts = [
        play(looping, max_turns=3)[1],
        play(looping, tokenizer=small, unfinished_reward=-1)[1],
        play(trying_for_ever, max_turns=2)[1],
        play(giving_up, [tooling.call("echo")])[1],
    ]
    assert [(r.reward, r.turns, r.correct) for r in rollouts] == [
        (0, 3, False),
        (-1, 2, False),
        (0, 2, False),
        (0, 1, False),
    ]
    assert all(rollout.verdict.metrics["agent/unfinished"] for rollout in rollouts)


def test_an_agent_may_handle_a_limit_itself_and_a_first_prompt_that_is_too_long_is_its_own_fault():
    def agent(row, endpoint):
        if row["does"] == "overflow":
            ask(endpoint, [user("x" * 300)])
        with suppress(openai.BadRequestError):
            looping(row, endpoint)
        ask(endpoint, GO)
        return {"trim": 0.5}[row["does"]]

    problems = [problem(does=does) for does in ("trim", "raise later", "overflow")]
    groups = play_groups(agent, ["Hello."], tooling.tokenizer("qwen3", context=200), problems)
    assert [verdict.reward for verdict in verdicts_of(groups)] == [0.5, None, None]


def test_a_reward_of_0_for_looping_is_refused_beside_rewards_below_0():
    def agent(row, endpoint):
        return looping(row, endpoint) if row["loops"] else -bool(ask(endpoint, GO))

    with pytest.raises(InputError, match="unfinished_reward=-1"):
        play_groups(agent, ["Hello."], problems=[problem(loops=False), problem(loops=True)], max_turns=3)


def test_an_episode_goes_on_from_its_middle_with_the_first_calls_answered_from_the_record():
    tokenizer = tooling.tokenizer("qwen3")
    seen = []
    changing = []

    def agent(row, endpoint):
        first = ask(endpoint, GO, tools=TOOLS, max_tokens=3)
        second = ask(endpoint, [user(f"Seed {endpoint.seed}{changing}.")], tools=TOOLS)
        seen.append((first, second))
        return ask(endpoint, [*GO, first.message, user(second.message.tool_calls[0].id)], tools=TOOLS).message.content

    sampling = Sampling(2, 200, 1.0)
    with agent_env(agent, tokenizer) as env:
        policy = Policy(tokenizer, ["Too long.", tooling.call("echo"), "41"])
        [group] = roll_out([problem()], [7], policy, env, tokenizer, sampling)
        rollout = group.rollouts[0]
        prefix = Prefix.of(group, rollout, rollout.turn_spans[2][0])
        policy = Policy(tokenizer, ["42"])
        [continuations] = continue_and_grade([prefix], [1], policy, env, tokenizer, sampling)
        changing.append("now")
        with pytest.raises(InputError, match=r"does not repeat itself.*after turn 1"):
            continue_and_grade([prefix], [1], policy, env, tokenizer, sampling)
    assert [rollout.reward, *(continuation.reward for continuation in continuations)] == [0, 1, 1]
    assert policy.rounds[0][0].prompt.tolist() == contexts(group, rollout)[2]
    assert seen == [seen[0]] * 4 and seen[0][0].finish_reason == "length"
