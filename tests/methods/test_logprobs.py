"""A credit function scores responses under any model and after any prompt."""

import ast
import pickle
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from scale import launch
from transformers import AutoTokenizer

import stridewise
from stridewise import InputError
from stridewise.core.arrays import as_tokens

EXAMPLES = Path(__file__).parents[2] / "examples"
TEMPLATE = "{% for m in messages %}{{ 'now' if m.role == 'system' else 'so' }} {{ m.content }} </s> {% endfor %}"
TEMPERATURE = 0.7
CHAT = [{"role": "user", "content": "say 2"}, {"role": "assistant", "content": "2"}, {"role": "user", "content": "?"}]
CREDIT = f"""
import os, pickle

def scores(group, context):
    prompts = ["say 3 ?", {CHAT}, group[0].prompt[:2], None]
    found = zip(
        context.logprobs(group), context.logprobs(group, "teacher"), context.logprobs(group, "teacher", prompts)
    )
    with open(f"{{__file__}}.{{os.environ.get('LOCAL_RANK', 'alone')}}", "ab") as file:
        pickle.dump([(r.prompt, *three) for r, three in zip(group, found)], file)
    return [r.grpo for r in group]
"""


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    return str(tiny.save_model(tmp_path_factory.mktemp("student"), template=TEMPLATE))


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return str(tiny.save_model(tmp_path_factory.mktemp("teacher"), "qwen3", template=TEMPLATE, num_hidden_layers=3))


@pytest.fixture
def small(student, teacher, tiny_data):
    sizes = {"prompts": 2, "group_size": 4, "max_new_tokens": 6, "steps": 1}
    return sizes | {"model": student, "models.teacher": teacher, "data": tiny_data, "device": "cpu", "dtype": "float32"}


def records_of(run):
    return pq.read_table(run / "rollouts").to_pylist()


@torch.no_grad()
def plain(model, prompt, tokens, temperature=TEMPERATURE):
    return tiny.plain_logprobs(model, as_tokens(prompt), as_tokens(tokens), temperature)[range(len(tokens)), tokens]


def test_logprobs_equal_a_plain_forward_pass_on_one_rank_and_on_two(small, student, teacher, tmp_path):
    (tmp_path / "c.py").write_text(CREDIT)
    settings = small | {"method": f"{tmp_path}/c.py:scores", "temperature": TEMPERATURE, "system_prompt": "1"}
    alone = stridewise.train(out=tmp_path / "alone", settings=settings).folder
    launch.on_ranks([{"out": tmp_path / "two", "settings": settings}], tmp_path)
    launch.assert_alike(tmp_path / "two", alone)

    def rendered(messages):
        system = [{"role": "system", "content": "1"}]
        return AutoTokenizer.from_pretrained(student).apply_chat_template(system + messages, return_dict=False)

    others = [rendered([{"role": "user", "content": "say 3 ?"}]), rendered(CHAT)]
    policy, frozen = tiny.plain_model(student), tiny.plain_model(teacher)
    for rank in ("alone", "0", "1"):
        with (tmp_path / f"c.py.{rank}").open("rb") as file:
            found = pickle.load(file) + pickle.load(file)
        for place, (record, (ids, by_policy, by_teacher, moved)) in enumerate(
            zip(records_of(alone), found, strict=True)
        ):
            prompt, tokens = record["prompt"], record["tokens"]
            assert ids.tolist() == prompt
            np.testing.assert_allclose(by_policy, plain(policy, prompt, tokens), atol=1e-5)
            np.testing.assert_allclose(by_teacher, plain(frozen, prompt, tokens), atol=1e-5)
            other = [*others, prompt[:2], prompt][place % 4]
            np.testing.assert_allclose(moved, plain(frozen, other, tokens), atol=1e-5)


def test_one_call_is_one_forward_pass(small, tmp_path):
    passes = []

    def credit(group, context):
        def count(module, inputs):
            if isinstance(module, torch.nn.Embedding):
                passes.append(inputs[0].numel())

        with torch.nn.modules.module.register_module_forward_pre_hook(count):
            context.logprobs(group, "teacher")
        assert passes[-1] <= len(group[0].prompt) + sum(len(r.tokens) for r in group)
        return [r.grpo for r in group]

    stridewise.train(out=tmp_path, settings=small | {"method": credit})
    assert len(passes) == small["prompts"]


def by_teacher(group, context):
    return [theirs - r.logprobs for r, theirs in zip(group, context.logprobs(group, "teacher"), strict=True)]


def test_logprobs_in_an_environment_with_a_state(small, teacher, tmp_path):
    [world] = [n.name for n in ast.parse((EXAMPLES / "world.py").read_text()).body if isinstance(n, ast.ClassDef)]
    settings = {"method": by_teacher, "data": f"{EXAMPLES}/world.py:{world}", "max_turns": 3}
    model = tiny.plain_model(teacher)
    for record in records_of(stridewise.train(out=tmp_path, settings=small | settings).folder):
        assert not all(record["mask"])
        difference = plain(model, record["prompt"], record["tokens"], 1.0).numpy() - record["logprobs"]
        np.testing.assert_allclose(record["advantage"], difference * record["mask"], atol=1e-5)


def test_logprobs_in_an_audit(small, tmp_path):
    for name, layers in (("policy", 2), ("teacher", 1)):
        tiny.save_model(tmp_path / name, num_hidden_layers=layers)
        tiny.tokenizer(words=[*tiny.WORDS[:-1], "."]).save_pretrained(tmp_path / name)
    model, scored = tiny.plain_model(tmp_path / "teacher"), []

    def credit(group, context):
        scored.extend(zip(group, context.logprobs(group, "teacher"), strict=True))
        return [r.entropy for r in group]

    settings = {"models.teacher": str(tmp_path / "teacher"), "continuations": 2}
    stridewise.audit(
        model=tmp_path / "policy",
        data=small["data"],
        max_new_tokens=12,
        limit=4,
        methods=[credit, "het"],
        settings=settings,
    )
    assert scored
    distill = f"{EXAMPLES}/credit.py:by_entropy,models.teacher="
    with pytest.raises(InputError, match=r"Two methods set models\.teacher"):
        stridewise.audit(model=tmp_path / "policy", data=small["data"], methods=[f"{distill}a", f"{distill}b"])
    for response, logprobs in scored:
        np.testing.assert_allclose(logprobs, plain(model, response.prompt, response.tokens, 1.0), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"model": "tutor"}, r"has only policy, teacher\. Set models\.tutor"),
        ({"prompts": "four"}, "one prompt for each of the 4 responses"),
        ({"prompts": ["say"]}, "one prompt for each of the 4 responses"),
        ({"prompts": [[]] * 4}, "one or more token ids"),
        ({"prompts": [[0.5]] * 4}, "one or more token ids"),
        ({"prompts": [[len(tiny.WORDS)]] * 4}, "between 0 and 11"),
        ({"prompts": [[{"content": "say"}]] * 4}, "needs two texts"),
        ({"prompts": [[3] * 2048] * 4}, "context is 2,048"),
    ],
)
def test_a_bad_call_is_named(small, tmp_path, arguments, said):
    with pytest.raises(InputError, match=said):
        stridewise.train(out=tmp_path, settings=small, method=lambda g, context: context.logprobs(g, **arguments))


def test_a_replay_and_plain_arrays_have_the_prompt(small, tmp_path):
    def credit(group):
        return [r.prompt.sum() for r in group]

    run = stridewise.train(out=tmp_path, settings=small, method=credit).folder
    for credited, record in zip(stridewise.credit(run, method=credit), records_of(run), strict=True):
        assert credited.advantage[0] == record["advantage"][0] == sum(record["prompt"])
    assert stridewise.advantages(credit, rewards=[1], groups=[0], mask=[[1]], prompt=[[3, 4]])[0].tolist() == [7]
