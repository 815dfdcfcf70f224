"""Continuous batching over the paged KV cache, against plain forward passes."""

from dataclasses import replace

import numpy as np
import pytest
import second_device
import tiny
import torch
from sampling_checks import assert_plain, ids

from stridewise.core.arrays import as_tokens
from stridewise.core.samples import Request
from stridewise.engine.actors import sampler_for
from stridewise.engine.sampler import runner, scheduler
from stridewise.engine.sampler.kv_cache import PAGE, KVCache

TOKEN_BYTES = 2 * 2 * 2 * 8 * 4
"""The tiny model has 2 layers, with keys and values of 2 heads of 8 float32 numbers."""


def cache_gb(tokens):
    return tokens * TOKEN_BYTES / 2**30


def ends_at(length):
    return lambda tokens: len(tokens) == length


def random_requests(rng, count, longest=70):
    return [
        Request(
            rng.integers(3, 12, rng.integers(1, 40)),
            int(rng.integers(1, 5)),
            int(rng.integers(1, longest)),
            float(rng.choice([0.0, 0.2, 1.0])),
            seed,
            until=ends_at(rng.integers(1, longest)),
            keep=True,
        )
        for seed in range(count)
    ]


class Passes:
    """A record of the tokens of each pass through the model, and of the KV cache's largest size in tokens."""

    def __init__(self, patch):
        self.tokens, self.slots, write = [], 0, KVCache.write

        def noting(cache, layer, slots, *rest):
            self.tokens += [] if layer else [len(slots)]
            self.slots = max(self.slots, cache.layers[layer].shape[1] * cache.page_size)
            return write(cache, layer, slots, *rest)

        patch.setattr(KVCache, "write", noting)


@pytest.mark.parametrize("device", tiny.devices())
@pytest.mark.parametrize(("seed", "tokens"), [(0, 1), (1, 160), (2, 400), (3, 100_000)])
def test_any_cache_gives_the_same_samples_and_branches(tiny_model, monkeypatch, device, seed, tokens):
    check_samples_and_branches(tiny_model, monkeypatch, device, seed, tokens)


@second_device.forked
def test_a_device_that_is_read_every_few_tokens_gives_the_same(tiny_model, monkeypatch):
    monkeypatch.setattr(scheduler, "PASSES_AHEAD", 2 * PAGE)
    check_samples_and_branches(tiny_model, monkeypatch, second_device.DEVICE, 2, 400)


@pytest.mark.parametrize(("lora", "released"), [(0, 1354), (4, 2531)])
@second_device.forked
def test_a_token_takes_no_upload_few_downloads_and_half_the_released_kernels(tmp_path, lora, released):
    """The released sampler's counts are for 28 layers. Ours are taken from 1 and 2 layers, which all cost the same."""

    def per_token(layers):
        folder = tiny.save_model(tmp_path / str(layers), "qwen2", num_hidden_layers=layers)
        sampler, totals = sampler_for(tiny.network(folder, "bfloat16", second_device.DEVICE, lora=lora)), []
        for limit in (1, 16, 48):
            with second_device.counting() as counts:
                sampler.sample([Request(as_tokens([1, 7, 4]), 4, limit, 1.0, seed) for seed in range(2)])
            totals.append(np.array([counts.kernels, counts.uploads, counts.downloads]))
        return (totals[2] - totals[1]) / 32

    one, two = per_token(1), per_token(2)
    kernels, uploads, downloads = one + 27 * (two - one)
    assert uploads == 0
    assert downloads <= 1 / 8
    assert kernels <= released / 2


def check_samples_and_branches(tiny_model, monkeypatch, device, seed, tokens):
    monkeypatch.setattr(runner, "PIECE_TOKENS", 11)
    rng, model, plain = (
        np.random.default_rng(seed),
        tiny.network(tiny_model, device=device),
        tiny.plain_model(tiny_model),
    )
    sampler, requests = sampler_for(model, cache_gb(tokens)), random_requests(rng, 5)
    results = sampler.sample(requests)
    assert_plain(plain, requests, results)
    assert ids(results) == ids(sampler_for(tiny.network(tiny_model)).sample(requests[::-1]))[::-1]

    wholes = [np.concatenate([r.prompt, samples[-1].tokens]) for r, samples in zip(requests, results, strict=True)]
    branches = [
        replace(r, prompt=np.append(whole[: rng.integers(len(whole) + 1)], r.prompt), parent=whole)
        for r, whole in zip(random_requests(rng, 10, longest=20), wholes * 2, strict=True)
    ]
    assert_plain(plain, branches, sampler.sample(branches))
    assert sampler._kept_cache.available == sampler._kept_cache.capacity, "no page is left held"


def test_a_full_cache_preempts_and_stays_within_its_size(tiny_model, monkeypatch):
    passes, requests = Passes(monkeypatch), [Request(as_tokens([1, 7, 4]), 6, 120, 1.0, 0)]
    results = sampler_for(tiny.network(tiny_model), cache_gb(400)).sample(requests)
    assert max(passes.tokens) > 2 * PAGE, "a pre-empted row's tokens are computed again"
    assert passes.slots <= 400
    assert_plain(tiny.plain_model(tiny_model), requests, results)


def test_the_work_and_the_memory_follow_the_tokens_sampled_and_not_the_limit(tiny_model, monkeypatch):
    model, passes = tiny.network(tiny_model), Passes(monkeypatch)

    def count(limit, tokens):
        passes.tokens, passes.slots = [], 0
        requests = [Request(as_tokens([1, 7]), 2, limit, 1.0, n, until=ends_at(6 + 6 * (n % 10))) for n in range(20)]
        sampler_for(model, cache_gb(tokens)).sample(requests)
        return len(passes.tokens)

    assert count(300, 640) <= 1.2 * count(60, 640)
    assert count(300, 640) < 40 * 60 / (640 // 60), "fewer passes than batches that are reserved at the true maximum"
    assert count(2000, 10**6) <= 61
    assert passes.slots <= 2 * 40 * 60


def test_probes_use_the_responses_that_are_still_cached_and_refresh_frees_them(tiny_model, monkeypatch):
    sampler, passes = sampler_for(tiny.network(tiny_model), cache_gb(800)), Passes(monkeypatch)
    requests = [Request(as_tokens([1, 3 + n % 9]), 1, 62, 1.0, n, keep=True) for n in range(16)]
    wholes = [np.append(r.prompt, s.tokens) for r, [s] in zip(requests, sampler.sample(requests), strict=True)]
    passes.tokens = []
    sampler.sample([Request(np.append(w[:cut], 9), 1, 1, 1.0, 0, parent=w) for w in wholes for cut in (20, 50)])
    assert 0 < (sum(passes.tokens) - 32) / 63 <= 6, "the cache holds 12 of the 16"
    assert passes.slots <= 800
    sampler.refresh()
    assert sampler._kept_cache is None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_adapter_and_scaled_rotary_positions_decode_as_the_learner_computes(tmp_path, dtype):
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 512}
    model = tiny.network(tiny.save_model(tmp_path, "qwen3", rope_parameters=rope), dtype, lora=2)
    sampler, requests = sampler_for(model), [Request(as_tokens([1, 7, 4]), 2, 20, 1.0, 0)]
    before = ids(sampler.sample(requests))
    for weight in model.trainable().values():
        weight.data += 0.2 * torch.randn_like(weight)
    sampler.refresh()
    results = sampler.sample(requests)
    assert ids(results) != before
    plain = tiny.plain_model(tmp_path)
    plain.load_state_dict(model.adapter.float().merge_and_unload().state_dict())
    assert_plain(plain, requests, results, atol=2e-4 if dtype == "float32" else 0.1)
