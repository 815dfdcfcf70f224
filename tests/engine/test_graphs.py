"""The decoding step in a graph: what a graph needs of it, when it is recorded, and the fallback."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import second_device
import tiny
import torch
from sampling_checks import TOLERANCES, assert_plain
from second_device import DEVICE
from simulated_gpu import EXACT_CASES, ReplayingRecorder, on_gpu, simulated, use_recorder, warm_up

from stridewise.core.arrays import as_tokens
from stridewise.core.samples import Request
from stridewise.engine.actors import sampler_for
from stridewise.engine.sampler import graphs
from stridewise.utils import console

PROMPT = as_tokens([1, 7, 4])


@pytest.fixture(scope="module", autouse=True)
def _imports(tiny_model):
    warm_up(tiny_model)


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def signature(launches):
    """Each kernel with its arguments. A tensor is named by the kernel that made it, or else by its address."""
    makers = {}

    def name(tensor):
        place = makers.get(address(tensor), address(tensor))
        return place, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype

    described = []
    for number, launch in enumerate(launches):
        described.append((launch.op, second_device._mapped(name, [*launch.args, *launch.kwargs.values()])))
        old = {address(tensor) for tensor in launch.inputs}
        makers |= {address(tensor): f"result {number}" for tensor in launch.outputs if address(tensor) not in old}
    return described


@pytest.mark.parametrize("lora", [0, 4])
@simulated
def test_steps_launch_the_same_kernels_on_the_same_buffers_and_none_copies_the_cache(tiny_model, lora):
    steps = []

    class Tracer(ReplayingRecorder):
        def record(self, work):
            def traced():
                with second_device.counting() as counts, second_device.tracing() as launches:
                    output = work()
                assert counts.uploads == counts.downloads == 0
                steps.append(launches)
                return output

            return traced

    use_recorder(Tracer)
    sampler = sampler_for(tiny.network(tiny_model, "bfloat16", DEVICE, lora=lora))
    # The batch shrinks after 16 passes, and its longer rows cross into another page.
    stopped = Request(PROMPT, 3, 24, 1.0, 0, until=lambda tokens: len(tokens) == 5)
    sampler.sample([stopped, Request(np.full(245, 7), 2, 24, 1.0, 1, keep=True)])
    assert len(steps) == 24 - graphs.RECORDED_RUN
    assert all(signature(step) == signature(steps[0]) for step in steps)

    pools = {address(pool) for pool in sampler._kept_cache.layers}
    on_pool = {str(launch.op) for launch in steps[0] if pools & set(map(address, launch.inputs))}
    assert on_pool == {"aten.index_put_.default", "torch_attn._varlen_attn.default"}


@simulated
def test_lora_adds_at_most_a_third_to_the_kernels_of_a_layer(tmp_path):
    graphs.RECORDERS.clear()

    def per_token(layers, lora):
        folder = tiny.save_model(tmp_path / str(layers), "qwen2", num_hidden_layers=layers)
        sampler = sampler_for(tiny.network(folder, "bfloat16", DEVICE, lora=lora))
        totals = []
        for limit in (1, 2, 4):
            with second_device.counting() as counts:
                sampler.sample([Request(PROMPT, 4, limit, 1.0, 0)])
            totals.append(counts.kernels)
        return (totals[2] - totals[1]) / 2

    full, adapted = (per_token(2, lora) - per_token(1, lora) for lora in (0, 4))
    assert full < adapted <= full * 4 / 3


@pytest.mark.parametrize(("device", "dtype"), EXACT_CASES)
@on_gpu
def test_each_batch_size_is_recorded_once_and_nothing_outlives_the_pool(tiny_model, monkeypatch, device, dtype):
    replays = []

    class Noting(graphs.RECORDERS[torch.device(device).type]):
        def record(self, work):
            replay = super().record(work)
            replays.append(weakref.ref(replay))
            return replay

    monkeypatch.setitem(graphs.RECORDERS, torch.device(device).type, Noting)
    sampler = sampler_for(tiny.network(tiny_model, dtype, device))
    # The batch has 9 rows, then 7, and then 2.
    requests = [Request(PROMPT, count, limit, 1.0, limit) for count, limit in [(2, 5), (5, 20), (2, 36)]]
    assert_plain(tiny.plain_model(tiny_model), requests, sampler.sample(requests), TOLERANCES[dtype])
    assert len(replays) == 2
    assert not any(replay() for replay in replays)

    sampler.sample([replace(requests[0], keep=True)])
    pool = weakref.ref(sampler._kept_cache.layers[0])
    assert replays[-1]()
    sampler.refresh()
    assert pool() is None
    assert replays[-1]() is None


class Stale(ReplayingRecorder):
    def record(self, work):
        output = work()
        return lambda: output


@pytest.mark.parametrize(("fault", "reason"), [("stale", "other results"), ("host read", "not permitted")])
@simulated
def test_a_graph_that_is_wrong_or_cannot_be_recorded_falls_back_with_one_line(tiny_model, monkeypatch, fault, reason):
    notes = []
    monkeypatch.setattr(console, "note", notes.append)
    model = tiny.network(tiny_model, device=DEVICE)
    if fault == "stale":
        use_recorder(Stale)
    else:
        model.module.model.embed_tokens.register_forward_hook(lambda _, tokens, __: tokens[0].tolist() and None)
    sampler = sampler_for(model)
    requests = [Request(PROMPT, 3, 8, 1.0, 0)]
    for _ in range(2):
        assert_plain(tiny.plain_model(tiny_model), requests, sampler.sample(requests))
        sampler.refresh()
    [note] = notes
    assert "without CUDA graphs" in note
    assert reason in note
