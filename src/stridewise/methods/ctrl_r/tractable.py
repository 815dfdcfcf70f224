"""The HMM guide. Each rollout draws one pattern, which must appear within its first n tokens, the deadline.

With b_t the HMM's belief before the token, s the automaton's state and C from `chances`:

    g_t(v) = Σ_z b_t(z) B[z, v] C_{n-t}[δ(s, v), z] / Σ_z b_t(z) B[z, v]
    μ(v)   ∝ π(v) g_t(v)^exponent

Once the pattern is held, g = 1. Since μ never leaves it out, E_μ[w f] = E_π[f · the pattern appears by the deadline].

An episode keeps its pattern until one of the policy's turns has held it. The HMM models one turn, and another follows
with the chance ρ. With c the HMM's chance of the pattern by a turn's deadline:

    κ = ρ c / (1 - ρ + ρ c)        the chance that a later turn holds it
    g ← κ + (1 - κ) g

So with ρ > 0 a turn may pass its deadline without the pattern, and the guide is then off until the next turn. Every
episode is possible, and E_μ[w f] = E_π[f].

The exponent decides where a rare phrase comes. At 2 it mostly opens the response, and at 1 it comes later and is often
forced in at the deadline.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from stridewise.core.arrays import Floats, Metrics, Tokens, as_tokens
from stridewise.core.guidance import Guidance, History
from stridewise.core.rollouts import Group
from stridewise.methods.ctrl_r.automaton import HELD, Automaton
from stridewise.methods.ctrl_r.bias import over_vocabulary
from stridewise.methods.ctrl_r.chances import Chances
from stridewise.methods.ctrl_r.hmm import Hmm
from stridewise.methods.ctrl_r.settings import CtrlRSettings

BLOCK = 8
"""The size of the blocks to which each class's kinds of token are padded, so that one matmul serves all classes."""
NEVER = 2**62


class HmmGuide:
    reads_hidden = False

    def __init__(self, hmm: Hmm, automaton: Automaton, settings: CtrlRSettings, another_turn: float = 0.0) -> None:
        """`another_turn` is ρ."""
        self.automaton = automaton
        self.settings = settings
        self.another_turn = another_turn
        if settings.deadline < 1:  # The text goes on after the deadline, so the phrase's last word must have ended.
            automaton = replace(automaton, complete=np.arange(len(automaton.complete)) == HELD)
        self.needs = _tokens_needed(automaton)
        self._on = cache(lambda device: _Tables(hmm, automaton, self.needs, device))

    def begin(
        self, seeds: Sequence[int], limits: Tokens, device: torch.device, histories: Sequence[History]
    ) -> "HmmGuideState":
        tables = self._on(device)
        patterns = list(map(self.pattern_for, seeds, limits, histories))
        deadlines = as_tokens(list(map(self._deadline_for, patterns, limits)))
        tables.chances.extend(int(deadlines.max()) + bool(self.another_turn))
        return HmmGuideState(self, tables, patterns, deadlines, histories)

    def pattern_for(self, seed: int, limit: int, history: History) -> int | None:
        """An episode draws its pattern in its first turn. If a long prompt leaves no room for it, it gets none."""
        names = self.automaton.names
        if history.guidance:
            return next(map(names.index, history.guidance.patterns), None)
        which, whether = np.random.default_rng(seed).random(2)
        pattern = int(which * len(names))
        fits = limit >= self.needs[self.automaton.starts[pattern]]
        return pattern if whether >= self.settings.unguided and fits else None

    def _deadline_for(self, pattern: int | None, limit: int) -> int:
        """A deadline that would leave no room for the pattern is put off."""
        fewest = 0 if pattern is None else int(self.needs[self.automaton.starts[pattern]])
        return min(limit, max(math.ceil(self.settings.deadline * limit), fewest))

    def learn(self, groups: Sequence[Group]) -> Metrics:
        return {}


def _tokens_needed(automaton: Automaton) -> Tokens:
    """Return the fewest tokens that a response must have left, in each state, to be steered."""
    distances = np.where(automaton.complete, 0, NEVER)
    while not np.array_equal(nearer := np.minimum(distances, distances[automaton.moves].min(axis=1) + 1), distances):
        distances = nearer
    distances[HELD] = NEVER
    return np.maximum(distances, 1)


class _Tables:
    """The HMM and the automaton on a device. Tokens with the same emissions and the same moves are of one kind."""

    def __init__(self, hmm: Hmm, automaton: Automaton, needs: Tokens, device: torch.device) -> None:
        def put(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values.astype(np.float32 if values.dtype.kind == "f" else np.int64)).to(device)

        pairs, kinds = np.unique(automaton.classes << 32 | hmm.columns, return_inverse=True)
        classes = pairs >> 32
        blocks = -(-np.bincount(classes) // BLOCK)
        places = BLOCK * (blocks.cumsum() - blocks)[classes] + np.arange(len(pairs)) - np.searchsorted(classes, classes)
        emissions = hmm.emissions[pairs & 0xFFFFFFFF]
        padded = np.zeros((BLOCK * blocks.sum(), len(hmm.initial)))
        padded[places] = emissions
        self.kinds = put(kinds)
        self.emissions = put(emissions)
        self._blocks = put(padded).unflatten(0, (-1, BLOCK))
        self._places = put(places)
        self._block_of = put(places // BLOCK)
        self.initial = put(hmm.initial)
        self.transitions = put(hmm.transitions)
        self.moves = put(automaton.moves)
        self.classes = put(automaton.classes)
        self.needs = put(needs)
        self.chances = Chances(hmm, automaton, device)
        self._slots = self.chances.slots[:, put(np.repeat(np.arange(len(blocks)), blocks))]
        numbers = 2**19 if device.type == "cpu" else 2**26
        self.members_at_once = max(1, numbers // int(blocks.sum() * max(len(hmm.initial), BLOCK)))

    def log_g(self, beliefs: Tensor, states: Tensor, left: Tensor) -> Tensor:
        """Return log g as [members, kinds], for responses that may have `left` tokens after this one."""
        chances, log_scales = self.chances.within(left, self.chances.targets[states])
        members, edges, width = chances.shape
        slots = self._slots[states].T + torch.arange(0, members * edges, edges, device=states.device)
        weights = (chances * beliefs[:, None]).view(-1, width).index_select(0, slots.flatten())
        with torch.autocast(states.device.type, enabled=False):
            joint = self._blocks @ weights.view(-1, members, width).mT
            total = self.emissions @ beliefs.T
        log_g = joint.flatten(0, 1).index_select(0, self._places).div_(total).log_()
        return log_g.add_(log_scales.flatten()[slots].index_select(0, self._block_of)).T

    def log_later(self, states: Tensor, limits: Tensor, another_turn: float) -> Tensor:
        """Return log κ as [members, 1], for turns like these that begin in `states`."""
        chances, log_scales = self.chances.within(limits, states[:, None])
        log_rho_c = (chances * self.initial).sum(dim=-1).log() + log_scales + math.log(another_turn)
        return torch.nn.functional.logsigmoid(log_rho_c - math.log1p(-another_turn))


class HmmGuideState:
    def __init__(
        self,
        guide: HmmGuide,
        tables: _Tables,
        patterns: Sequence[int | None],
        deadlines: Tokens,
        histories: Sequence[History],
    ) -> None:
        automaton = guide.automaton
        device = tables.kinds.device
        self._names = automaton.names
        self._tables = tables
        self._patterns = patterns
        self._exponent = guide.settings.exponent
        starts = [
            HELD if p is None or any(automaton.holds(p, turn) for turn in history.turns) else automaton.starts[p]
            for p, history in zip(self._patterns, histories, strict=True)
        ]
        self._states, self._left = torch.from_numpy(np.stack([as_tokens(starts), deadlines])).to(device)
        self._beliefs = tables.initial.repeat(len(patterns), 1)
        self._log_later = tables.log_later(self._states, self._left, guide.another_turn) if guide.another_turn else None

    def logit_bias(self, members: Tensor, hidden: Tensor | None) -> Tensor | None:
        steered = self._left[members] >= self._tables.needs[self._states[members]]
        return over_vocabulary(self._bias_by_kind, members, steered, self._tables.kinds)

    def _bias_by_kind(self, members: Tensor) -> Tensor:
        return self._exponent * self._log_g(members)

    def _log_g(self, members: Tensor) -> Tensor:
        parts = [
            self._tables.log_g(self._beliefs[chunk], self._states[chunk], (self._left[chunk] - 1).clamp_(min=0))
            for chunk in members.split(self._tables.members_at_once)
        ]
        log_g = torch.cat(parts) if parts[1:] else parts[0]
        if self._log_later is None:
            return log_g
        log_later = self._log_later[members]
        return torch.logaddexp(log_later, log_g + (-log_later.exp()).log1p())

    def advance(self, members: Tensor, tokens: Tensor) -> None:
        tables = self._tables
        joint = self._beliefs[members] * tables.emissions[tables.kinds[tokens]]
        with torch.autocast(members.device.type, enabled=False):
            self._beliefs[members] = joint / joint.sum(dim=1, keepdim=True) @ tables.transitions
        self._states[members] = tables.moves[self._states[members], tables.classes[tokens]]
        self._left[members] -= 1

    def finish(self, member: int, logratios: Floats) -> Guidance:
        pattern = self._patterns[member]
        return Guidance(() if pattern is None else (self._names[pattern],), logratios)
