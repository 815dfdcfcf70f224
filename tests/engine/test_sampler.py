import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from scipy.stats import chisquare

from stridewise.core.arrays import as_tokens
from stridewise.core.env import Env, Observation
from stridewise.core.problems import Message
from stridewise.core.samples import Request
from stridewise.core.verdicts import Reason, Verdict
from stridewise.engine.actors import sampler_for
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import ModelSettings
from stridewise.trainer.play import Sampling
from stridewise.trainer.rollout import roll_out
from stridewise.utils.errors import RunError

PROMPT = as_tokens([1, 7, 4, 11])
STOP = frozenset({tiny.EOS})


@pytest.fixture(scope="module", params=tiny.devices())
def model(request, tiny_model):
    return tiny.network(tiny_model, device=request.param)


def ids(results):
    return [[sample.tokens.tolist() for sample in samples] for samples in results]


def tokenizer_of(folder, **settings):
    return ModelSource(ModelSettings(model=str(folder), **settings)).tokenizer


def test_sequences_follow_the_exact_distribution(model, tiny_model):
    plain, count = tiny.plain_model(tiny_model), 30_000
    [samples] = sampler_for(model).sample([Request(PROMPT, count, 2, 0.8, 0, STOP)])
    seen = Counter(tuple(sample.tokens.tolist()) for sample in samples)
    exact = {}
    for pair in itertools.product(range(len(tiny.WORDS)), repeat=2):
        sequence = pair[:1] if pair[0] == tiny.EOS else pair
        logprobs = tiny.plain_logprobs(plain, PROMPT, as_tokens(sequence), 0.8)
        exact[sequence] = logprobs[range(len(sequence)), sequence].sum().exp().item()
    assert set(seen) <= set(exact)
    expected = np.array(list(exact.values()))
    assert chisquare([seen[sequence] for sequence in exact], count * expected / expected.sum()).pvalue > 0.001


def test_samples_depend_on_the_seed_and_not_on_batching(model):
    requests = [Request(PROMPT[: 1 + seed % 4], 4, 6 + seed, 1.0, seed, STOP) for seed in range(7)]
    together = ids(sampler_for(model).sample(requests))
    assert together == [ids(sampler_for(model).sample([request]))[0] for request in requests]
    assert together == ids(sampler_for(model, cache_gb=1e-5).sample(requests))  # a few rows at a time
    assert len({tuple(tokens) for tokens in together[0]}) > 1
    assert together[0] != ids(sampler_for(model).sample([replace(requests[0], seed=99)]))[0]


def test_too_little_memory_names_the_fix(model):
    with pytest.raises(RunError, match=r"not enough memory to sample\. Lower cache_gb"):
        sampler_for(model).sample([Request(PROMPT, 1, 2**50, 1.0, 0)])


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_large_layers_agree_when_packed_or_transposed(tmp_path, bias, trained):
    folder = tiny.save_model(tmp_path, intermediate_size=2048, mlp_bias=bias)
    model, plain = tiny.network(folder), tiny.plain_model(folder)
    model.module.requires_grad_(trained)
    sampler = sampler_for(model)
    sampler.sample([Request(PROMPT, 20, 2, 1.0, 0)])
    for module in (model.module, plain):
        torch.manual_seed(0)
        for weight in module.parameters():
            weight.data += 0.02 * torch.randn_like(weight)
    if trained:  # A frozen float32 weight is never copied.
        sampler.refresh()
    for sample in sampler.sample([Request(PROMPT, 20, 6, 1.0, 0)])[0]:
        expected = tiny.plain_logprobs(plain, PROMPT, sample.tokens)[range(6), sample.tokens]
        np.testing.assert_allclose(sample.logprobs, expected.detach(), atol=1e-4)


def test_greedy_takes_the_likeliest_token(model, tiny_model):
    [[sample]] = sampler_for(model).sample([Request(PROMPT, 1, 10, 0.0, 0)])
    likeliest = tiny.plain_logprobs(tiny.plain_model(tiny_model), PROMPT, sample.tokens).argmax(-1)
    assert sample.tokens.tolist() == likeliest.tolist()


def test_any_stop_id_ends_a_response_even_at_the_limit(model):
    [samples] = sampler_for(model).sample([Request(PROMPT, 300, 2, 1.0, 0, frozenset({2, 7}))])
    assert {(len(s.tokens), int(s.tokens[-1])) for s in samples if not s.cut_off} == {(1, 2), (1, 7), (2, 2), (2, 7)}
    assert all(len(s.tokens) == 2 and not {2, 7} & set(s.tokens.tolist()) for s in samples if s.cut_off)


@pytest.mark.parametrize("kind", ["llama", "granite"])
def test_the_models_own_sampling_settings_are_ignored(tmp_path, kind):
    narrow = {"do_sample": True, "top_k": 1, "repetition_penalty": 1.3}
    folders = tiny.save_model(tmp_path / "a", kind), tiny.save_model(tmp_path / "b", kind, generation=narrow)
    first, second = (ids(sampler_for(tiny.network(f)).sample([Request(PROMPT, 6, 10, 1.0, 0, STOP)])) for f in folders)
    assert first == second


@pytest.mark.parametrize("keep", [True, False])
def test_a_branch_from_a_parent_equals_plain_prompting(model, keep):
    sampler = sampler_for(model)
    [parents] = sampler.sample([Request(PROMPT, 4, 12, 1.0, 3, keep=keep)])
    wholes = [np.concatenate([PROMPT, parent.tokens]) for parent in parents]
    requests = [
        Request(np.concatenate([whole[:cut], as_tokens([9, 8][: cut % 3])]), 3, 5, 1.0, cut, STOP, parent=whole)
        for whole in wholes
        for cut in (2, 4, 9, len(whole))
    ]
    branched, plain = sampler.sample(requests), sampler_for(model).sample([replace(r, parent=None) for r in requests])
    assert ids(branched) == ids(plain)
    for ours, theirs in zip(itertools.chain(*branched), itertools.chain(*plain), strict=True):
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-5)


@pytest.mark.parametrize(
    "template", [None, "{{ bos_token }}{% for m in messages %} {{ m.content }} </s>{% endfor %} so"]
)
def test_a_prompt_has_one_bos(tmp_path, template):
    tokenizer = tokenizer_of(tiny.save_model(tmp_path, template=template))
    prompt = tokenizer.render([Message("user", "say 1")]).tolist()
    assert prompt[:3] == [tiny.BOS, 7, 4]
    assert prompt.count(tiny.BOS) == 1


def test_stop_ids_come_from_the_config_and_the_template(tmp_path):
    template = "{% for m in messages %}{{ m.content }} <s> {% endfor %}{{ extra }}"
    folder = tiny.save_model(tmp_path, template=template, generation={"eos_token_id": [2, 7]})
    tokenizer = tokenizer_of(folder, chat_template_kwargs={"extra": "now"})
    assert tokenizer.stop_ids == {1, 2, 7}
    assert tokenizer.render([Message("user", "say")]).tolist() == [7, 1, 8]


def test_turns_keep_their_ids_and_replies_are_masked(model, tiny_model):
    class Tool(Env):
        def prompt(self, problem):
            return PROMPT[:3]

        def has_turns(self, problem):
            return True

        def respond(self, attempts):
            return [
                Observation(as_tokens([9] * 4)) if a.rollout.turns == 1 else Verdict.of(Reason.RIGHT) for a in attempts
            ]

    tokenizer = tokenizer_of(tiny_model)
    tokenizer.stop_ids = frozenset()
    [group] = roll_out([tiny.PROBLEM], [0], sampler_for(model), Tool(), tokenizer, Sampling(3, 2, 1.0))
    for r in group.rollouts:
        assert r.mask.tolist() == [1, 1, 0, 0, 0, 0, 1, 1]
        assert r.tokens[2:6].tolist() == [9] * 4
        expected = tiny.plain_logprobs(tiny.plain_model(tiny_model), group.prompt, r.tokens)[range(8), r.tokens]
        np.testing.assert_allclose(r.logprobs[r.mask], expected.detach()[r.mask], atol=1e-5)
