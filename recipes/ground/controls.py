"""Two controls for the proving ground's studies."""

import numpy as np

from stridewise import prefix_values

END = "</s>"
"""This is the ground model's stop token."""


def reward(group):
    """Return A = R, with no baseline at all."""
    return [response.reward for response in group]


def truth(group):
    """Return the true advantage: how much each token changes the chance that the warm-up's grammar ends right.

    The value after the last token is the reward, so a response's advantages add up to its reward minus the value at
    the start.
    """
    return [np.diff([*prefix_values(r.question, [*r.text.split(), END][: len(r.tokens) - 1]), r.reward]) for r in group]
