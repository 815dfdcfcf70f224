"""The credits of the experiment that are no built-in method. Some are meant to be bad."""

import numpy as np

from stridewise import prefix_values

END = "</s>"
"""The ground model's stop token."""


def _true_advantages(response):
    """Return how much each token changes the chance that the warm-up's grammar ends right."""
    words = [*response.text.split(), END][: len(response.tokens) - 1]
    return np.diff([*prefix_values(response.question, words), response.reward])


def truth(group):
    return [_true_advantages(response) for response in group]


def truth_shuffled(group):
    return [np.random.default_rng(response.tokens).permutation(_true_advantages(response)) for response in group]


def truth_centred(group):
    """Keep all that the truth says inside a response, and nothing that it says between responses."""
    return [advantages - advantages.mean() for advantages in truth(group)]


def times_entropy(group):
    return [response.grpo * response.entropy for response in group]


def low_entropy(group):
    """Give grpo's advantage to all but the fifth of the group's tokens with the highest entropy."""
    threshold = np.percentile(np.concatenate([response.entropy for response in group]), 80)
    return [response.grpo * (response.entropy < threshold) for response in group]


def weak_blame(group):
    return [response.grpo * (0.3 if response.grpo < 0 else 1) for response in group]


def blame_only(group):
    return [response.reward - 1 for response in group]
