"""The fast path with images computes what transformers' own processor and forward pass do."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from vision import seeing
from vision.seeing import noise

from stridewise.core.arrays import as_tokens
from stridewise.core.problems import Message, Problem
from stridewise.core.rollouts import Group
from stridewise.core.samples import Request
from stridewise.engine.actors import actor_for, sampler_for
from stridewise.engine.learner.partition import micro_batches
from stridewise.engine.learner.passes import run_pass
from stridewise.engine.learner.scorer import TorchScorer
from stridewise.engine.model import image_processor, vision
from stridewise.engine.model.model import load_model
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import LearnerSettings, ModelSettings
from stridewise.methods.ngram.credit import NgramSettings, find_patterns
from stridewise.utils.errors import InputError


def problem(text, *images):
    return Problem("a test", (Message("user", text),), "1", images=images)


PROBLEMS = [
    problem("say 1 ?", noise(0)),
    problem("say 1 ?", noise(1)),  # the same ids as the first
    problem("say 2 and 3 ?"),
    problem("say <image> 0 <image> ?", noise(2, 17, 50), noise(3, 60, 20), noise(2, 17, 50)),
]
ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": seeing.TILE}}


def loaded(folder, image_size=None, dtype="float32", **training):
    settings = ModelSettings(model=str(folder), dtype=dtype, device="cpu", image_size=image_size)
    source = ModelSource(settings)
    return load_model(source, settings, LearnerSettings(**training)), source.tokenizer


def plain_of(folder):
    return seeing.Plain(folder, **({} if "qwen" in folder.name else ONE_TILE))


def request_for(problem, tokenizer, count=3, length=8, **more):
    return Request(
        tokenizer.render(problem.messages, problem.images), count, length, 0.7, 0, images=problem.images, **more
    )


def groups_of(tokenizer):
    """Responses of any tokens, placeholders among them."""
    rng = np.random.default_rng(0)

    def response(reward):
        tokens = np.append(rng.integers(3, len(seeing.WORDS), rng.integers(1, 6)), [12, 13, 5])
        return tiny.rollout(tokens, reward, advantage=np.full(len(tokens), reward - 0.5))

    return [Group(p, tokenizer.render(p.messages, p.images), (response(0.0), response(1.0))) for p in PROBLEMS]


def count_encodings(model):
    seen = Counter()
    model.module.get_encoder("image").register_forward_hook(lambda *_: seen.update(["tower"]))
    return seen


def test_every_family_is_tested():
    assert set(image_processor.FAMILIES) == set(seeing.KINDS)


@pytest.mark.parametrize(
    ("kind", "size", "sizing"),
    [
        ("idefics3", None, ONE_TILE),
        ("idefics3", 48, {"size": {"longest_edge": 48}}),
        ("smolvlm", 32, {"size": {"longest_edge": 32}}),
        ("qwen2_5_vl", None, {}),
        ("qwen2_5_vl", 24, {"size": {"shortest_edge": 128, "longest_edge": 576}}),
    ],
)
def test_ids_logprobs_and_gradients_are_those_of_a_plain_pass(vision_models, kind, size, sizing):
    model, tokenizer = loaded(vision_models[kind], size, freeze_vision=False, gradient_checkpointing=size == 24)
    plain, groups = seeing.Plain(vision_models[kind], **sizing), groups_of(tokenizer)
    assert model.fast
    assert [g.prompt.tolist() for g in groups] == [plain.prompt(p)["input_ids"][0].tolist() for p in PROBLEMS]

    logprobs, _ = run_pass(model, groups, 0.7, lambda _, logprobs, __: logprobs.sum())
    expected = torch.cat([plain.chosen(g.problem, r.tokens, 0.7) for g in groups for r in g.rollouts])
    expected.sum().backward()
    torch.testing.assert_close(logprobs, expected.detach(), atol=2e-5, rtol=0)
    for ours, theirs in zip(model.module.parameters(), plain.model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=5e-4, rtol=1e-3)

    results = sampler_for(model).sample([request_for(p, tokenizer) for p in PROBLEMS])
    for p, samples in zip(PROBLEMS, results, strict=True):
        for sample in samples:
            every = plain.logprobs(p, sample.tokens, 0.7).detach().numpy()
            np.testing.assert_allclose(sample.logprobs, every[range(len(every)), sample.tokens], atol=2e-5)
            np.testing.assert_allclose(sample.entropy, -(np.exp(every) * every).sum(-1), atol=2e-5)


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_5_vl"])
def test_placeholders_are_counted_as_the_processor_does_for_any_shape(vision_models, kind):
    tokenizer = ModelSource(ModelSettings(model=str(vision_models[kind]), image_size=48)).tokenizer
    limits = {"longest_edge": 48} if kind == "idefics3" else {"shortest_edge": 128, "longest_edge": 48**2}
    plain = seeing.Plain(vision_models[kind], size=limits)
    for width, height in [(1, 1), (200, 1), (3, 90), *np.random.default_rng(0).integers(2, 120, (25, 2))]:
        p = problem("?", noise(0, width, height))
        assert tokenizer.render(p.messages, p.images).tolist() == plain.prompt(p)["input_ids"][0].tolist()


def test_swapping_the_image_changes_the_logprobs_also_past_a_kept_parent(vision_model):
    (model, tokenizer), plain = loaded(vision_model), plain_of(vision_model)
    sampler, first = sampler_for(model), request_for(PROBLEMS[0], tokenizer, count=1, keep=True)
    [[parent]] = sampler.sample([first])
    whole = np.concatenate([first.prompt, parent.tokens])
    probes = [
        replace(first, prompt=np.append(whole[:-3], 9), parent=root, images=p.images)
        for root in (whole, whole[:4], np.append(3, whole))  # the last two are of no use, and must do no harm
        for p in PROBLEMS[:2]
    ]
    for p, [sample] in zip(PROBLEMS[:2] * 3, sampler.sample(probes), strict=True):
        expected = plain.chosen(p, np.concatenate([parent.tokens[:-3], [9], sample.tokens]), 0.7)
        np.testing.assert_allclose(sample.logprobs, expected[-len(sample.tokens) :].detach(), atol=2e-5)

    groups = [Group(p, first.prompt, (tiny.rollout([4, 5, 6]),)) for p in PROBLEMS[:2]]
    scores = TorchScorer(model).score(groups, 0.7)
    for p, score in zip(PROBLEMS[:2], scores, strict=True):
        np.testing.assert_allclose(score.logprobs, plain.chosen(p, as_tokens([4, 5, 6]), 0.7).detach(), atol=2e-5)
    assert np.abs(scores[0].logprobs - scores[1].logprobs).max() > 0.01


def test_a_frozen_tower_encodes_each_image_once_and_does_not_change(vision_model):
    model, tokenizer = loaded(vision_model)
    before = {name: weight.clone() for name, weight in model.module.named_parameters()}
    seen, settings = count_encodings(model), LearnerSettings(lr=0.01, micro_batch_tokens=10)
    actor = actor_for(model, settings, 0.7, None, needs_reference=True)
    for step in (1, 2):
        actor.sampler.sample([request_for(p, tokenizer) for p in PROBLEMS])
        actor.learner.update(groups_of(tokenizer), tiny.loss(kl=0.1), step)
        actor.learner.publish()
    assert seen["tower"] == 4
    still = {name for name, weight in model.module.named_parameters() if torch.equal(weight, before[name])}
    assert still == {name for name in before if any(part in name for part in ("vision_model", "connector", "visual"))}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("lora", [0, 2])
def test_the_sampler_follows_a_tower_that_learns(vision_model, dtype, lora):
    model, tokenizer = loaded(vision_model, dtype=dtype, freeze_vision=False, lora=lora)
    actor = actor_for(model, LearnerSettings(lr=0.03), 0.7, None, needs_reference=False)
    request, image = request_for(PROBLEMS[0], tokenizer, count=1), list(PROBLEMS[0].images)
    actor.sampler.sample([request])
    with model.autocast():
        before = model.vision.features(model.module, image)
    actor.learner.update(groups_of(tokenizer), tiny.loss(), 1)
    actor.learner.publish()
    with model.autocast():
        assert (model.vision.features(model.module, image) - before).abs().max() > 0.05
    [[sample]] = actor.sampler.sample([request])
    learnt, _ = run_pass(model, [Group(PROBLEMS[0], request.prompt, (tiny.rollout(sample.tokens),))], 0.7)
    np.testing.assert_allclose(sample.logprobs, learnt, atol=2e-5 if dtype == "float32" else 0.03)


def test_image_tokens_get_no_gradient_and_lie_in_no_ngram(vision_model):
    model, tokenizer = loaded(vision_model)
    prompt, placeholder = (
        tokenizer.render(PROBLEMS[0].messages, PROBLEMS[0].images),
        model.module.config.image_token_id,
    )
    responses = [
        tiny.rollout(t, r, advantage=np.full(4, r - 0.5)) for t, r in (([4, 5, 6, 7], 1.0), ([7, 6, 5, 4], 0.0))
    ]
    group = Group(PROBLEMS[0], prompt, tuple(responses))
    metrics = actor_for(model, LearnerSettings(), 1.0, None, False).learner.accumulate([group], tiny.loss())
    assert metrics["trained_tokens"] == 8 and (prompt == placeholder).sum() >= 4
    gradient = model.module.get_input_embeddings().weight.grad
    assert not gradient[placeholder].any() and gradient[5].any()
    found = find_patterns(group, NgramSettings())
    assert sorted(found.patterns.tolist()) == [[4, 5, 6], [5, 6, 7], [6, 5, 4], [7, 6, 5]]


def test_a_large_image_is_not_computed_again_for_each_response():
    group = Group(PROBLEMS[0], np.zeros(1100, np.int64), tuple(tiny.rollout([4] * 60) for _ in range(8)))
    assert len(list(micro_batches([group], 1024))) == 1


def test_the_cache_forgets_the_image_that_was_used_longest_ago(vision_model, monkeypatch):
    def encodings(*seeds):
        before = seen["tower"]
        features = model.vision.features(model.module, [noise(seed) for seed in seeds])
        return seen["tower"] - before, features.nbytes

    model, _ = loaded(vision_model)
    seen = count_encodings(model)
    monkeypatch.setattr(vision, "CACHE_BYTES", encodings(0, 1)[1])
    model = replace(model, vision=replace(model.vision, cache=vision.feature_cache()))
    assert [encodings(seed)[0] for seed in (0, 1, 0, 2, 0, 1)] == [1, 1, 0, 1, 0, 1]


def test_a_size_that_the_model_cannot_take_and_a_typed_placeholder_are_refused(vision_models):
    with pytest.raises(InputError, match=r"^This model cannot take image_size=8\. Give 16 for one tile, or a mult"):
        ModelSource(ModelSettings(model=str(vision_models["idefics3"]), image_size=8))
    tokenizer = ModelSource(ModelSettings(model=str(vision_models["qwen2_5_vl"]))).tokenizer
    with pytest.raises(InputError, match="Take that token out"):
        tokenizer.render([Message("user", "say <|image_pad|>")], [noise(0)])
