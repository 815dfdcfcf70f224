"""What the learner is told to minimise."""

from typing import Literal

from pydantic import Field

from stridewise.core.settings import Settings


class Loss(Settings):
    """The PPO loss on the advantages."""

    clip_low: float = Field(0.2, ge=0, le=1)
    """The probability ratio is clipped at 1 - clip_low."""
    clip_high: float = Field(0.2, ge=0)
    """The probability ratio is clipped at 1 + clip_high."""
    mean: Literal["token", "sequence"] = "token"
    """Average over all tokens of the step, or within each response and then over responses."""
    kl: float = Field(0.0, ge=0)
    """Weight of the KL divergence from the starting model. With full weights this keeps a second copy of it."""
    entropy: float = Field(0.0, ge=0)
    """Weight of the entropy bonus."""
    updates: int = Field(1, ge=1)
    """Optimizer steps on each batch. Clipping only acts from the second one on."""
