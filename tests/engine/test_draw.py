"""The draw against a loop over the vocabulary, and the scheduler against a record of its pages. No model runs."""

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

from stridewise.core.samples import Request
from stridewise.engine.sampler.draw import draw_tokens
from stridewise.engine.sampler.generation import sample_with
from stridewise.engine.sampler.kv_cache import PAGE, KVCache
from stridewise.engine.sampler.scheduler import Scheduler

CPU = torch.device("cpu")


def first_to_reach(threshold, logprobs):
    total = 0.0
    for token, logprob in enumerate(logprobs):
        total += np.exp(logprob)
        if total >= threshold:
            return token
    raise AssertionError("the probabilities do not sum to 1")


@pytest.mark.parametrize("guided", [False, True])
def test_a_draw_equals_a_loop_over_the_vocabulary(guided):
    rng = np.random.default_rng(0)
    rows = 60
    logits = rng.normal(size=(rows, 9))
    logits[:, [0, 4, 8]] = -np.inf
    thresholds = rng.random((rows, 3))
    greedy = rng.random((rows, 1)) < 0.3
    temperatures = np.where(greedy, 1.0, rng.uniform(0.3, 2, (rows, 1)))
    bias = 2 * rng.normal(size=logits.shape) * (rng.random((rows, 1)) < 0.5) * guided

    inputs = [torch.tensor(values, dtype=torch.float32) for values in (logits, thresholds, temperatures)]
    drawn = draw_tokens(*inputs, torch.tensor(greedy), torch.tensor(bias, dtype=torch.float32) if guided else None)

    for row, draw in np.ndindex(thresholds.shape):
        policy = log_softmax(logits[row] / temperatures[row])
        proposal = log_softmax(policy + bias[row])
        token = proposal.argmax() if greedy[row, 0] else first_to_reach(thresholds[row, draw], proposal)
        entropy = -sum(np.exp(logprob) * logprob for logprob in policy if np.isfinite(logprob))
        expected = [token, policy[token], entropy, policy[token] - proposal[token]]
        assert [values[row, draw].item() for values in drawn] == pytest.approx(expected, abs=1e-5)
        assert bias[row].any() or drawn.logratios[row, draw] == 0


def test_the_extreme_thresholds_draw_no_impossible_token():
    logits = torch.tensor([[-torch.inf, 0.3, 0.1, -torch.inf]])
    drawn = draw_tokens(logits, torch.tensor([[2.0**-24, 1.0]]), torch.ones(1, 1), None, None)
    assert drawn.tokens.tolist() == [[1, 2]]


def write(cache, pages, start, tokens):
    """Store each token's id as its value, so that a row's pages can be read back as tokens."""
    cache.flush()
    for position, token in enumerate(tokens, start):
        cache.layers[0][1, pages[position // PAGE].slot, 0, position % PAGE, 0] = float(token)


def read(cache, pages, length):
    return cache.layers[0][1, [page.slot for page in pages]].flatten()[:length].tolist()


@pytest.mark.parametrize("pages", [1, 8, 20, 1000])
def test_every_row_reads_its_own_tokens_from_the_pages_that_the_scheduler_gives(pages):
    rng = np.random.default_rng(pages)
    cache = KVCache(1, 1, 1, torch.float32, CPU, size=pages * 2 * PAGE * 4)

    def generate(generations, guide):
        scheduler = Scheduler(cache, generations, guided=False)
        while scheduler.has_work:
            prefixes, admitted = scheduler.admit()
            for prefix in prefixes:
                write(cache, prefix.pages, 0, prefix.tokens)
            for suffix in scheduler.attach(admitted):
                write(cache, suffix.row.pages, suffix.start, suffix.tokens)
            assert scheduler.reserve() >= 1
            for row in scheduler.running:
                write(cache, row.pages, row.cached_length, [row.last_token])
            for row in scheduler.running:
                for generation in row.generations:
                    assert read(cache, row.pages, row.cached_length + 1) == [*row.request.prompt, *generation.tokens]
                    generation.append([int(rng.random() < 0.2)], np.zeros((1, 3)), guide)
            scheduler.advance(1)

    def request(prompt, **more):
        return Request(prompt, int(rng.integers(1, 5)), int(rng.integers(1, 90)), 1.0, 0, keep=True, **more)

    first = [request(rng.integers(2, 99, rng.integers(1, 40))) for _ in range(4)]
    results = sample_with(generate, first, CPU)
    parents = [np.append(r.prompt, samples[0].tokens) for r, samples in zip(first, results, strict=True)]
    branches = [request(np.append(parent[: rng.integers(len(parent))], [7, 7]), parent=parent) for parent in parents]
    results += sample_with(generate, branches, CPU)

    lengths = [[len(sample.tokens) for sample in samples] for samples in results]
    assert lengths == [[r.max_new_tokens] * r.count for r in first + branches]
    assert cache.available == cache.capacity, "no page is left held"
