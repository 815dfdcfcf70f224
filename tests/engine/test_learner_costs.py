"""What the learner costs, in counts. What it would ask of a GPU is counted on the simulated second device."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import second_device
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from stridewise.engine.learner import correction, gradient, passes
from stridewise.engine.learner.learner import TorchLearner
from stridewise.engine.learner.partition import micro_batches
from stridewise.engine.learner.scorer import TorchScorer
from stridewise.engine.model import model as loading
from stridewise.engine.model import packing
from stridewise.engine.model.logprobs import logits_at_once, token_statistics
from stridewise.engine.model.vocabulary import head_in
from stridewise.engine.settings import LearnerSettings

THREE_ROWS = 3 * len(tiny.WORDS)


def groups(count, **options):
    def unscored(r):
        return replace(r, advantage=r.entropy - 1, entropy=r.entropy * np.nan)

    return [group.with_rollouts(map(unscored, group.rollouts)) for group in tiny.random_groups(0, count, **options)]


@pytest.mark.parametrize("kind", ["ppo", "gspo"])
@second_device.forked
def test_the_host_waits_once_for_all_chunks_and_micro_batches(tiny_model, kind):
    model, reference = (tiny.network(tiny_model, device=second_device.DEVICE) for _ in range(2))
    settings = LearnerSettings(micro_batch_tokens=24)
    learner = TorchLearner(model, settings, 1.0, None, reference)
    with mock.patch.object(passes, "LOGITS_AT_ONCE", THREE_ROWS):
        with second_device.counting() as counts:
            learner.update(groups(2), tiny.loss(kind=kind, kl=0.1), 1)
        assert counts.downloads == 2, counts.calls  # These are the metrics and the gradient's norm.
        with second_device.counting() as counts:
            TorchScorer(model, settings).score(groups(2), 1.0)
        assert counts.downloads == 1, counts.calls


class Casts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._to_copy.default and (kwargs or {}).get("dtype") is torch.bfloat16:
            self.shapes.append(args[0].shape)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("tied", [False, True])
def test_the_head_is_cast_once_and_its_gradient_is_that_of_autocast(tmp_path, monkeypatch, tied):
    def every_chunk(dtype, layer):
        return torch.autocast("cpu", dtype)(layer)

    monkeypatch.setattr(passes, "LOGITS_AT_ONCE", THREE_ROWS)
    folder, casts, gradients = tiny.save_model(tmp_path, tie_word_embeddings=tied), [], []
    for head in (passes.head_in, every_chunk):
        monkeypatch.setattr(passes, "head_in", head)
        model = tiny.network(folder, "bfloat16")
        with Casts() as seen:
            passes.run_pass(model, groups(1), 1.0, lambda _, logprobs, __: logprobs.sum())
        casts.append(seen.shapes.count(model.module.lm_head.weight.shape))
        gradients.append([weight.grad for weight in model.module.parameters()])
    assert casts[0] == 1 and casts[1] > 5
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


def test_the_heads_backward_pass_in_bfloat16_allocates_a_few_rows_at_a_time():
    """Kernels on a CPU make float32 copies of their own, which only the allocator sees."""
    torch.manual_seed(0)
    layer = torch.nn.Linear(96, 50_000, bias=False)
    hidden = torch.randn(96, 96)
    targets = torch.randint(50_000, (96,))
    with torch.autocast("cpu", torch.bfloat16):
        plain = layer(hidden).float().log_softmax(dim=-1)[torch.arange(96), targets]
    [expected] = torch.autograd.grad(plain.sum(), layer.weight)

    layer.weight.grad = torch.zeros_like(layer.weight)
    logprobs, _ = token_statistics(head_in(torch.bfloat16, layer)(hidden), targets, 1.0)
    with torch.profiler.profile(profile_memory=True) as profile:
        logprobs.sum().backward()

    assert max(event.self_cpu_memory_usage for event in profile.events()) <= 4 * logits_at_once("cpu")
    assert (layer.weight.grad - expected).norm() < 0.01 * expected.norm()


def test_long_steps_have_few_attention_shapes_and_a_cpu_pads_no_further():
    """Each step has 256 responses of up to 4,096 tokens. The meta device stands in for a GPU."""

    def shapes(device):
        rng, found = np.random.default_rng(0), []
        for _ in range(32):
            lengths = rng.lognormal(6.3, 0.8, 8).clip(1, 4096).astype(int)
            found.append(
                tiny.group([tiny.rollout(rng.integers(3, 12, n)) for n in lengths], [1] * rng.integers(40, 200))
            )
        rows = [[(g.prompt, [r.tokens for r in g.rollouts]) for g in batch] for batch in micro_batches(found, 4096)]
        blocks = [block for row in rows for block in packing.Packing(row, torch.device(device))._sdpa._blocks]
        return [(block.rows, block.width, len(block.keys) // block.rows) for block in blocks]

    exact, rounded = shapes("cpu"), shapes("meta")
    assert len(set(rounded)) < len(set(exact)) / 3
    assert np.prod(rounded, axis=1).sum() < 1.35 * np.prod(exact, axis=1).sum()


@pytest.mark.parametrize("window", [None, 20])
@second_device.forked
def test_rounded_shapes_change_no_result_and_avoid_cudnn(tmp_path, window):
    """Five responses make six rows. The long prompt's short responses need a mask, and the others do not."""
    folder, rng = tiny.save_model(tmp_path, "mistral", sliding_window=window), np.random.default_rng(0)
    batch = [
        tiny.group([tiny.rollout(rng.integers(3, 12, n)) for n in lengths], rng.integers(3, 12, prompt))
        for prompt, lengths in [(3, [9, 10, 11, 12, 70]), (70, [1, 2, 3, 4, 5])]
    ]
    results, cudnn, attend = [], set(), packing.scaled_dot_product_attention

    def watched(*arguments, **options):
        cudnn.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    for device in ("cpu", second_device.DEVICE):
        model = tiny.network(folder, device=device)
        with mock.patch.object(packing, "scaled_dot_product_attention", watched):
            logprobs, _ = passes.run_pass(model, batch, 1.0, lambda _, logprobs, __: logprobs.mean())
        results.append([logprobs.cpu(), *(weight.grad.cpu() for weight in model.module.parameters())])
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)
    assert cudnn == {False} and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_our_layers_save_less_for_the_same_gradient_and_matmuls(tmp_path, monkeypatch, kind):
    def cost():
        model, saved = tiny.network(folder), {}

        def keep(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with FlopCounterMode(display=False) as counter, torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
            passes.run_pass(model, groups(6), 1.0, lambda _, logprobs, __: logprobs.mean())
        gradients = {name: weight.grad for name, weight in model.module.named_parameters()}
        return gradients, counter.get_total_flops(), sum(t.untyped_storage().nbytes() for t in saved.values())

    folder = tiny.save_model(tmp_path, kind, intermediate_size=4 * tiny.SIZES["hidden_size"])
    ours = cost()
    monkeypatch.setattr(loading, "replace_layers", lambda module: None)
    theirs = cost()
    torch.testing.assert_close(ours[0], theirs[0], atol=1e-6, rtol=1e-4)
    assert list(ours[0]) == list(theirs[0]) and ours[1] == theirs[1] and ours[2] < 0.75 * theirs[2]


@pytest.mark.parametrize(
    ("error", "version", "one_sampler", "extra_passes"),
    [(0.0, 1, True, 0), (0.01, 1, True, 2), (0.0, 0, True, 2), (0.0, 1, False, 2)],
)
def test_an_exact_sampler_spares_the_passes_for_old_logprobs(
    tiny_model, monkeypatch, error, version, one_sampler, extra_passes
):
    def sampled(group):
        def scored(r):
            logprobs, entropy = passes.run_pass(tiny.network(tiny_model), [group.with_rollouts([r])], 1.0)
            r = replace(r, weights_version=version)
            return replace(r, logprobs=logprobs.numpy() + error, entropy=entropy.numpy(), advantage=r.entropy - 1)

        return group.with_rollouts(map(scored, group.rollouts))

    def update():
        learner = TorchLearner(tiny.network(tiny_model), LearnerSettings(lr=0.01), 1.0, None, one_sampler=one_sampler)
        with mock.patch.object(gradient, "run_pass", wraps=passes.run_pass) as counted:
            return learner.update(step, tiny.loss(mini_batches=3), 2), counted.call_count

    step = [sampled(group) for group in tiny.random_groups(0, 3, 10, masked=False)]
    metrics, count = update()
    monkeypatch.setattr(correction, "ROUNDING", -1)
    assert count == 3 + extra_passes and metrics["clip_fraction"] > 0
    assert metrics["logprob_gap"] == pytest.approx(error, abs=1e-6)
    with_passes, count = update()
    assert (with_passes.pop("flops") > metrics.pop("flops")) == (not extra_passes)
    assert (with_passes, count) == (pytest.approx(metrics, abs=1e-5), 5)
