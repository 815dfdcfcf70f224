"""A model whose vision tower Stridewise cannot show images to trains on text, and is exported whole."""

import json

import pytest
import tiny
import torch
import towers
from peft import AutoPeftModel, LoraConfig, get_peft_model
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import stridewise
from stridewise.core.arrays import as_tokens
from stridewise.core.problems import Message
from stridewise.core.samples import Request
from stridewise.engine.actors import sampler_for
from stridewise.engine.learner.checkpoint import load_weights
from stridewise.engine.learner.passes import run_pass
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import ModelSettings
from stridewise.runs.checksums import write_checksums

GROUP = tiny.group([tiny.rollout([3, 8, 10, 5, 11, 2])])  # For Qwen, 10 is also the placeholder of an image.
MTP = {"mtp.fc.weight": torch.rand(4, 4).bfloat16(), "mtp.layers.0.mlp.experts.gate_up_proj": torch.rand(4, 4, 4)}


def logprobs(model):
    tokens = GROUP.rollouts[0].tokens
    return tiny.plain_logprobs(model, GROUP.prompt, tokens)[range(6), tokens].detach()


def as_model(folder):
    return run_pass(tiny.network(folder), [GROUP], 1.0)[0]


def by_length(completions, **_):
    return [float(len(str(completion)) % 3) for completion in completions]


def train(out, model, data, **settings):
    small = {"steps": 2, "save_every": 1, "lr": 0.02, "prompts": 1, "group_size": 4, "max_new_tokens": 4}
    settings = small | {"weight_decay": 0.1} | settings
    return stridewise.train(model=model, data=data, out=out, reward=by_length, settings=settings).folder


@pytest.mark.parametrize(("kind", "lora"), [("qwen3_5", 0), ("qwen3_5_moe", 2), ("qwen3_vl", 0), ("gemma3", 2)])
def test_it_trains_on_text_and_the_export_is_whole(tmp_path, tiny_data, kind, lora):
    base = towers.save_model(tmp_path / "base", kind, MTP if kind.startswith("qwen3_5") else None)
    run = train(tmp_path / "run", base, tiny_data, lora=lora, steps=1)
    checkpoint, policy = run / "checkpoints/step-000001", tiny.network(base, lora=lora)
    assert all("language_model" in name or name == "lm_head.weight" for name in policy.trainable())
    load_weights(checkpoint / "policy", policy.trainable())
    trained = run_pass(policy, [GROUP], 1.0)[0]
    assert (logprobs(towers.plain_model(base)) - trained).abs().max() > 0.01

    exported = stridewise.export(run, tmp_path / "exported")
    found = [logprobs(towers.plain_model(exported)), as_model(checkpoint)]
    if lora:
        adapter = stridewise.export(run, tmp_path / "adapter", adapter=True)
        found += [logprobs(AutoPeftModel.from_pretrained(adapter)), as_model(adapter)]
    for values in found:
        torch.testing.assert_close(values, trained, atol=1e-4, rtol=0)

    before, after = tiny.stored_weights(base), tiny.stored_weights(exported)
    assert before.keys() == after.keys()
    kept = [name for name in before if "language_model" not in name and "lm_head" not in name]
    assert kept and all(torch.equal(before[name], after[name]) for name in kept)
    assert all((base / name).read_bytes() == (exported / name).read_bytes() for name in towers.PROCESSOR)
    configs = [json.loads((folder / "config.json").read_text()) for folder in (base, exported)]
    assert configs[0]["architectures"] == configs[1]["architectures"]


@pytest.mark.parametrize("kind", towers.KINDS)
def test_prompts_of_several_lengths_are_sampled_as_in_a_plain_forward_pass(tmp_path, kind):
    base, prompts = towers.save_model(tmp_path, kind), [as_tokens(p) for p in ([1], [1, 7, 4, 10, 8, 8, 9], [1, 7, 3])]
    requests = [Request(prompt, 2, 4 + seed, 1.0, seed, frozenset({tiny.EOS})) for seed, prompt in enumerate(prompts)]
    plain = towers.plain_model(base)
    for prompt, samples in zip(prompts, sampler_for(tiny.network(base)).sample(requests), strict=True):
        for sample in samples:
            every = tiny.plain_logprobs(plain, prompt, sample.tokens).detach().numpy()
            assert sample.logprobs == pytest.approx(every[range(len(every)), sample.tokens], abs=1e-4)


def test_an_unknown_weight_is_named_and_a_missing_tower_is_not_made_up(tmp_path, tiny_data, capsys):
    base = towers.save_model(tmp_path / "base", "qwen3_vl")
    text = {name: weight for name, weight in tiny.stored_weights(base).items() if "visual" not in name}
    save_file(text | {"value_head.weight": torch.ones(2)}, base / "model.safetensors")
    run = train(tmp_path / "run", base, tiny_data, steps=1)
    assert "does not know: value_head.weight." in " ".join(capsys.readouterr().err.split())
    assert tiny.stored_weights(run / "model").keys() == text.keys()


@pytest.mark.parametrize(("kind", "lora"), [("qwen3_5", 2), ("gemma3", 0)])
def test_a_checkpoint_of_the_older_layout_resumes_exactly(tmp_path, tiny_data, kind, lora):
    """Qwen3.5 was loaded without its tower, under other names. Gemma's tower was among the trained weights."""
    base = towers.save_model(tmp_path / "base", kind)
    unbroken = train(tmp_path / "unbroken", base, tiny_data, lora=lora)
    run = train(tmp_path / "run", base, tiny_data, lora=lora, steps=1)
    tower = {name: weight.detach() for name, weight in towers.plain_model(base).named_parameters()}
    tower = {name: weight for name, weight in tower.items() if "language_model" not in name}
    moments = {f"{name}/exp_avg": torch.zeros_like(weight) for name, weight in tower.items()}
    checkpoint, before = run / "checkpoints/step-000001", as_model(run / "model")
    for part, extra in (("weights", tower), ("optimizer", moments)):
        file = checkpoint / f"policy/{part}.safetensors"
        stored = load_file(file)
        renamed = {name.replace("language_model.", ""): weight for name, weight in stored.items()}
        save_file(renamed if kind == "qwen3_5" else stored | extra, file)
    (checkpoint / "checksums.json").unlink()
    write_checksums(checkpoint)
    torch.testing.assert_close(as_model(checkpoint), before)
    if kind == "qwen3_5":
        AutoModelForCausalLM.from_pretrained(run / "model").save_pretrained(run / "model")
        (run / "model/checksums.json").unlink()
        write_checksums(run / "model")
        exported = stridewise.export(run, tmp_path / "exported")
        torch.testing.assert_close(logprobs(towers.plain_model(exported)), before, atol=1e-4, rtol=0)
    train(run, base, tiny_data, lora=lora)
    ours, theirs = (tiny.stored_weights(folder / "model") for folder in (run, unbroken))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_an_adapter_of_the_language_model_alone_is_a_model(tmp_path):
    base = towers.save_model(tmp_path / "base", "qwen3_5")
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    adapter = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()
    adapter.peft_config["default"].base_model_name_or_path = str(base)
    adapter.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(as_model(tmp_path / "adapter"), logprobs(adapter), atol=1e-4, rtol=0)


def test_an_image_is_refused(tmp_path, cli):
    base = towers.save_model(tmp_path / "base", "qwen3_vl")
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    (tmp_path / "data.jsonl").write_text(json.dumps({"question": "say 1 ?", "answer": "1", "image": "a.png"}))
    status, _, said = cli("train", "--model", base, "--data", tmp_path / "data.jsonl", "--out", tmp_path / "run")
    assert status == 2
    assert "type 'qwen3_vl'. Train that model on text alone" in " ".join(said.split())


def test_a_template_that_only_the_processor_has_and_that_takes_only_parts(tmp_path):
    base = towers.save_model(tmp_path, "gemma3", template=None)
    parts = "so {% for m in messages %}{% for part in m.content %} {{ part.text }}{% endfor %}{% endfor %}"
    (base / "chat_template.json").write_text(json.dumps({"chat_template": parts}))
    tokens = ModelSource(ModelSettings(model=str(base))).tokenizer.render([Message("user", "say 1")])
    assert [tiny.WORDS[token] for token in tokens] == ["so", "say", "1"]
