"""The sampler's CUDA path against plain forward passes: pages of 256 tokens, fused LoRA, and graphs."""

from dataclasses import replace

import numpy as np
import pytest
import second_device
import tiny
import torch
from sampling_checks import TOLERANCES, assert_plain, ids, perturb, plain_with_weights
from simulated_gpu import CASES, EXACT_CASES, on_gpu, simulated, warm_up
from vision import seeing

from stridewise.core.arrays import as_tokens
from stridewise.core.problems import Message, Problem
from stridewise.core.samples import Request
from stridewise.engine.actors import sampler_for
from stridewise.engine.learner.scorer import TorchScorer
from stridewise.engine.model import varlen
from stridewise.engine.model.model import load_model
from stridewise.engine.model.source import ModelSource
from stridewise.engine.sampler.generation import Generation
from stridewise.engine.sampler.kv_cache import VARLEN_PAGE, VarlenCache
from stridewise.engine.sampler.scheduler import Scheduler
from stridewise.engine.settings import LearnerSettings, ModelSettings
from stridewise.utils import console

PAGE_GB = VARLEN_PAGE * 2 * 2 * 2 * 8 * 4 / 2**30
"""The tiny model has 2 layers, with keys and values of 2 heads of 8 float32 numbers."""

SHORT = [Request(as_tokens([1, 7, 4]), 3, 8, 1.0, 0), Request(as_tokens([1]), 2, 7, 1.0, 1)]


@pytest.fixture(scope="module", autouse=True)
def _imports(tiny_model):
    warm_up(tiny_model)


def requests_around_page_ends():
    rng = np.random.default_rng(0)
    lengths = [1, 30, VARLEN_PAGE - 6, VARLEN_PAGE, VARLEN_PAGE + 1, 2 * VARLEN_PAGE - 3]
    return [
        Request(rng.integers(3, 12, length), 2, 8 + 3 * seed, 1.0, seed, keep=True)
        for seed, length in enumerate(lengths)
    ]


@pytest.mark.parametrize(("device", "dtype"), CASES)
@on_gpu
def test_responses_and_their_branches_have_the_logprobs_of_a_plain_pass(tiny_model, device, dtype):
    plain = tiny.plain_model(tiny_model)
    sampler = sampler_for(tiny.network(tiny_model, dtype, device))
    requests = requests_around_page_ends()
    results = sampler.sample(requests)
    assert isinstance(sampler._kept_cache, VarlenCache)
    assert_plain(plain, requests, results, TOLERANCES[dtype])

    # The branches need a larger pool, so the graphs of the first call would read the old one.
    wholes = [np.append(request.prompt, samples[0].tokens) for request, samples in zip(requests, results, strict=True)]
    branches = [
        Request(np.append(whole[:-5], [9, 8, 3] * (2 * seed)).astype(int), 2, 7, 1.0, seed, parent=whole)
        for seed, whole in enumerate(wholes)
    ]
    assert_plain(plain, branches, sampler.sample(branches), TOLERANCES[dtype])
    assert sampler._kept_cache.available == sampler._kept_cache.capacity, "no page is left held"


@simulated
def test_no_response_depends_on_its_neighbours_or_on_the_size_of_the_cache(tiny_model):
    model = tiny.network(tiny_model, device=second_device.DEVICE)
    requests = requests_around_page_ends()[:3]
    alone = [ids(sampler_for(model).sample([request]))[0] for request in requests]
    for pages in (0.5, 4, 100):
        assert ids(sampler_for(model, pages * PAGE_GB).sample(requests)) == alone, pages


@pytest.mark.parametrize(("device", "dtype"), EXACT_CASES)
@pytest.mark.parametrize(
    ("kind", "config", "training"),
    [
        ("qwen2", {}, {"lora": 3}),
        ("qwen3", {}, {"lora": 2, "lora_targets": ["q_proj", "v_proj", "up_proj"]}),
        ("mistral", {"sliding_window": 4}, {}),
        ("gemma3_text", {"sliding_window": 4}, {"lora": 2}),
    ],
)
@on_gpu
def test_samples_follow_each_update(tmp_path, kind, config, training, device, dtype):
    folder = tiny.save_model(tmp_path, kind, **config)
    model = tiny.network(folder, dtype, device, **training)
    sampler = sampler_for(model)
    requests = [replace(request, keep=True) for request in SHORT]
    for update in range(2):
        perturb(model, update)
        sampler.refresh()
        assert_plain(plain_with_weights(folder, model), requests, sampler.sample(requests), TOLERANCES[dtype])


@pytest.mark.parametrize(("device", "dtype"), EXACT_CASES)
@on_gpu
def test_two_adapters_take_turns_on_one_copy_of_their_base(tiny_model, device, dtype):
    first = tiny.network(tiny_model, dtype, device, lora=2)
    second = first.twin()
    perturb(first, 1, size=0.1)
    perturb(second, 2, size=0.1)
    samplers = [(model, sampler_for(model)) for model in (first, second)]
    requests = [replace(request, keep=True) for request in SHORT]
    for model, sampler in samplers * 2:
        assert_plain(plain_with_weights(tiny_model, model), requests, sampler.sample(requests), TOLERANCES[dtype])
        fused = sampler._runner._model.module.model.layers[0].self_attn.q_proj.whole
        assert fused._stacked.data_ptr() == first.module.model.layers[0].self_attn.q_proj.base_layer.weight.data_ptr()


@pytest.mark.parametrize(("device", "dtype"), EXACT_CASES)
@on_gpu
def test_an_adapter_on_a_4_bit_base_samples_what_the_learner_computes(tmp_path, device, dtype):
    pytest.importorskip("bitsandbytes")
    folder = tiny.save_model(tmp_path, hidden_size=64, intermediate_size=128, head_dim=16)
    settings = ModelSettings(model=str(folder), dtype=dtype, device=str(device), quantize="nf4")
    model = load_model(ModelSource(settings), settings, LearnerSettings(lora=2))
    model.module.to(device)
    perturb(model)
    [samples] = sampler_for(model).sample(SHORT[:1])
    scores = TorchScorer(model).score([tiny.group([tiny.rollout(s.tokens) for s in samples], SHORT[0].prompt)], 1.0)
    for sample, score in zip(samples, scores, strict=True):
        np.testing.assert_allclose(sample.logprobs, score.logprobs, atol=TOLERANCES[dtype])


@simulated
def test_positions_after_an_image_reach_the_graph(tmp_path):
    folder = seeing.save_model(tmp_path, "qwen2_5_vl")
    problem = Problem("a test", (Message("user", "say 1 ?"),), "1", images=(seeing.noise(0),))
    prompt = ModelSource(ModelSettings(model=str(folder))).tokenizer.render(problem.messages, problem.images)
    sampler = sampler_for(tiny.network(folder, device=second_device.DEVICE))
    [[sample]] = sampler.sample([Request(prompt, 1, 8, 1.0, 0, images=problem.images, keep=True)])
    assert sampler._runner._fixed_steps._graphs._replays
    expected = seeing.Plain(folder).chosen(problem, sample.tokens, 1.0)
    np.testing.assert_allclose(sample.logprobs, expected.detach(), atol=TOLERANCES["float32"])


@simulated
def test_a_kernel_that_misreads_pages_falls_back_to_sdpa_with_one_line(tiny_model, monkeypatch):
    notes = []
    monkeypatch.setattr(console, "note", notes.append)
    attend = varlen.attend
    monkeypatch.setattr(varlen, "attend", lambda query, keys, *rest: attend(query, keys.flip(0), *rest))
    sampler = sampler_for(tiny.network(tiny_model, device=second_device.DEVICE))
    for _ in range(2):
        assert_plain(tiny.plain_model(tiny_model), SHORT, sampler.sample(SHORT))
    [note] = notes
    assert "The sampler's attention falls back to SDPA" in note


def test_short_responses_are_admitted_at_one_page_each_into_a_pool_that_is_already_there():
    cache = VarlenCache(2, 2, 8, torch.float32, torch.device("meta"), size=18 * PAGE_GB * 2**30)
    request = Request(np.full(50, 7), 16, 100, 1.0, 0)
    scheduler = Scheduler(cache, [Generation(request, index, index) for index in range(16)], guided=False)
    pool = cache.layers[0]
    _, rows = scheduler.admit()
    scheduler.attach(rows)
    assert scheduler.reserve() == 100
    cache.flush()
    assert len(scheduler.running) == 16
    assert cache.layers[0] is pool
    assert cache.allocated == 17, "a page for the prompt, and one for each response"


@simulated
def test_experts_decode_in_a_graph_in_16_bits(tmp_path):
    """Every token takes both experts, so that rounding cannot change the router's choice."""
    folder = tiny.save_model(tmp_path, "qwen3_moe", num_experts=2, num_experts_per_tok=2, moe_intermediate_size=16)
    sampler = sampler_for(tiny.network(folder, "bfloat16", second_device.DEVICE, lora=2))
    requests = [replace(SHORT[0], keep=True)]
    assert_plain(tiny.plain_model(folder), requests, sampler.sample(requests), TOLERANCES["bfloat16"])
    assert sampler._runner._fixed_steps._graphs._replays
