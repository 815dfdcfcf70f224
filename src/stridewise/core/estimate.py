"""A measured value with its uncertainty."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float]
    """The 95% interval."""
