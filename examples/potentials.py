"""A credit from SHAPE's potentials, with a discount of its own.

stridewise train recipes/ground/grpo.toml --method examples/potentials.py:discounted --out runs/discounted \\
    --set credit_args.gamma=0.7 --set shape.segments=4
"""

import numpy as np

from stridewise import Response


def discounted(group: list[Response], gamma: float = 0.5, alpha: float = 0.3) -> list[np.ndarray]:
    """Add to GRPO's advantage the progress that a segment makes, and the discounted progress of those after it."""
    advantages = []
    for r in group:
        progress = np.diff(r.potentials, append=r.reward if r.correct is None else r.correct)
        for k in reversed(range(len(progress) - 1)):
            progress[k] += gamma * progress[k + 1]
        lengths = np.diff(r.cuts, append=len(r.tokens))
        advantages.append(r.grpo + alpha * np.repeat(progress, lengths))
    return advantages
