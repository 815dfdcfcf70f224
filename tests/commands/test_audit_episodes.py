"""Episodes of three turns, in which the first token of the second turn alone decides the reward."""

import json
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest
import tiny

import stridewise

WORLD = """
class Second:
    def problems(self, held_out):
        return [0, 1, 2]

    def reset(self, problem):
        self.actions = []
        return "say"

    def step(self, action):
        self.actions.append(action)
        done = len(self.actions) == 3
        return "now", float(done and self.actions[1] in ("0", "1", "2", "3")), done
"""


def credit_turn(number):
    def credit(group):
        return [(r.reward - 0.4) * (np.arange(len(r.tokens)) == np.flatnonzero(r.mask)[number]) for r in group]

    credit.__name__ = f"turn {number + 1}"
    return credit


def assert_ranks_the_second_turn_first(**task):
    methods = [credit_turn(number) for number in range(3)]
    found = stridewise.audit(
        methods=methods, max_new_tokens=1, limit=3, group_size=4, continuations=4, forecast=False, **task
    )
    first, second, third = (found.agreement[method.__name__].value for method in methods)
    assert (found.responses, found.steps) == (12, 36)
    assert second > 0.55 and max(first, third) < 0


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    turns = "{% for m in messages %}<s> {{ m.content }} </s> {% endfor %}"
    return tiny.save_model(tmp_path_factory.mktemp("chat"), template=turns + "{{ '<s>' if add_generation_prompt }}")


def test_the_turns_of_an_environment_are_ranked_by_replay(chat_model, tmp_path):
    (tmp_path / "world.py").write_text(WORLD)
    task = {"model": chat_model, "data": f"{tmp_path}/world.py:Second", "out": tmp_path / "audit"}
    assert_ranks_the_second_turn_first(**task)
    (tmp_path / "world.py").write_text(WORLD.replace('"now"', '"so and"'))
    with pytest.raises(stridewise.InputError, match="has changed"):
        stridewise.audit(**task, method="raft")


def trimming_agent(row, endpoint):
    """Each call begins a new context, and so a new row."""
    replies = []
    for word in ("say", "now", "so"):
        body = {"model": endpoint.model, "messages": [{"role": "user", "content": word}]}
        headers = {"Authorization": f"Bearer {endpoint.api_key}", "Content-Type": "application/json"}
        request = Request(f"{endpoint.base_url}/chat/completions", json.dumps(body).encode(), headers)
        with build_opener(ProxyHandler({})).open(request) as response:
            replies.append(json.load(response)["choices"][0]["message"]["content"] or "")
    return float(replies[1].strip() in ("0", "1", "2", "3"))


def test_an_agents_calls_are_ranked_and_its_saved_episodes_go_on(chat_model, tiny_data, tmp_path):
    task = {"model": chat_model, "data": tiny_data, "agent": trimming_agent, "out": tmp_path}
    assert_ranks_the_second_turn_first(**task)
    again = stridewise.audit(**task, method="vineppo,vineppo.continuations=2", forecast=True)
    assert again.agreement["vineppo,vineppo.continuations=2"].value > 0.2
    assert again.forecast["grpo"].value > 0
