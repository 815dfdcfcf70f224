"""distill, against the exact reverse KL and against plain forward passes."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from agent_helpers import ask, user
from runs_helpers import assert_same_run, metrics
from scale.ranked import gradients
from scale.standin import serving
from transformers import AutoTokenizer

import stridewise
from stridewise import InputError
from stridewise.config.resolve import resolve
from stridewise.core.arrays import as_tokens
from stridewise.core.protocols import POLICY
from stridewise.core.rollouts import rollouts_of
from stridewise.engine.actors import ActorSpec, load_actors
from stridewise.engine.settings import LearnerSettings, ModelSettings
from stridewise.engine.vllm import scorer
from stridewise.jobs.models import source_at
from stridewise.methods.hints import WORDING
from stridewise.methods.registry import MethodSettings
from stridewise.trainer.context import RolloutContext, StepContext
from stridewise.trainer.data_order import Order
from stridewise.trainer.plan import with_credit
from stridewise.trainer.play import Sampling

WORLD = f"{Path(__file__).parents[2]}/examples/world.py:Guess"
TEMPLATE = "{% for m in messages %}so {{ m.content }} </s> {% endfor %}and"
TEMPERATURE = 0.7
PROMPT = as_tokens([tiny.BOS, 7, 4])


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    return str(tiny.save_model(tmp_path_factory.mktemp("student"), template=TEMPLATE))


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    return str(tiny.save_model(folder, "qwen3", template=TEMPLATE, num_hidden_layers=3, initializer_range=0.2))


@pytest.fixture(scope="module")
def server(teacher):
    with serving(teacher) as standin:
        yield standin


@pytest.fixture
def options(student, teacher, tiny_data):
    sizes = {"prompts": 2, "group_size": 4, "max_new_tokens": 6, "steps": 1, "temperature": TEMPERATURE, "lr": 1e-3}
    return sizes | {"model": student, "method": "distill", "teacher": teacher, "data": tiny_data, "device": "cpu"}


@pytest.fixture
def train(options, tmp_path):
    return lambda name="run", **settings: stridewise.train(out=tmp_path / name, settings=options | settings).folder


def records_of(run):
    return pq.read_table(run / "rollouts").to_pylist()


@torch.no_grad()
def plain(model, prompt, tokens):
    logprobs = tiny.plain_logprobs(model, as_tokens(prompt), as_tokens(tokens), TEMPERATURE)
    return logprobs[range(len(tokens)), list(tokens)].numpy()


def step_parts(student, teacher, server=None, **method):
    """Return the context of step 1, its phase and the policy's actor."""
    settings = ModelSettings(model=student, device="cpu")
    specs = {POLICY: ActorSpec(source_at(student, settings), LearnerSettings(max_grad_norm=0))}
    if teacher != "self":
        specs["teacher"] = ActorSpec(source_at(teacher, settings, server=server), samples=False)
    actors = load_actors(specs, settings, TEMPERATURE)
    tokenizer = specs[POLICY].source.tokenizer
    rollouts = RolloutContext(None, tokenizer, Order([tiny.PROBLEM], 1, 0), Sampling(2, 2, TEMPERATURE), 0)
    phase = resolve(MethodSettings, {"method": "distill", "teacher": teacher, **method}).plan().phase(1)
    return StepContext(rollouts, actors, 1), phase, actors[POLICY]


@pytest.mark.parametrize("on_server", [False, True])
def test_the_expected_gradient_is_that_of_each_tokens_exact_reverse_kl(
    student, teacher, server, on_server, monkeypatch
):
    """Every response of up to two tokens is weighted by its probability. The server's normaliser is far from exact."""
    monkeypatch.setattr(scorer, "TOP_TOKENS", 2)
    policy = tiny.plain_model(student)
    vocabulary = range(len(tiny.WORDS))
    starts = [token for token in vocabulary if token != tiny.EOS]
    responses = [[tiny.EOS], *([first, second] for first in starts for second in vocabulary)]
    rollouts = [
        replace(tiny.rollout(tokens), logprobs=plain(policy, PROMPT, tokens), weights_version=0) for tokens in responses
    ]
    context, phase, actor = step_parts(student, teacher, server.url if on_server else None)
    probed, _ = phase.prober.probe([tiny.group(rollouts, PROMPT)], context)
    [credited], _ = with_credit(probed, phase)
    tokens = sum(map(len, responses))  # The loss is a mean over them.
    weighted = [replace(r, weight=np.full(len(r.tokens), tokens * np.exp(r.logprobs.sum()))) for r in credited.rollouts]
    with gradients() as seen:
        actor.learner.update([credited.with_rollouts(weighted)], phase.loss, 1)

    frozen = tiny.plain_model(teacher).requires_grad_(False)
    exact = 0
    for prefix in [[], *([first] for first in starts)]:
        ours, theirs = (
            tiny.plain_logprobs(model, PROMPT, as_tokens([*prefix, 0]), TEMPERATURE)[-1] for model in (policy, frozen)
        )
        reached = np.exp(plain(policy, PROMPT, prefix).sum()) if prefix else 1
        exact = exact + reached * (ours.exp() * (ours - theirs)).sum()
    exact.backward()
    [(found, _)] = seen
    for gradient, weight in zip(found, policy.parameters(), strict=True):
        assert weight.grad.norm() > 1e-2
        torch.testing.assert_close(gradient, weight.grad, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("data", [None, WORLD])
def test_the_advantage_is_stored_and_replayed_with_other_weights(train, student, teacher, data):
    task = {"data": data, "max_turns": 3} if data else {"group_size": 8}
    run = train(**task, **{"distill.weight": 0.5, "distill.reward_weight": 2})
    records = records_of(run)
    frozen = tiny.plain_model(teacher)
    of_reward = [one.advantage for one in stridewise.credit(run, method="grpo")]
    alone = stridewise.credit(run, settings={"distill.weight": 1, "distill.reward_weight": 0})
    gaps = []
    for record, grpo, replayed in zip(records, of_reward, alone, strict=True):
        mask = np.array(record["mask"])
        gap = (plain(frozen, record["prompt"], record["tokens"]) - record["logprobs"]) * mask
        np.testing.assert_allclose(record["advantage"], 2 * grpo + 0.5 * gap, atol=1e-4)
        np.testing.assert_allclose(replayed.advantage, gap, atol=1e-4)
        gaps += gap[mask].tolist()
    assert not all(records[0]["mask"]) if data else any(map(np.any, of_reward))
    assert metrics(run)[0]["distill/kl"] == pytest.approx(-np.mean(gaps), abs=1e-4)


def test_a_server_gives_the_same_run_with_one_call_a_response_and_no_weights_here(train, teacher, server, monkeypatch):
    local = train("local", data=WORLD, max_turns=2)
    server.calls.clear()
    monkeypatch.setattr(scorer.ServedSource, "_from_pretrained", None)
    served = train("served", data=WORLD, max_turns=2, **{"distill.server": server.url})
    for ours, theirs in zip(records_of(served), records_of(local), strict=True):
        np.testing.assert_allclose(ours["teacher_logprobs"], theirs["teacher_logprobs"], atol=1e-4)
    assert [path for path, _ in server.calls].count("/v1/completions") == len(records_of(served))
    assert metrics(served)[0]["flops"] == metrics(local)[0]["flops"]


def test_a_teacher_is_in_the_memory_plan_unless_a_server_holds_it(options, server):
    assert stridewise.check(settings=options).memory.update["teacher"] > 0
    assert "teacher" not in stridewise.check(settings=options | {"distill.server": server.url}).memory.update


def test_a_server_with_another_model_or_too_short_a_context_is_refused(train, student, server, monkeypatch):
    with pytest.raises(InputError, match="--served-model-name"):
        train(teacher=student, **{"distill.server": server.url})
    with pytest.raises(InputError, match="a server of its own"):
        train(sampler=server.url, **{"distill.server": f"{server.url}/v1"})
    monkeypatch.setattr(server, "context", 6)
    with pytest.raises(InputError, match="larger --max-model-len"):
        train(**{"distill.server": server.url})


def test_another_tokenizer_is_refused_by_name(train, tmp_path):
    other = tiny.save_model(tmp_path / "other")
    tiny.tokenizer(words=[*tiny.WORDS[:-1], "!"]).save_pretrained(other)
    with pytest.raises(InputError, match=f"{other}, cannot score the policy's tokens"):
        train(teacher=str(other))


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"teacher": "none"}, "distill needs a teacher"),
        ({"teacher": "http://127.0.0.1:1"}, r"address in distill\.server"),
        ({"distill.hint": "answer"}, "only the teacher `self`"),
        ({"teacher": "self", "distill.server": "http://127.0.0.1:1"}, "has no server"),
        ({"teacher": "self", "distill.hint": "answers"}, "no problem fills.*answer"),
        ({"distill.weight": 0}, "nothing would be learnt"),
    ],
)
def test_settings_that_cannot_work_are_refused(train, settings, said):
    with pytest.raises(InputError, match=said):
        train(**settings)


def test_no_gold_answers_are_needed_without_the_reward(train, tmp_path):
    data = tmp_path / "prompts.jsonl"
    data.write_text('{"question": "say 1 ?"}\n{"question": "say 2 ?"}\n')
    [line] = metrics(train(data=str(data)))
    assert line["trained_tokens"] == line["sampled_tokens"] and line["accuracy"] is None
    with pytest.raises(InputError, match="answer"):
        train("rewarded", data=str(data), **{"distill.reward_weight": 1})


def with_hint(student, question, hint):
    """Return the prompt that the chat template itself makes of a question and a hint."""
    chat = [{"role": "user", "content": f"{question}\n\n{WORDING.format(hint=hint)}"}]
    return AutoTokenizer.from_pretrained(student).apply_chat_template(chat, return_dict=False)


def test_self_is_shown_a_column_which_must_not_change(train, student, tmp_path):
    data = tmp_path / "hinted.jsonl"
    rows = [{"question": "say 1 ?", "answer": "1", "note": "now 1"}, {"question": "say 2 ?", "answer": "2"}]
    data.write_text("\n".join(map(json.dumps, rows)))
    settings = {"data": str(data), "teacher": "self", "distill.hint": "note"}
    run = train(**settings)
    policy = tiny.plain_model(student)
    for record in records_of(run):
        if record["answer"] == "1":
            expected = plain(policy, with_hint(student, "say 1 ?", "now 1"), record["tokens"])
            np.testing.assert_allclose(record["teacher_logprobs"], expected, atol=1e-4)
        else:
            assert not any(record["advantage"])
    assert metrics(run)[0]["distill/hinted"] == 0.5

    data.write_text(data.read_text().replace("now 1", "now 3"))
    with pytest.raises(InputError, match="other data"):
        train(**settings, steps=2)


@pytest.mark.parametrize(
    ("responses", "rewards", "hints"),
    [
        ([[4], [5], [6]], [1, 0, 1], ["3", "1", "1"]),
        ([[4], [4], [5]], [1, 1, 0], [None, None, "1"]),
        ([[4], [5], [6]], [0.2, 0.9, 0.8], ["2", "3", "2"]),
        ([[4], [5], [6]], [0.1, 0.1, 0.1], [None, None, None]),
        ([[4], [5]], [0, None], [None, None]),
    ],
)
def test_self_is_shown_a_right_peer_and_never_its_own_response(student, responses, rewards, hints):
    """These rollouts have no version, as if older weights had sampled them, so the student scores them again."""
    context, phase, _ = step_parts(student, "self")
    prompt = context.tokenizer.render(tiny.PROBLEM.messages)
    probed, _ = phase.prober.probe([tiny.group(map(tiny.rollout, responses, rewards), prompt)], context)
    policy = tiny.plain_model(student)
    for rollout, hint in zip(rollouts_of(probed), hints, strict=True):
        shown = with_hint(student, tiny.PROBLEM.question, hint) if hint else prompt
        np.testing.assert_allclose(rollout.extras["teacher_logprobs"], plain(policy, shown, rollout.tokens), atol=1e-4)
        np.testing.assert_allclose(rollout.extras["student_logprobs"], plain(policy, prompt, rollout.tokens), atol=1e-4)


def test_each_row_of_a_rewritten_context_is_scored_by_itself(student, teacher, server):
    so, end, reply = 9, tiny.EOS, 10
    second_prompt = [so, 5, end, reply]  # the template's tokens for the question "2"
    episode = tiny.rollout([4, *second_prompt, 6, 3], mask=[1, 0, 0, 0, 0, 1, 1], row_starts=(1,))
    problem = replace(tiny.PROBLEM, columns={"note": "3"})
    group = replace(tiny.group([episode], [so, 4, end, reply]), problem=problem)
    cases = [
        (step_parts(student, "self", **{"distill.hint": "note"}), student, [with_hint(student, q, "3") for q in "12"]),
        (step_parts(student, teacher, server.url), teacher, [group.prompt, second_prompt]),
    ]
    for (context, phase, _), folder, (first, second) in cases:
        [rollout] = rollouts_of(phase.prober.probe([group], context)[0])
        model = tiny.plain_model(folder)
        expected = [*plain(model, first, [4]), 0, 0, 0, 0, *plain(model, second, [6, 3])]
        np.testing.assert_allclose(rollout.extras["teacher_logprobs"], expected, atol=1e-4)


def test_an_agent_that_rewrites_its_context_is_scored_row_by_row(train, teacher):
    def agent(row, endpoint):
        for question in ("say 1 ?", "now say 2 ?"):
            ask(endpoint, [user(question)])
        return 0.0

    frozen = tiny.plain_model(teacher)
    for record in records_of(train(agent=agent, prompts=1, group_size=2)):
        [start] = record["row_starts"]
        tokens = record["tokens"]
        second_turn = record["mask"].index(True, start)
        first = plain(frozen, record["prompt"], tokens[:start])
        second = plain(frozen, tokens[start:second_turn], tokens[second_turn:])
        expected = np.array([*first, *[0] * (second_turn - start), *second]) - record["logprobs"]
        np.testing.assert_allclose(record["advantage"], expected, atol=1e-4)


@pytest.mark.parametrize("of_self", [False, True])
def test_a_killed_run_resumes_exactly(options, tmp_path, of_self):
    """The folder is copied after step 3, as a kill would leave it: its last checkpoint is that of step 2."""
    settings = options | {"steps": 4, "save_every": 2, "group_size": 8, "distill.reward_weight": 0.5}
    settings |= {"teacher": "self"} if of_self else {}
    whole = tmp_path / "whole"
    killed = tmp_path / "killed"
    stridewise.train(
        out=whole, settings=settings, on_step=lambda line: line["step"] == 3 and shutil.copytree(whole, killed)
    )
    assert [path.name for path in killed.glob("checkpoints/*")] == ["step-000002"]
    assert_same_run(stridewise.train(out=killed, settings=settings).folder, whole)
    assert any(line["distill/kl"] for line in metrics(whole)[2:])
    assert not list(whole.glob("checkpoints/*/teacher"))


def test_the_student_moves_toward_the_teacher(train, student, teacher):
    run = train(steps=10, prompts=4, group_size=8, lr=3e-3)
    contexts = [(as_tokens(r["prompt"]), as_tokens(r["tokens"])) for r in records_of(run) if r["step"] == 1]

    @torch.no_grad()
    def reverse_kl(folder):
        """The exact KL of each next token's distribution, averaged over the first step's tokens."""
        ours, theirs = (
            torch.cat([tiny.plain_logprobs(model, *context, TEMPERATURE) for context in contexts])
            for model in map(tiny.plain_model, (folder, teacher))
        )
        return (ours.exp() * (ours - theirs)).sum(-1).mean().item()

    assert reverse_kl(run / "model") < 0.6 * reverse_kl(student)
