"""Whole commands on problems with images."""

import json
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
import tiny
import torch
from safetensors.torch import load_file
from vision import seeing

import stridewise
from stridewise.core.arrays import as_tokens
from stridewise.core.rollouts import Group
from stridewise.engine.learner.checkpoint import load_weights
from stridewise.engine.learner.passes import run_pass
from stridewise.engine.model.model import load_model
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import LearnerSettings, ModelSettings
from stridewise.tasks.data.problems import DataSettings, load_problems
from stridewise.utils.errors import InputError

SMALL = {"prompts": 4, "group_size": 6, "max_new_tokens": 6, "lr": 0.01}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return seeing.save_problems(tmp_path_factory.mktemp("pictured"))


def metrics_of(run):
    return [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("kind", "lora", "frozen"), [("idefics3", 0, True), ("qwen2_5_vl", 2, True), ("idefics3", 2, False)]
)
def test_a_run_resumes_exactly_and_exports_its_policy_and_processor(vision_models, data, tmp_path, kind, lora, frozen):
    vision_model = vision_models[kind]
    options = {"model": vision_model, "data": data, "method": "stride-ngram", "lora": lora, **SMALL}
    settings = {"image_size": 32, "freeze_vision": frozen, "loss.entropy": 0.01}
    whole = stridewise.train(out=tmp_path / "whole", steps=2, settings=settings, **options)
    for steps in (1, 2):
        halves = stridewise.train(out=tmp_path / "halves", steps=steps, settings=settings, **options)
    first, second = (load_file(run.model / "model.safetensors") for run in (whole, halves))
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert all(m["logprob_gap"] < 1e-4 and m["trained_tokens"] for m in metrics_of(whole))

    own = ModelSettings(model=str(vision_model), image_size=32)
    source = ModelSource(own)
    network = load_model(source, own, LearnerSettings(lora=lora, freeze_vision=frozen))
    problem, tokens = load_problems(data, DataSettings(), False).problems[0], as_tokens([4, 5, 6])
    group = Group(problem, source.tokenizer.render(problem.messages, problem.images), (tiny.rollout(tokens),))
    untrained = run_pass(network, [group], 1.0)[0]
    load_weights(max((whole.folder / "checkpoints").iterdir()) / "policy", network.trainable())
    network = replace(network, vision=replace(network.vision, cache=None))
    exported = seeing.Plain(whole.model).chosen(problem, tokens).detach()
    torch.testing.assert_close(run_pass(network, [group], 1.0)[0], exported, atol=1e-4, rtol=0)
    assert (exported - untrained).abs().max() > 0.01
    again = ModelSource(ModelSettings(model=str(whole.model))).tokenizer
    assert again.render(problem.messages, problem.images).tolist() == group.prompt.tolist()


def test_shape_probes_with_images_and_a_sampled_placeholder_is_a_token(vision_model, data, tmp_path):
    run = stridewise.train(model=vision_model, data=data, out=tmp_path, method="shape", steps=1, **SMALL)
    rows = pq.read_table(next((run.folder / "rollouts").iterdir())).to_pylist()
    placeholder = json.loads((vision_model / "config.json").read_text())["image_token_id"]
    assert any(placeholder in row["tokens"] for row in rows if row["images"])
    assert {len(row["images"]) for row in rows} == {0, 1} and all(row["potentials"] for row in rows)
    assert metrics_of(run)[0]["logprob_gap"] < 1e-4


def test_eval_gives_a_score_for_each_subject(vision_models, data):
    [result] = stridewise.evaluate(model=vision_models["smolvlm"], data=data, samples=4, max_new_tokens=4)
    assert {name: score.problems for name, score in result.subjects.items()} == {"a": 2, "b": 2}


def test_sft_learns_answers_that_only_the_image_tells(vision_models, data, tmp_path):
    options = {"model": vision_models["qwen2_5_vl"], "data": data, "eval_data": data, "max_new_tokens": 3}
    run = stridewise.sft(out=tmp_path, steps=40, prompts=4, lr=0.01, settings={"eval_temperature": 0}, **options)
    assert run.after.accuracy == 1


def test_sft_refuses_a_run_with_images(vision_models, data, tmp_path):
    model = vision_models["idefics3"]
    run = stridewise.train(model=model, data=data, out=tmp_path / "a", steps=1, **SMALL)
    with pytest.raises(InputError, match="keeps only small copies"):
        stridewise.sft(model=model, data=run.folder, out=tmp_path / "b")


@pytest.mark.parametrize("command", ["train", "sft", "check"])
def test_a_text_model_is_refused_with_the_row_named(tiny_model, data, tmp_path, cli, command):
    code, _, error = cli(command, "--model", tiny_model, "--data", data, *["--out", tmp_path] * (command != "check"))
    assert code == 2 and "data.jsonl, line 1: it has an image" in error


def test_an_image_prompt_beyond_the_context_is_refused_or_left_out(vision_models, tmp_path):
    (tmp_path / "a.png").write_bytes(seeing.noise(0))
    rows = [{"question": "say ?", "answer": 1, "images": ["a.png"] * count} for count in (1, 160)]
    (tmp_path / "long.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {"model": vision_models["qwen2_5_vl"], "data": tmp_path / "long.jsonl", "max_new_tokens": 2}
    with pytest.raises(InputError, match=r"long.jsonl, line 2: its prompt has 2,245 tokens"):
        stridewise.evaluate(**options)
    assert stridewise.evaluate(**options, settings={"skip_bad_rows": True})[0].problems == 1
    assert stridewise.check(**options).too_long == 1
