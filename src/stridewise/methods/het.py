"""High-entropy tokens (arXiv 2506.01939): GRPO's advantage on the step's most uncertain tokens, and on no others.

The loss is the mean over the chosen tokens alone.

The preset refills uniform groups, as the baseline of STRIDE's paper does.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from stridewise.core.rollouts import ENTROPY_ROUNDING, Assignment, Group, rollouts_of
from stridewise.core.settings import Settings
from stridewise.methods.grpo import GrpoCredit, GrpoSettings
from stridewise.methods.spec import CLIP_HIGHER, REFILL, CreditMethod


class HetSettings(Settings):
    share: float = Field(0.2, gt=0, le=1)
    """The share of the step's tokens that is trained, from the highest entropy down."""


@dataclass
class HetCredit(CreditMethod):
    het: HetSettings
    grpo: GrpoSettings

    name = "het"
    presets = {name: {"credit": name, **CLIP_HIGHER, **REFILL}}
    reads_entropy = True

    def assign(self, groups: Sequence[Group]) -> Assignment:
        rollouts, base = list(rollouts_of(groups)), GrpoCredit(self.grpo).assign(groups)
        entropy = np.concatenate([r.entropy[r.mask & (r.reward is not None)] for r in rollouts])
        if not len(entropy):
            return base
        threshold = float(np.percentile(entropy, 100 * (1 - self.het.share)))
        lowest = threshold - ENTROPY_ROUNDING
        weight = len(entropy) / np.count_nonzero(entropy >= lowest)
        return Assignment(
            [advantage * (r.entropy >= lowest) for r, advantage in zip(rollouts, base.advantages, strict=True)],
            [np.full(len(r.tokens), weight) for r in rollouts],
            {"entropy_threshold": threshold},
        )
