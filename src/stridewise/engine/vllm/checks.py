"""Compare vLLM's log-probs with those of the model's scorer, since a name or an accepted call proves nothing."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from stridewise.core.problems import Message, Problem
from stridewise.core.protocols import Scorer
from stridewise.core.rollouts import Group, Rollout, rollouts_of
from stridewise.core.samples import Request, Sample
from stridewise.engine.model.model import Model
from stridewise.engine.model.source import ModelSource

TEST_PROMPT = "What is 17 × 23? Say so in words, 日本語 too."
CLEAR_GAP = 0.5
"""How far a test adapter should move a token's log-prob, which is far more than rounding does."""
MOST_DOUBLINGS = 12
"""How often a test adapter's weights may be doubled in order to reach that gap."""


def test_group(source: ModelSource, draw: Callable[[Request], Sequence[Sample]], temperature: float) -> Group:
    """Return a few short responses to the test prompt."""
    prompt = source.tokenizer.render([Message("user", TEST_PROMPT)])
    samples = draw(Request(prompt, count=4, max_new_tokens=16, temperature=temperature, seed=0))
    return Group(Problem("", (), ""), prompt, tuple(map(Rollout.of, samples)))


def logprob_gap(scorer: Scorer, groups: Sequence[Group], temperature: float = 1.0) -> float:
    """Return the mean distance between the log-probs that test groups were sampled with and the scorer's."""
    pairs = zip(rollouts_of(groups), scorer.score(groups, temperature), strict=True)
    distances = [np.abs(rollout.logprobs - scores.logprobs) for rollout, scores in pairs]
    return float(np.concatenate(distances).mean())


def follows_adapter(
    model: Model,
    scorer: Scorer,
    publish: Callable[[], None],
    sample: Callable[[], Sequence[Group]],
    before: Sequence[Group],
) -> list[bool]:
    """Return whether each group of `sample` follows a test adapter. `before` was sampled without one.

    A new adapter has B = 0 and changes nothing, so B is random during the test. The caller must publish again.
    """
    weights = [weight.data for name, weight in model.trainable().items() if ".lora_B." in name]
    originals = [weight.clone() for weight in weights]
    rounding = logprob_gap(scorer, before)

    generator = torch.Generator()
    for weight in weights:
        weight.copy_(torch.randn(weight.shape, generator=generator) * 2**-8)
    for _ in range(MOST_DOUBLINGS):
        moved = logprob_gap(scorer, before)
        if moved > CLEAR_GAP:
            break
        torch._foreach_mul_(weights, 2)

    publish()
    tolerance = max(moved / 3, 2 * rounding)
    follows = [logprob_gap(scorer, [group]) <= tolerance for group in sample()]
    torch._foreach_copy_(weights, originals)
    return follows
