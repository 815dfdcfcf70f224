"""Monte Carlo values at the three tokens of a response with the highest entropy.

stridewise train recipes/ground/grpo.toml --method examples/monte_carlo.py:at_forks --out runs/at-forks \\
    --set credit_args.count=8
"""

import numpy as np

from stridewise import Context, Response


def at_forks(group: list[Response], context: Context, count: int = 4) -> list[np.ndarray]:
    """Give each stretch, from one of those tokens to the next, the change that it makes in the expected reward."""
    forks = [np.sort(np.argsort(r.entropy)[-3:]) for r in group]
    prefixes = [(r, place) for r, places in zip(group, forks, strict=True) for place in places]
    sampled = iter(context.continuations(prefixes, count))  # One call lets the sampler batch them all.

    advantages = []
    for r, places in zip(group, forks, strict=True):
        rewards = [[c.reward for c in next(sampled) if c.reward is not None] for _ in places]
        values = [np.mean(known or [r.reward]) for known in rewards]
        advantage = np.zeros(len(r.tokens))  # The tokens before the first fork get nothing.
        for place, change in zip(places, np.diff(values, append=r.reward), strict=True):
            advantage[place:] = change
        advantages.append(advantage)
    return advantages
