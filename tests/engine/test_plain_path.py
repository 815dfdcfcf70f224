"""What the plain path computes, and what it holds in memory, for architectures that the fast path does not serve."""

from dataclasses import replace

import episodes
import numpy as np
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, DynamicCache

from stridewise.core.arrays import as_tokens
from stridewise.core.ranks import ALONE
from stridewise.core.rollouts import rollouts_of
from stridewise.core.samples import Request
from stridewise.engine.actors import sampler_for
from stridewise.engine.learner import passes
from stridewise.engine.learner.learner import TorchLearner
from stridewise.engine.learner.padded_batches import padded_batches
from stridewise.engine.learner.partition import Partition
from stridewise.engine.model import linear_attention, shared_prompts
from stridewise.engine.model.output_layer import logit_rule
from stridewise.engine.sampler import plain as plain_sampler
from stridewise.engine.settings import LearnerSettings

DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), "qwen3_5_text", **tiny.FAMILIES["qwen3_5_text"])


def input_shapes(model):
    """Return a list that gets the [rows, tokens] of each later pass through the model."""
    shapes = []
    model.module.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    return shapes


def watched_sampler(model, cache_gb=None):
    """Return a sampler that has already tried its cache, and the list of its later passes."""
    shapes = input_shapes(model)
    sampler = sampler_for(model, cache_gb)
    sampler.sample([Request(as_tokens([1]), 2, 1, 1.0, 0)])
    shapes.clear()
    return sampler, shapes


def ids(results):
    return [[sample.tokens.tolist() for sample in samples] for samples in results]


def assert_plain(folder, requests, results):
    plain = tiny.plain_model(folder)
    for request, samples in zip(requests, results, strict=True):
        for sample in samples:
            expected = tiny.plain_logprobs(plain, request.prompt, sample.tokens).detach()
            np.testing.assert_allclose(sample.logprobs, expected[range(len(expected)), sample.tokens], atol=1e-4)


def test_a_prompt_is_computed_once_and_a_finished_row_no_more(hybrid):
    model = tiny.network(hybrid)
    sampler, shapes = watched_sampler(model)
    requests = [Request(as_tokens([1, 7, 4, 9, 8][:n]), 6, 20, 1.0, n, frozenset({3, 4})) for n in (5, 2)]
    lengths = np.array([len(sample.tokens) for samples in sampler.sample(requests) for sample in samples])
    assert len(set(lengths)) > 3
    assert shapes == [(2, 5), *(((lengths > drawn).sum(), 1) for drawn in range(1, lengths.max()))]


@pytest.mark.parametrize(
    ("kind", "config", "prefills"),
    [
        ("granite", {}, 1),
        ("qwen3_5_text", tiny.FAMILIES["qwen3_5_text"], 1),
        ("llama", DYNAMIC_ROPE, 3),
        ("minimax", {"num_local_experts": 2}, 1),  # Its cache does not reorder all its state.
        ("rwkv", {}, None),  # Its rows mix when they decode together.
        ("recurrent_gemma", {"block_types": ["recurrent", "attention"]}, None),  # Its layers keep state themselves.
        ("openai-gpt", {}, None),  # It has no cache.
    ],
)
def test_a_response_is_the_same_in_any_batch(tmp_path, monkeypatch, kind, config, prefills):
    monkeypatch.setattr(plain_sampler, "PASSES_PER_UPLOAD", 3)
    folder = tiny.save_model(tmp_path, kind, **config)
    model = tiny.network(folder)
    sampler, shapes = watched_sampler(model)
    requests = [Request(as_tokens([1, 7, 4, 0, 9][:n]), 3, 3 + n, 1.0, n, frozenset({3})) for n in (5, 2, 3)]
    results = sampler.sample(requests)
    if prefills:
        assert sum(width > 1 for _, width in shapes) == prefills
    assert_plain(folder, requests, results)
    assert ids(results) == ids(sampler_for(model, 1e-9).sample(requests))


def test_a_hybrids_batch_fits_the_cache_with_its_recurrent_state(hybrid):
    """One layer has keys and values of 2 heads. The other has 4 states of 8 by 8, and 4 inputs to 64 convolutions."""
    row_bytes = 4 * (10 * 2 * 2 * 8 + 4 * 8 * 8 + 4 * 64)
    model = tiny.network(hybrid)
    sampler, shapes = watched_sampler(model, 3.5 * row_bytes / 2**30)
    sampler.sample([Request(as_tokens([1, 7]), 7, 8, 1.0, 0)])
    assert max(rows for rows, _ in shapes) == 3


@pytest.mark.parametrize(
    ("kind", "config", "scale", "cap"),
    [
        ("gpt_neox", {}, 1, None),
        ("granite", {"logits_scaling": 6.0}, 1 / 6, None),
        ("cohere", {"logit_scale": 0.3}, 0.3, None),
        ("gemma2", {"final_logit_softcapping": 30.0}, 1, 30),
    ],
)
def test_the_scale_and_the_cap_of_the_logits_are_measured(tmp_path, kind, config, scale, cap):
    rule = logit_rule(tiny.network(tiny.save_model(tmp_path, kind, **config), "bfloat16"))
    assert (rule.scale, rule.cap) == pytest.approx((scale, cap))


@pytest.mark.parametrize(
    "change",
    [lambda logits: logits.clamp(-1, 1), lambda logits: logits + torch.arange(12), lambda logits: logits[..., :-1]],
    ids=["hard cap", "bias", "smaller vocabulary"],
)
def test_logits_that_follow_no_rule_are_the_models_own_after_one_line(hybrid, capsys, change):
    model = tiny.network(hybrid)
    plain = tiny.plain_model(hybrid)
    for module in (model.module, plain):
        module.register_forward_hook(lambda _, __, output: replace(output, logits=change(output.logits)))
    capsys.readouterr()
    groups = tiny.random_groups(0, groups=2, size=2, masked=False)
    found = [passes.run_pass(model, [group], 1.0, lambda _, logprobs, __: logprobs.sum())[0] for group in groups]
    assert capsys.readouterr().err.count("holds all of them") == 1

    expected = torch.cat(
        [tiny.plain_logprobs(plain, g.prompt, r.tokens)[range(r.length), r.tokens] for g in groups for r in g.rollouts]
    )
    expected.sum().backward()
    torch.testing.assert_close(torch.cat(found), expected.detach(), atol=1e-5, rtol=0)
    for name, weight in model.trainable().items():
        torch.testing.assert_close(weight.grad, plain.get_parameter(name).grad, atol=2e-4, rtol=1e-3)


class LogitRows(TorchDispatchMode):
    """The most rows of any tensor that has a column for each token of the vocabulary."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary = vocabulary
        self.most = 0

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (self.vocabulary,):
            self.most = max(self.most, result.numel() // self.vocabulary)
        return result


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_moe", "gpt_oss", "gemma4_text"])
def test_an_update_holds_no_full_logits(tmp_path, monkeypatch, kind):
    vocabulary, chunk = 1009, 40
    monkeypatch.setattr(passes, "LOGITS_AT_ONCE", chunk * vocabulary)
    model = tiny.network(tiny.save_model(tmp_path, kind, vocab_size=vocabulary, **tiny.FAMILIES[kind]))
    group = tiny.group([tiny.rollout([3, 4] * length, advantage=np.ones(2 * length)) for length in (50, 30)])
    with LogitRows(vocabulary) as rows:
        TorchLearner(model, LearnerSettings(), 1.0, None).accumulate([group], tiny.loss())
    assert rows.most == chunk


@pytest.mark.parametrize("budget", [1, 30, 60, 1000])
def test_padded_batches_keep_the_order_and_count_their_padding(hybrid, budget):
    model = tiny.network(hybrid, gradient_checkpointing=True)
    logit_rule(model)
    shapes = input_shapes(model)
    groups = episodes.random_episodes()
    batches = list(padded_batches(groups, budget, share_prompts=False))
    assert [rollout for batch in batches for rollout in rollouts_of(batch)] == list(rollouts_of(groups))
    assert budget < 1000 or len(batches) == 1
    for batch in batches:
        passes.run_pass(model, batch, 1.0)
        assert shapes.pop().numel() <= budget or len(list(rollouts_of(batch))) == 1
    assert not shapes, "a micro-batch is one pass"


def test_the_learner_batches_responses_of_about_one_length(hybrid):
    group = tiny.group([tiny.rollout([3] * length) for length in (2, 37, 2, 37, 2, 2)])
    model = tiny.network(hybrid, gradient_checkpointing=True)
    batches = Partition(model, LearnerSettings(micro_batch_tokens=80), ALONE).for_learning([group])
    assert [[rollout.length for rollout in rollouts_of(batch)] for batch in batches] == [[37, 37], [2, 2, 2, 2]]


def test_every_architecture_that_shares_prompts_is_tested():
    assert set(shared_prompts.ARCHITECTURES) <= set(tiny.FAMILIES)


def test_a_hybrids_learner_computes_a_prompt_once_in_each_micro_batch(hybrid):
    model = tiny.network(hybrid)
    logit_rule(model)
    assert shared_prompts.can_share_prompts(model)
    shapes = input_shapes(model)
    group = tiny.group([tiny.rollout([3] * 70, advantage=np.ones(70)) for _ in range(6)], prompt=[7] * 33)
    TorchLearner(model, LearnerSettings(micro_batch_tokens=260), 1.0, None).accumulate([group], tiny.loss())
    assert shapes == [(1, 32), (3, 70)] * 2


@pytest.mark.parametrize("device", tiny.devices())
@pytest.mark.parametrize("whole_responses", [False, True])
def test_a_hybrids_episodes_of_several_rows_have_the_plain_gradient(hybrid, monkeypatch, device, whole_responses):
    monkeypatch.setattr(passes, "LOGITS_AT_ONCE", 5 * len(tiny.WORDS))
    groups = episodes.random_episodes()
    model = tiny.network(hybrid, device=device)
    learner = TorchLearner(model, LearnerSettings(micro_batch_tokens=4000), 1.0, None)
    learner.accumulate(groups, episodes.loss("token", whole_responses))
    assert shared_prompts.can_share_prompts(model)
    found = {name: weight.grad.cpu() for name, weight in model.trainable().items()}
    expected = episodes.plain_gradient(hybrid, groups, "token", whole_responses)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


def test_responses_of_one_token_share_their_prompt_and_keep_their_gradient(hybrid):
    model = tiny.network(hybrid)
    plain = tiny.plain_model(hybrid)
    group = tiny.group([tiny.rollout([3]), tiny.rollout([4])])
    passes.run_pass(model, [group], 1.0, lambda _, logprobs, __: logprobs.sum())
    tiny.plain_logprobs(plain, group.prompt, as_tokens([3]))[0, 3:5].sum().backward()
    for name, weight in model.trainable().items():
        torch.testing.assert_close(weight.grad, plain.get_parameter(name).grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("fault", ["overwrites", "detaches"])
def test_a_cache_that_breaks_the_gradient_is_not_used_after_one_line(hybrid, monkeypatch, capsys, fault):
    def update(cache, states, *args, **kwargs):
        if fault == "detaches" and cache.holds_prompts:
            return states
        kept = states.detach() if fault == "detaches" else states
        return DynamicCache.update_recurrent_state(cache, kept, *args, **kwargs)

    monkeypatch.setattr(shared_prompts._PromptCache, "update_recurrent_state", update)
    model = tiny.network(hybrid)
    assert not shared_prompts.can_share_prompts(model)
    assert not shared_prompts.can_share_prompts(model)
    assert capsys.readouterr().err.count("computes a prompt for each") == 1
    assert all(weight.grad is None for weight in model.module.parameters())


def test_the_sampler_has_the_new_weights_after_a_refresh(tmp_path):
    """The output layer is large enough for the sampler to keep a packed copy of it on a CPU."""
    folder = tiny.save_model(tmp_path, "qwen3_5_text", vocab_size=2048, **tiny.FAMILIES["qwen3_5_text"])
    model = tiny.network(folder)
    sampler, _ = watched_sampler(model)
    model.module.lm_head.weight.data.mul_(3)
    model.module.save_pretrained(tmp_path / "updated")
    sampler.refresh()
    requests = [Request(as_tokens([1, 7, 4]), 2, 3, 1.0, 0)]
    assert_plain(tmp_path / "updated", requests, sampler.sample(requests))


@pytest.mark.parametrize(
    ("kind", "device", "installed", "advice"),
    [
        ("qwen3_5", "cuda", [], "pip install flash-linear-attention causal-conv1d"),
        ("qwen3_5_text", "cuda", ["causal_conv1d"], "pip install flash-linear-attention"),
        ("qwen3_5", "cuda", ["fla", "causal_conv1d"], None),
        ("qwen3_5", "cpu", [], None),
        ("gpt_oss", "cuda", [], None),
    ],
)
def test_one_line_names_the_missing_kernels_on_cuda(monkeypatch, capsys, kind, device, installed, advice):
    monkeypatch.setattr(linear_attention, "find_spec", installed.__contains__)
    linear_attention.note_missing_kernels(AutoConfig.for_model(kind), torch.device(device))
    lines = capsys.readouterr().err.splitlines()
    assert [line.partition(": ")[2] for line in lines] == ([advice] if advice else [])
