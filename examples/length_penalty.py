"""A length penalty that grows with the step, so that the model first learns to be right and then to be brief.

stridewise train recipes/ground/grpo.toml --method examples/length_penalty.py:growing --out runs/brief \\
    --set credit_args.ramp=50
"""

import numpy as np

from stridewise import Response


def growing(group: list[Response], per_token: float = 0.002, ramp: int = 100) -> np.ndarray:
    """Charge for each token, in full from step `ramp` on, and subtract the group's mean."""
    rewards = np.array([r.reward - per_token * min(r.step / ramp, 1) * r.mask.sum() for r in group])
    return rewards - rewards.mean()
