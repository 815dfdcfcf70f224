"""A credit of your own: GRPO's advantage, moved toward the tokens at which the policy was unsure.

stridewise train recipes/ground/grpo.toml --method examples/credit.py:by_entropy --out runs/by-entropy
"""

import numpy as np

from stridewise import Response


def by_entropy(group: list[Response]) -> list[np.ndarray]:
    """Gets the responses to one problem. Returns, for each, one number or an array with a number per token."""
    return [r.grpo * r.entropy / (r.entropy[r.mask].mean() + 1e-6) for r in group]
