"""Rotary frequencies that change with the length, against a forward pass over each token's own context."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

from stridewise.core.arrays import as_tokens
from stridewise.core.samples import Request
from stridewise.engine.actors import sampler_for
from stridewise.engine.learner.learner import TorchLearner
from stridewise.engine.learner.scorer import TorchScorer
from stridewise.engine.settings import LearnerSettings

SWITCH, CONTEXT = 8, 14
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 4.0, 16.0, 64.0], "factor": 2.0}
LONG |= {"original_max_position_embeddings": SWITCH}
MODELS = [
    ("phi3", LONG, {"original_max_position_embeddings": SWITCH}),
    ("llama", LONG, {}),
    ("llama", {"rope_type": "dynamic", "factor": 4.0}, {}),
]


def one_by_one(model, prompt, tokens):
    contexts = (torch.from_numpy(np.concatenate([prompt, tokens[:place]]))[None] for place in range(len(tokens)))
    logits = torch.stack([model(context).logits[0, -1] for context in contexts])
    return logits.log_softmax(-1)[np.arange(len(tokens)), tokens]


@pytest.mark.parametrize(("kind", "rope", "config"), MODELS)
def test_a_token_is_sampled_and_learnt_from_its_own_context_alone(tmp_path, kind, rope, config):
    sizes = {"max_position_embeddings": CONTEXT, "initializer_range": 0.3, **config}
    folder = tiny.save_model(tmp_path, kind, rope_parameters=rope | {"rope_theta": 1e4}, **sizes)
    model, plain = tiny.network(folder), tiny.plain_model(folder)
    lengths = [(3, 2), (3, 11), (6, 3), (7, 3), (8, 1), (8, 6), (9, 5)]
    requests = [Request(as_tokens(np.arange(width) + 3), 1, limit, 1.0, width) for width, limit in lengths]
    sampler, groups = sampler_for(model, None), []
    for request, [sample] in zip(requests, sampler.sample(requests), strict=True):
        expected = one_by_one(plain, request.prompt, sample.tokens)
        expected.sum().neg().backward()
        [scored] = TorchScorer(model).score([tiny.group([tiny.rollout(sample.tokens)], request.prompt)], 1.0)
        for found in (sample, scored):
            np.testing.assert_allclose(found.logprobs, expected.detach(), atol=1e-4)
        rollout = replace(
            tiny.rollout(sample.tokens, weights_version=0), logprobs=sample.logprobs, advantage=np.ones(len(expected))
        )
        groups.append(tiny.group([rollout], request.prompt))

    metrics = TorchLearner(model, LearnerSettings(), 1.0, None).accumulate(groups, tiny.loss(mean="token"))
    assert metrics["logprob_gap"] < 1e-5
    for name, weight in model.trainable().items():
        expected = plain.get_parameter(name).grad / metrics["trained_tokens"]
        torch.testing.assert_close(weight.grad, expected, atol=1e-4, rtol=1e-3)
