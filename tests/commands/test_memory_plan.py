"""The memory plan, against real tensors and against the published sizes. benchmarks/memory.py has whole runs."""

import json
import tomllib
import weakref
from pathlib import Path

import pytest
import tiny

import stridewise
from stridewise.engine.learner.optimizer import Optimizer
from stridewise.engine.sampler.kv_cache import KVCache

ROOT = Path(__file__).parents[2]
PAPERS = ROOT / "recipes" / "papers"
GIB = 2**30


@pytest.fixture
def configs_only(tmp_path, monkeypatch):
    """Each published model's name is a folder that holds its config and nothing else."""
    from transformers import AutoConfig

    monkeypatch.chdir(tmp_path)
    for name, sizes in tomllib.loads((ROOT / "benchmarks" / "published.toml").read_text()).items():
        AutoConfig.for_model(**sizes).save_pretrained(name)


@pytest.mark.parametrize("lora", [0, 2])
def test_weights_gradients_and_moments_are_those_of_a_real_model(tiny_model, lora):
    weights = list(tiny.network(tiny_model, lora=lora).module.parameters())
    trained = sum(weight.nbytes for weight in weights if weight.requires_grad)
    update = stridewise.check(model=tiny_model, gpu_memory=8, lora=lora, settings={"dtype": "float32"}).memory.update
    planned = [update[part] * GIB for part in ("weights", "gradients", "optimizer")]
    assert planned == [sum(weight.nbytes for weight in weights), trained, 2 * trained]


@pytest.mark.parametrize(("frozen", "lora", "size"), [(False, 0, 12), (True, 0, 2), (True, 2, 0)])
def test_a_second_model_is_held_with_the_bytes_a_weight_that_it_needs(tiny_model, frozen, lora, size):
    """A trained one has float32 weights and two moments. A frozen one can borrow the base under an adapter."""
    count = sum(weight.numel() for weight in tiny.plain_model(tiny_model).parameters())
    settings = {"feedback.frozen": frozen, "loss.kl": 0, "sampler": "builtin", "dtype": "bfloat16"}
    plan = stridewise.check(model=tiny_model, method="tango", lora=lora, gpu_memory=8, settings=settings).memory
    assert plan.update.get("verifier", 0) * GIB == size * count


@pytest.mark.parametrize(("name", "card", "rows"), [("shape-4b", 80, 32), ("stride-ngram-24gb", 24, 8)])
def test_a_recipe_for_one_card_fits_it(configs_only, name, card, rows):
    for sampler in ("builtin", "vllm"):
        report = stridewise.check(PAPERS / f"{name}.toml", gpu_memory=card, sampler=sampler)
        assert report.ok and report.memory.rows >= rows


@pytest.mark.parametrize(
    ("model", "card", "options", "checkpointing"),
    [
        ("Qwen/Qwen2.5-1.5B-Instruct", 24, {"lora": 16}, False),
        ("Qwen/Qwen3-4B", 24, {"lora": 16}, True),
        ("Qwen/Qwen2.5-7B-Instruct", 24, {"lora": 16, "quantize": "nf4"}, True),
        ("Qwen/Qwen3-4B", 80, {}, True),
        ("Qwen/Qwen2.5-7B-Instruct", 80, {"lora": 16}, False),
    ],
)
def test_ordinary_runs_fit_with_no_memory_setting(configs_only, model, card, options, checkpointing):
    plan = stridewise.check(model=model, gpu_memory=card, max_new_tokens=4096, **options).memory
    assert plan.fits and plan.peak_gb <= 0.95 * card and plan.rows >= 16
    assert plan.chosen.keys() >= {"gradient_checkpointing", "micro_batch_tokens", "cache_gb", "sampler"}
    assert plan.chosen["gradient_checkpointing"] == checkpointing


def test_graphs_are_kept_only_where_the_update_leaves_them_room(configs_only):
    def plan(card, **settings):
        model = "Qwen/Qwen2.5-1.5B-Instruct"
        return stridewise.check(model=model, gpu_memory=card, sampler="builtin", settings=settings).memory

    kept = plan(80)
    freed = plan(80, keep_graphs=False)
    assert kept.chosen == freed.chosen | {"keep_graphs": True}
    assert "KV cache" not in freed.update
    assert kept.update["KV cache"] == kept.sampling["KV cache"] >= kept.chosen["cache_gb"]
    assert kept.update["decoding copy"] == kept.sampling["decoding copy"] == freed.sampling["decoding copy"]

    tight = plan(freed.update_gb / 0.94)
    assert tight.fits and "keep_graphs" not in tight.chosen
    insisting = plan(tight.device_gb + 8, keep_graphs=True, max_new_tokens=4096)
    assert insisting.fits and insisting.update["KV cache"] >= insisting.chosen["cache_gb"]


def test_the_card_decides_the_dtype_and_whether_vllm_has_room(configs_only, monkeypatch):
    monkeypatch.setattr("stridewise.engine.vllm.installed.installed_version", lambda: "0.36.0")
    monkeypatch.setattr("stridewise.engine.vllm.engine.knows", lambda _: True)

    def plan(model, card):
        return stridewise.check(model=model, gpu_memory=card, lora=16).memory

    assert plan("Qwen/Qwen2.5-7B-Instruct", 80).chosen["sampler"] == "vllm"
    crowded = plan("Qwen/Qwen2.5-7B-Instruct", 24)
    assert crowded.fits and crowded.chosen["sampler"] == "builtin" and "too little room" in crowded.fallback
    on_a_t4 = plan("Qwen/Qwen2.5-1.5B-Instruct", 16)
    assert on_a_t4.fits and on_a_t4.dtype == "float16"


def test_the_rows_are_those_that_the_cache_holds(configs_only):
    """Qwen3-4B has 36 layers of 8 KV heads of 128 numbers, so a token takes 147,456 bytes in bfloat16."""
    settings = {"cache_gb": 11, "sampler": "builtin", "group_size": 1, "prompts": 64, "max_new_tokens": 3968}
    plan = stridewise.check(model="Qwen/Qwen3-4B", lora=8, gpu_memory=80, prompt_tokens=128, settings=settings).memory
    assert plan.rows == 11 * GIB // ((4096 + 2 * 256) * 147_456) == 17  # A group has two further pages.


def test_a_recipe_that_does_not_fit_gets_settings_that_do(configs_only, cli):
    flags = [PAPERS / "stride-ngram.toml", "--gpu-memory", 80, "--sampler", "builtin"]
    code, printed, error = cli("check", *flags)
    assert code == 2 and "does not fit in 80 GiB" in error
    fixes = [line.partition("(")[0].split() for line in printed.partition("It would fit with:\n")[2].splitlines()]
    assert ["lora=16" in fix for fix in fixes] == [True, True, False]
    assert "quantize=nf4" in fixes[1] and "--ranks" in fixes[2]
    for fix in fixes:
        code, printed, _ = cli("check", *flags, *fix, "--json")
        assert code == 0 and json.loads(printed)["memory"]["peak_gb"] <= 80


def test_no_step_is_tried_if_it_cannot_fit_this_machine(tiny_model, tiny_data):
    huge = {"micro_batch_tokens": 2**33, "prompts": 10**6, "max_new_tokens": 1000}
    report = stridewise.check(model=tiny_model, data=tiny_data, settings=huge)
    assert not report.memory.fits and report.groups is None and "no step was tried" in report.warnings[-1]
    assert report.memory.fixes


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--gpu-memory", 24], "Give --model"),
        (["--gpu-memory", 0, "--model", "m"], "Give 1 or more, in GiB"),
        (["--ranks", 2, "--data", "arithmetic"], "Give that too"),
        (["--gpu-memory", 24, "--model", "."], "config.json"),
    ],
)
def test_a_plan_that_cannot_be_made_says_why(cli, flags, said):
    code, _, error = cli("check", *flags)
    assert code == 2 and said in error


def test_the_kv_cache_of_the_probes_is_freed_before_the_update(tiny_model, tiny_data, tmp_path, monkeypatch):
    made, alive, begin, apply = [], [], KVCache.__init__, Optimizer.apply
    monkeypatch.setattr(KVCache, "__init__", lambda own, *more: made.append(weakref.ref(own)) or begin(own, *more))
    monkeypatch.setattr(Optimizer, "apply", lambda *a: alive.extend(own() for own in made) or apply(*a))
    stridewise.train(model=tiny_model, data=tiny_data, method="shape", out=tmp_path / "run", steps=1, max_new_tokens=8)
    assert alive and not any(alive)
