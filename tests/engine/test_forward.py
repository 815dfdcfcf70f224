"""The fast path computes what a plain forward pass does, and the plain path takes over where it cannot."""

import numpy as np
import pytest
import tiny
import torch

from stridewise.core.arrays import as_tokens
from stridewise.core.samples import Request
from stridewise.engine.actors import sampler_for
from stridewise.engine.learner.partition import micro_batches
from stridewise.engine.learner.passes import run_pass
from stridewise.engine.model import attention, packing
from stridewise.engine.model.logprobs import token_statistics

WINDOW = {"sliding_window": 5}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], **WINDOW}
FAST = {
    "llama": {},
    "mistral": WINDOW,
    "qwen2": {"use_sliding_window": True, **MIXED},
    "qwen3": {},
    "gemma3_text": MIXED,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "olmo2": {},
    "phi3": WINDOW,
}
PLAIN = {"gemma2": MIXED, "granite": {"logits_scaling": 4.0}, "mamba": {}}


@pytest.fixture(scope="module", params=tiny.devices())
def device(request):
    return request.param


@pytest.fixture(scope="module", params=[*FAST, *PLAIN])
def models(request, tmp_path_factory, device):
    folder = tiny.save_model(tmp_path_factory.mktemp("model"), request.param, **(FAST | PLAIN)[request.param])
    model = tiny.network(folder, device=device)
    assert model.fast == (request.param in FAST)
    return model, tiny.plain_model(folder)


def test_every_fast_architecture_is_tested():
    """Qwen3-MoE is compared in test_families.py."""
    assert set(attention.ARCHITECTURES) <= {*FAST, "qwen3_moe"}


def test_learner_gives_the_plain_logprobs_entropies_and_gradients(models):
    model, plain = models
    groups = tiny.random_groups(0, groups=2, size=3, longest=20)
    logprobs, entropy = run_pass(model, groups, 0.7, lambda _, logprobs, entropy: (logprobs + 0.3 * entropy).sum())

    chosen, entropies = [], []
    for group in groups:
        for r in group.rollouts:
            every = tiny.plain_logprobs(plain, group.prompt, r.tokens, 0.7)[r.mask]
            chosen.append(every[range(r.length), r.tokens[r.mask]])
            entropies.append(-(every.exp() * every).sum(-1))
    (torch.cat(chosen) + 0.3 * torch.cat(entropies)).sum().backward()
    torch.testing.assert_close(logprobs.cpu(), torch.cat(chosen).detach(), atol=1e-5, rtol=0)
    torch.testing.assert_close(entropy.cpu(), torch.cat(entropies).detach(), atol=1e-5, rtol=0)
    for ours, theirs in zip(model.module.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_responses_that_begin_alike_share_those_tokens_and_keep_their_gradient(tmp_path, seed, device):
    """With two words, some responses are equal and some are the beginning of another. One word is the padding."""
    folder = tiny.save_model(tmp_path, "mistral", pad_token_id=3, tie_word_embeddings=bool(seed % 2), **WINDOW)
    model, plain, rng = tiny.network(folder, device=device), tiny.plain_model(folder), np.random.default_rng(seed)
    responses = [rng.integers(3, 5, rng.integers(1, 9)) for _ in range(12)]
    group = tiny.group([tiny.rollout(response) for response in responses], rng.integers(3, 12, 1 + seed))
    weights = torch.from_numpy(rng.normal(size=sum(map(len, responses)))).float()

    logprobs, _ = run_pass(model, [group], 1.0, lambda part, own, _: own @ weights[part].to(device))
    expected = torch.cat([tiny.plain_logprobs(plain, group.prompt, r)[range(len(r)), r] for r in responses])
    (expected @ weights).backward()
    torch.testing.assert_close(logprobs.cpu(), expected.detach(), atol=1e-5, rtol=0)
    for ours, theirs in zip(model.module.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad, atol=2e-4, rtol=1e-4)
    prefixes = {tuple(response[:end]) for response in responses for end in range(1, len(response) + 1)}
    row = packing.Packing([(group.prompt, responses)], torch.device("cpu")).tokens
    assert row.shape[1] == len(group.prompt) + len(prefixes)


@pytest.mark.parametrize("seed", range(4))
def test_prompts_that_begin_alike_share_those_tokens_and_keep_their_gradient(tmp_path, seed, device):
    """After the same system prompt and with two words, some prompts are equal and some are the beginning of another."""
    folder = tiny.save_model(tmp_path, "mistral", **WINDOW)
    model = tiny.network(folder, device=device)
    plain = tiny.plain_model(folder)
    rng = np.random.default_rng(seed)
    system_prompt = rng.integers(3, 12, packing.SHORTEST_SHARED + seed)
    prompts = [np.concatenate([system_prompt, rng.integers(3, 5, rng.integers(1, 6))]) for _ in range(8)]
    groups = [tiny.group([tiny.rollout(rng.integers(3, 12, 4)) for _ in range(2)], prompt) for prompt in prompts]
    weights = torch.from_numpy(rng.normal(size=8 * 2 * 4)).float()

    logprobs, _ = run_pass(model, groups, 1.0, lambda part, found, _: found @ weights[part].to(device))
    pairs = [(group.prompt, rollout.tokens) for group in groups for rollout in group.rollouts]
    expected = torch.cat([tiny.plain_logprobs(plain, prompt, tokens)[range(4), tokens] for prompt, tokens in pairs])
    (expected @ weights).backward()
    torch.testing.assert_close(logprobs.cpu(), expected.detach(), atol=1e-5, rtol=0)
    for ours, theirs in zip(model.module.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad, atol=2e-4, rtol=1e-4)

    beginnings = {tuple(prompt[:end]) for prompt in prompts for end in range(1, len(prompt) + 1)}
    without_responses = [(prompt, []) for prompt in sorted(prompts, key=tuple)]
    assert packing.Packing(without_responses, torch.device("cpu")).tokens.shape[1] == len(beginnings)
    with_images = packing.Packing(without_responses, torch.device("cpu"), has_images=True)
    assert with_images.tokens.shape[1] == sum(map(len, prompts))


@pytest.mark.parametrize("bonus", [0.0, 0.3])
def test_a_nearly_certain_token_keeps_its_gradient_in_bfloat16(bonus):
    """Its probability of 0.9993 rounds to 1."""
    ours, exact = (torch.tensor([[8.0, 0, 0]], dtype=kind, requires_grad=True) for kind in (torch.bfloat16, None))
    logprob, entropy = token_statistics(ours.clone(), torch.tensor([0]), 1.0)
    (logprob + bonus * entropy if bonus else logprob).backward()
    every = exact.log_softmax(dim=-1)
    (every[0, 0] - bonus * (every.exp() * every).sum()).backward()
    torch.testing.assert_close(ours.grad.float(), exact.grad, atol=0, rtol=0.02)


@pytest.mark.parametrize("kind", FAST)
def test_bfloat16_gives_nearly_the_gradient_of_float32(tmp_path, kind, device):
    folder, groups = tiny.save_model(tmp_path, kind, **FAST[kind]), tiny.random_groups(0, longest=20)
    results = []
    for model in (tiny.network(folder), tiny.network(folder, "bfloat16", device)):
        logprobs, _ = run_pass(model, groups, 1.0, lambda _, logprobs, __: logprobs.sum())
        results.append((logprobs.cpu(), torch.cat([w.grad.flatten().cpu() for w in model.module.parameters()])))
    for exact, rounded in zip(*results, strict=True):
        assert (exact - rounded).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("kind", FAST)
def test_a_bfloat16_sampler_gives_nearly_the_plain_logprobs(tmp_path, kind, device):
    """The matmuls of queries, keys and values are fused here, and so are those of the gate and the up projection."""
    folder, prompt = tiny.save_model(tmp_path, kind, **FAST[kind]), as_tokens([1, 7, 4, 11, 8])
    plain = tiny.plain_model(folder)
    for name, weight in plain.named_parameters():
        if name.endswith("bias"):  # they start at zero
            torch.nn.init.normal_(weight, std=0.3)
    plain.save_pretrained(tmp_path / "biased")
    (tmp_path / "biased/model.safetensors").replace(folder / "model.safetensors")
    [samples] = sampler_for(tiny.network(folder, "bfloat16", device)).sample([Request(prompt, 4, 12, 1.0, 0)])
    for sample in samples:
        exact = tiny.plain_logprobs(plain, prompt, sample.tokens, 1.0).detach()[range(12), sample.tokens]
        assert np.abs(sample.logprobs - exact.numpy()).mean() < 0.03


def test_sampler_gives_the_plain_logprobs_and_entropies(models):
    model, plain = models
    prompts = [as_tokens(p) for p in ([1], [1, 7, 4, 11, 8, 8, 9, 3, 5], [1, 7, 3])]
    requests = [Request(p, 5, 14, 0.7, seed, frozenset({tiny.EOS})) for seed, p in enumerate(prompts)]
    for prompt, samples in zip(prompts, sampler_for(model).sample(requests), strict=True):
        for sample in samples:
            every = tiny.plain_logprobs(plain, prompt, sample.tokens, 0.7).detach().numpy()
            np.testing.assert_allclose(sample.logprobs, every[range(len(every)), sample.tokens], atol=2e-5)
            np.testing.assert_allclose(sample.entropy, -(np.exp(every) * every).sum(-1), atol=2e-5)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_long_responses_take_the_causal_kernel_and_agree(tmp_path, kind):
    folder = tiny.save_model(tmp_path, kind, **FAST[kind])
    rng = np.random.default_rng(0)
    group = tiny.group([tiny.rollout(rng.integers(3, 12, n)) for n in (packing.LONG + 90, 3, packing.LONG + 10)])
    plain = tiny.plain_model(folder)
    expected = [tiny.plain_logprobs(plain, group.prompt, r.tokens)[range(r.length), r.tokens] for r in group.rollouts]
    torch.testing.assert_close(run_pass(tiny.network(folder), [group], 1.0)[0], torch.cat(expected), atol=2e-5, rtol=0)


def test_the_plain_path_says_so_in_one_line(tmp_path, capsys):
    tiny.save_model(tmp_path, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    capsys.readouterr()
    assert not tiny.network(tmp_path).fast
    [line] = capsys.readouterr().err.splitlines()
    assert "plain transformers path" in line


def test_temperature_is_applied_once():
    logprobs, _ = token_statistics(torch.tensor([[0.0, np.log(3)]]), torch.tensor([1]), 0.5)
    assert logprobs.item() == pytest.approx(np.log(0.9))


def test_a_large_vocabulary_goes_in_chunks_and_no_logits_are_kept(tmp_path):
    vocabulary, length = 70_000, 1200
    folder = tiny.save_model(tmp_path, vocab_size=vocabulary, num_hidden_layers=1)
    model, plain = tiny.network(folder), tiny.plain_model(folder)
    group = tiny.group([tiny.rollout(np.random.default_rng(0).integers(3, vocabulary, length))])
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
        logprobs, _ = run_pass(model, [group], 1.0, lambda _, logprobs, __: logprobs.sum() / length)
    assert max(kept) < length * vocabulary

    expected = tiny.plain_logprobs(plain, group.prompt, group.rollouts[0].tokens)[
        range(length), group.rollouts[0].tokens
    ]
    expected.mean().backward()
    torch.testing.assert_close(logprobs, expected.detach(), atol=1e-5, rtol=0)
    for ours, theirs in zip(model.module.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=0)


@pytest.mark.parametrize("budget", [1, 15, 40, 1000])
def test_micro_batches_keep_order_and_budget(budget):
    groups = tiny.random_groups(1, groups=5)
    batches = list(micro_batches(groups, budget))
    assert [r for b in batches for g in b for r in g.rollouts] == [r for g in groups for r in g.rollouts]
    for batch in batches:
        tokens = sum(len(g.prompt) + sum(len(r.tokens) for r in g.rollouts) for g in batch)
        assert tokens <= budget or sum(len(g.rollouts) for g in batch) == 1
