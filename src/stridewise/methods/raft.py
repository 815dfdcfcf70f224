"""RAFT gives every token of a response A = R, with no baseline.

With rewards of 0 and 1 that imitates the right responses and leaves the wrong ones alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.core.rollouts import Assignment, Group, rollouts_of
from stridewise.methods.spec import CreditMethod


@dataclass
class Raft(CreditMethod):
    name = "raft"
    presets = {name: {"credit": name}}

    def assign(self, groups: Sequence[Group]) -> Assignment:
        return Assignment([np.full(len(r.tokens), r.reward or 0.0) for r in rollouts_of(groups)])
