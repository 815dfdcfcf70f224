"""Continue the beginning of a response to its end, and grade the result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from stridewise.core.protocols import Attempt, Env, Sampler, Tokenizer
from stridewise.core.ranks import ALONE, Ranks
from stridewise.core.types import Group, Problem, Request, Rollout, Tokens, Verdict
from stridewise.trainer.rollout import EMPTY, Sampling, extended


@dataclass(frozen=True, eq=False)
class Prefix:
    """The first `tokens` of a response to `prompt`."""

    problem: Problem
    prompt: Tokens
    tokens: Tokens
    parent: Tokens | None = None
    """A sampler may reuse the KV cache of this earlier prompt and response."""


def continue_and_grade(
    prefixes: Sequence[Prefix],
    seeds: Sequence[int],
    sampler: Sampler,
    env: Env,
    tokenizer: Tokenizer,
    sampling: Sampling,
    ranks: Ranks = ALONE,
) -> list[Group]:
    """Return a group for each prefix. Its prompt ends in the prefix, so only the continuations would be trained.

    The prefix counts toward the length limit, and each verdict is that of the whole response.
    """

    def request(prefix: Prefix, seed: int) -> Request:
        room = min(sampling.max_new_tokens, tokenizer.context - len(prefix.prompt)) - len(prefix.tokens)
        prompt, images = np.concatenate([prefix.prompt, prefix.tokens]), prefix.problem.images
        count, stops = sampling.group_size, (tokenizer.stop_ids, tokenizer.until)
        return Request(prompt, count, room, sampling.temperature, seed, *stops, parent=prefix.parent, images=images)

    requests = [request(prefix, seed) for prefix, seed in zip(prefixes, seeds, strict=True)]
    sampled = sampler.sample(requests)
    attempts = [
        Attempt(
            (number, member),
            prefix.problem,
            prefix.prompt,
            extended(EMPTY, prefix.tokens, sample, tokenizer),
            sampling.trainer_state,
        )
        for number, (prefix, samples) in enumerate(zip(prefixes, sampled, strict=True))
        for member, sample in enumerate(samples)
    ]
    verdicts = (verdict for verdict in ranks.spread(attempts, env.respond) if isinstance(verdict, Verdict))
    graded = [
        tuple([replace(Rollout.of(s), text=tokenizer.decode(s.tokens), verdict=next(verdicts)) for s in samples])
        for samples in sampled
    ]
    return [Group(p.problem, r.prompt, own) for p, r, own in zip(prefixes, requests, graded, strict=True)]
