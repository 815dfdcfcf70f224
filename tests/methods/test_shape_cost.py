"""What shape's probes cost beside long responses, by counting."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from stridewise.core.samples import Request
from stridewise.engine.sampler.generation import Generation
from stridewise.engine.sampler.kv_cache import KVCache
from stridewise.engine.sampler.scheduler import Scheduler

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
PAGE_BYTES = 2 * 16 * 4
"""A page of `cache_of` has a key and a value of one float32 number for each of 16 tokens."""


def test_with_responses_of_2000_tokens_a_float32_step_takes_at_most_1_2_times_grpos_flops(
    tiny_model, tiny_data, monkeypatch
):
    monkeypatch.syspath_prepend(BENCHMARKS)
    step = runpy.run_path(BENCHMARKS / "methods.py")["step"]
    options = SimpleNamespace(
        model=tiny_model, data=tiny_data, prompts=1, tokens=2000, dtype="float32", full_length=True
    )
    grpo = step(options, {"method": "grpo", "group_size": 2, "device": "cpu"})
    shape = step(options, {"method": "shape", "group_size": 2, "device": "cpu"})
    assert grpo["trained_tokens"] == shape["trained_tokens"] == 4000
    assert shape["segments"] == 8
    assert 1 < shape["flops"] / grpo["flops"] <= 1.2


def cache_of(pages):
    return KVCache(1, 1, 1, torch.float32, torch.device("cpu"), size=pages * PAGE_BYTES)


def probes_of(response, cuts, cache):
    requests = [Request(np.append(response[:cut], 0), 4, 8, 1.0, cut, parent=response) for cut in cuts]
    generations = [Generation(request, index, member=0) for request in requests for index in range(4)]
    return Scheduler(cache, generations, guided=False)


def test_an_evicted_response_is_computed_again_only_up_to_its_last_probe():
    response = np.arange(1, 322)
    [prefix], _ = probes_of(response, [50, 100], cache_of(100)).admit()
    assert prefix.tokens.tolist() == response[:100].tolist()


def test_probes_run_together_in_a_cache_that_their_response_has_filled():
    response = np.arange(1, 16 * 40 + 2)
    cache = cache_of(40)
    pages = []
    cache.extend(pages, 0, len(response) - 1)
    cache.keep((response[:-1].tobytes(), ()), pages)
    cache.release(pages)
    to_compute, rows = probes_of(response, [100, 300], cache).admit()
    assert not to_compute
    assert [len(row.generations) for row in rows] == [4, 4]
