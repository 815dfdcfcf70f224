"""Graphs that outlast an update, since the sampler keeps its pool and takes new weights in place."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import second_device
import tiny
import torch
from sampling_checks import TOLERANCES, assert_plain, ids, perturb, plain_with_weights
from second_device import DEVICE
from simulated_gpu import CASES, EXACT_CASES, on_gpu, simulated, warm_up

from stridewise.core.arrays import as_tokens
from stridewise.core.samples import Request
from stridewise.engine.actors import actor_for, sampler_for
from stridewise.engine.learner import gradient
from stridewise.engine.sampler import graphs
from stridewise.engine.settings import LearnerSettings
from stridewise.utils import console

CACHE_GB = 0.001
REQUESTS = [Request(as_tokens([1, 7, 4]), 3, 8, 1.0, 0)]


@pytest.fixture(scope="module", autouse=True)
def _imports(tiny_model):
    warm_up(tiny_model)


def noted_graphs(monkeypatch, device):
    """Return a list that gets a weak reference to each graph, and one that gets an entry for each replay."""
    recorded = []
    replayed = []

    class Noting(graphs.RECORDERS[torch.device(device).type]):
        def record(self, work):
            replay = super().record(work)
            recorded.append(weakref.ref(replay))
            return lambda: replayed.append(1) or replay()

    monkeypatch.setitem(graphs.RECORDERS, torch.device(device).type, Noting)
    return recorded, replayed


def actor_of(model, **settings):
    return actor_for(model, LearnerSettings(lr=0.02, keep_graphs=True, **settings), 1.0, CACHE_GB, False)


def learn(actor, step):
    groups = [
        group.with_rollouts(tiny.rollout(r.tokens, advantage=r.entropy - 1) for r in group.rollouts)
        for group in tiny.random_groups(step, 2, 2)
    ]
    actor.learner.update(groups, tiny.loss(), step)
    actor.learner.publish()


@pytest.mark.parametrize(("device", "dtype"), CASES)
@pytest.mark.parametrize("lora", [0, 4])
@on_gpu
def test_the_first_steps_graph_gives_each_later_steps_logprobs(tmp_path, monkeypatch, lora, device, dtype):
    recorded, replayed = noted_graphs(monkeypatch, device)
    folder = tiny.save_model(tmp_path, "qwen2")
    model = tiny.network(folder, dtype, device, lora=lora)
    actor = actor_of(model, lora=lora)
    long_prompt = [Request(np.full(260, 7), 4, 8, 1.0, 1, keep=True)]
    actor.sampler.sample(long_prompt)
    for step, requests in enumerate([REQUESTS, long_prompt], start=1):
        before = plain_with_weights(folder, model)
        learn(actor, step)
        replayed.clear()
        samples = actor.sampler.sample(requests)
        assert (len(recorded), len(replayed)) == (1, 8)
        assert_plain(plain_with_weights(folder, model), requests, samples, TOLERANCES[dtype])
        with pytest.raises(AssertionError):
            assert_plain(before, requests, samples, TOLERANCES[dtype])


@simulated
def test_new_weights_go_into_the_same_buffers_and_give_a_new_samplers_tokens(tmp_path):
    model = tiny.network(tiny.save_model(tmp_path, "qwen2"), "bfloat16", DEVICE)
    sampler = sampler_for(model, CACHE_GB, keep_graphs=True)
    sampler.sample(REQUESTS)
    perturb(model)
    with second_device.tracing() as launches:
        sampler.refresh()
    assert {str(launch.op) for launch in launches} == {"aten.copy_.default"}

    [kept] = sampler.sample(REQUESTS)
    [fresh] = sampler_for(model, CACHE_GB).sample(REQUESTS)
    assert ids([kept]) == ids([fresh])
    assert all(np.array_equal(ours.logprobs, theirs.logprobs) for ours, theirs in zip(kept, fresh, strict=True))


@simulated
def test_a_weight_that_has_moved_is_found_at_the_first_replay(tiny_model, monkeypatch):
    notes = []
    monkeypatch.setattr(console, "note", notes.append)
    model = tiny.network(tiny_model, device=DEVICE)
    sampler = sampler_for(model, CACHE_GB, keep_graphs=True)
    sampler.sample(REQUESTS)
    sampler.sample([replace(REQUESTS[0], count=6)])  # The pool grows, which is no fault.
    assert not notes
    norm = model.module.model.norm.weight
    norm.data = 2 * norm.data
    sampler.refresh()
    assert_plain(plain_with_weights(tiny_model, model), REQUESTS, sampler.sample(REQUESTS))
    [note] = notes
    assert "without CUDA graphs" in note


@pytest.mark.parametrize(("device", "dtype"), EXACT_CASES)
@on_gpu
def test_an_update_that_runs_out_of_memory_first_takes_the_samplers(tiny_model, monkeypatch, device, dtype):
    recorded, _ = noted_graphs(monkeypatch, device)
    warnings = []
    monkeypatch.setattr(console, "warn", warnings.append)
    model = tiny.network(tiny_model, dtype, device)
    actor = actor_of(model)
    actor.sampler.sample(REQUESTS)
    pool = weakref.ref(actor.sampler._builtin._fixed_cache.layers[0])
    run_pass = gradient.run_pass

    def needing_all_memory(*arguments):
        if pool() is not None or any(graph() for graph in recorded):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return run_pass(*arguments)

    monkeypatch.setattr(gradient, "run_pass", needing_all_memory)
    for step in (1, 2):
        learn(actor, step)
        assert_plain(plain_with_weights(tiny_model, model), REQUESTS, actor.sampler.sample(REQUESTS), TOLERANCES[dtype])
    [warning] = warnings
    assert "without the sampler's cache" in warning
