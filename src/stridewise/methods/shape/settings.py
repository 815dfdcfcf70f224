"""The settings of shape and mrt, and the guarantees that they can void."""

from typing import Literal

from pydantic import Field

from stridewise.core.settings import Settings


class ShapeSettings(Settings):
    """The settings of shape. mrt reads them too, except for the discount and the token weights."""

    segments: int = Field(8, ge=1)
    """K, the most segments in a response. Short responses want fewer."""
    cuts: Literal["entropy", "equal", "newline"] = "entropy"
    """Where to cut: `entropy`, before uncertain tokens; or as ablations `equal` lengths or at each `newline`."""
    percentile: float = Field(80.0, ge=0, le=100)
    """A cut may come before a token whose entropy exceeds this percentile of its response's."""
    separator: str = Field("\n", min_length=1)
    """What ends a line, for `cuts = "newline"`."""
    potential: Literal["sampled", "likelihood", "rollout"] | None = None
    """The potential: `sampled`, the share of right forced answers; the gold answer's `likelihood` after the cue; or
    `rollout`, the mean reward of whole continuations. The default is `sampled` wherever answers can be forced, and
    `rollout` elsewhere."""
    probes: int = Field(8, ge=1)
    """m, the forced answers or the continuations at each cut."""
    probe_tokens: int = Field(16, ge=1)
    """The length limit of a forced answer."""
    alpha: float = Field(0.3, ge=0)
    """α, the weight of progress beside the outcome."""
    gamma_min: float = Field(0.9, ge=0, le=1)
    """The discount of a segment of L_ref tokens or more."""
    length_discount: bool = True
    """False is an ablation: every segment has the discount `gamma_min`."""
    token_weight: float = Field(0.2, ge=0)
    """β, how far entropy moves credit within a segment. 0 is an ablation."""
    token_clip: float = Field(0.3, ge=0, le=1)
    """With this c, a token's weight stays within 1 ± c."""
    baseline: Literal["none", "group"] = "none"
    """The baseline b: `none` for 0, as in the paper, or `group` for the group's mean reward."""

    @property
    def must_force_answers(self) -> bool:
        return self.potential in ("sampled", "likelihood")

    def voided_guarantees(self) -> list[str]:
        alpha = self.alpha
        spread = self.token_clip if self.token_weight else 0.0
        m = self.probes
        voided = []
        if alpha >= 0.5:
            voided.append(
                f"With shape.alpha={alpha:g}, a segment of a wrong response can outrank one of a right response. "
                "Keep it below 0.5."
            )
        elif (1 - spread) * (1 - alpha) <= (1 + spread) * alpha:
            voided.append(
                f"With shape.alpha={alpha:g} and shape.token_clip={spread:g}, a token of a wrong response can outrank "
                f"one of a right response. Keep alpha below {(1 - spread) / 2:g}."
            )
        if self.potential == "likelihood" and self.gamma_min < 1:
            voided.append(
                "With shape.potential=likelihood, a small rise in potential can earn a negative bonus, "
                "unless shape.gamma_min is 1."
            )
        elif self.gamma_min <= (m - 1) / m:
            voided.append(
                f"With shape.gamma_min={self.gamma_min:g} and shape.probes={m}, a rise in potential can earn no bonus. "
                f"Keep gamma_min above {(m - 1) / m:g}."
            )
        return voided
