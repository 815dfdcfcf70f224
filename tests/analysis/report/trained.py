"""Real runs of tiny models, each with its page. They are fixtures that the tests of the report share."""

import json

import numpy as np
import pytest
import tiny
import tooling
from critics import PROMPTS, warmed_up

import stridewise
from stridewise.utils import files

TEMPLATE = "{% for m in messages %}<s> {{ m.content }} </s> {% endfor %}{% if add_generation_prompt %}<s>{% endif %}"
FAILURE = "<img src=x onerror=console.log(1)> was said"


def agent(row, endpoint):
    import httpx

    opening = [{"role": "user", "content": "now so and ? " * 5 + row["question"]}]
    history, rewards = [], []
    with httpx.Client(headers={"Authorization": f"Bearer {endpoint.api_key}"}, verify=False, trust_env=False) as client:
        for turn in range(4):
            call = {"model": endpoint.model, "messages": opening + history[-2:]}
            message = client.post(f"{endpoint.base_url}/chat/completions", json=call).json()["choices"][0]["message"]
            said = message["content"] or ""
            if turn == 1 and said.strip().startswith(("0", "say")):
                raise ValueError(FAILURE)
            rewards.append(0.25 * said.count("1") - 0.5 * said.count("2"))
            history += [{"role": "assistant", "content": said}, {"role": "user", "content": f"so {turn} ?"}]
    return {"reward": sum(rewards), "turn_rewards": rewards}


def rewards_to_go(group):
    advantages = [np.zeros(len(response.tokens)) for response in group]
    for response, advantage in zip(group, advantages, strict=True):
        for turn, (start, stop) in enumerate(response.turns if response.reward is not None else ()):
            advantage[start:stop] = sum(response.turn_rewards[turn:])
    return advantages


@pytest.fixture(scope="session")
def agent_run(tiny_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    model = tiny.save_model(folder / "model", template=TEMPLATE)
    (folder / "held-out.jsonl").write_text("".join(json.dumps({"question": f"say {n}"}) + "\n" for n in range(3)))
    data = {"data": tiny_data, "eval_data": folder / "held-out.jsonl", "out": folder / "run"}
    sizes = {"steps": 2, "prompts": 2, "group_size": 6, "max_new_tokens": 4}
    trained = stridewise.train(model=model, agent=agent, method=rewards_to_go, **data, **sizes)
    stridewise.report(trained.folder)
    return trained.folder


SETS = {"Only ones": "1", "zeros": "0"}
STEPS = 5


@pytest.fixture(scope="session")
def taught_run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught")
    solution = "now so\nand now\nso and\nsay 1"
    training = ({"question": "now " * n + "say 1 ?", "answer": "1", "worked": solution} for n in range(6))
    files.write_lines(folder / "train.jsonl", training)
    for answer in SETS.values():
        held_out = ({"question": "so " * (n + 1) + f"say {answer} ?", "answer": answer} for n in range(8))
        files.write_lines(folder / f"{answer}.jsonl", held_out)
    trained = stridewise.train(
        model=tiny_model,
        data=folder / "train.jsonl",
        eval_data={name: folder / f"{answer}.jsonl" for name, answer in SETS.items()},
        method="distill",
        teacher=str(tiny.save_model(folder / "teacher", initializer_range=0.2)),
        prefix_column="worked",
        out=folder / "run",
        settings={"replay.size": 4, "distill.reward_weight": 1.0, "eval_samples": 4, "eval_every": 2, "lr": 1e-2},
        steps=STEPS,
        prompts=4,
        group_size=4,
        max_new_tokens=10,
    )
    stridewise.report(trained.folder)
    return trained.folder


PHRASES = {"joins": ["so and"], "says": ["now"]}


def brevity(completions, **_):
    return [-len(text) / 100 for text in completions]


def sevens(completions, **_):
    return [float("7" in text) for text in completions]


@pytest.fixture(scope="session")
def guided(tiny_model, tiny_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guided")
    (folder / "library.toml").write_text("".join(f"{name} = {json.dumps(own)}\n" for name, own in PHRASES.items()))
    own = {"ctrl_r.fit_tokens": 500, "ctrl_r.states": 4, "eval_samples": 4, "eval_every": 2, "keep_best": True}
    sizes = {"steps": 6, "prompts": 3, "group_size": 4, "max_new_tokens": 10, "lr": 1e-2}
    data = {"data": tiny_data, "eval_data": tiny_data, "patterns": folder / "library.toml"}
    run = stridewise.train(
        model=tiny_model, method="ctrl-r", reward=[brevity, sevens], out=folder / "run", settings=own, **data, **sizes
    )
    return run.folder, stridewise.report(run.folder)


@pytest.fixture(scope="session")
def critiqued(tiny_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("critiqued")
    own = PROMPTS | {"feedback.generator_steps": 1, "feedback.rounds": 2, "feedback.critiques": 2}
    sizes = {"steps": 10, "prompts": 10, "group_size": 3, "max_new_tokens": 12, "lr": 1e-3}
    run = stridewise.train(
        model=warmed_up(folder), data=tiny_data, method="stride-feedback", out=folder / "run", settings=own, **sizes
    )
    return run.folder, stridewise.report(run.folder)


@pytest.fixture(scope="session")
def tool_run(tiny_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    model = tooling.save_model(folder / "model", tooling.call("calculator", expression="3 - 2"))
    data = {"data": tiny_data, "eval_data": tiny_data, "out": folder / "run"}
    sizes = {"steps": 3, "prompts": 3, "group_size": 4, "max_new_tokens": 6, "lr": 3e-2}
    trained = stridewise.train(model=model, tools=["calculator"], **data, **sizes)
    stridewise.report(trained.folder)
    return trained.folder
