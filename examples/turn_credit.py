"""Credit each turn with the rewards from that turn on: stridewise train --method examples/turn_credit.py:to_go ..."""

import numpy as np


def to_go(group, discount=0.9):
    """A turn's advantage is its discounted return, less the mean return of all the group's turns."""
    returns = []
    for response in group:
        rewards = response.turn_rewards
        returns.append([sum(r * discount**k for k, r in enumerate(rewards[turn:])) for turn in range(len(rewards))])
    baseline = np.concatenate(returns).mean()

    for response, of_turns in zip(group, returns, strict=True):
        advantage = np.zeros(len(response.tokens))
        for (start, stop), value in zip(response.turns, of_turns, strict=True):
            advantage[start:stop] = value - baseline
        yield advantage
