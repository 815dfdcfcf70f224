"""The learned guide: a selector and a controller, two small heads on the policy's hidden state h.

At the start of each reasoning step (a turn, a line or a sentence), the selector q picks a pattern c or none.
Until a phrase of c is complete, the controller adds a bias to the tokens that advance c's automaton from its state s:

    b    = bound · sigmoid(u_c · h + o_s)
    μ(v) = π(v) e^(b · [v advances]) / Z,        Z = 1 + p (e^b - 1),  with p the mass that π gives those tokens

Every response stays possible, so E_μ[w f] = E_π[f]. With W a token's scaled weight, the heads minimise

    -Σ W A (log q(c) + log μ(x)) - entropy · Σ H(q) + kl · Σ KL(μ || π),     KL = b p e^b / Z - log Z

The selector begins by picking none half of the time. The heads have their own Adam, and are saved in each checkpoint.
The metric `choice/PATTERN` is the selector's mean probability of that pattern.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from stridewise.core.arrays import Floats, Metrics, Tokens
from stridewise.core.guidance import Guidance, History
from stridewise.core.ranks import ALONE, Ranks
from stridewise.core.rollouts import Group, Rollout, rollouts_of
from stridewise.methods.ctrl_r.automaton import HELD, Automaton
from stridewise.methods.ctrl_r.bias import over_vocabulary
from stridewise.methods.ctrl_r.settings import CtrlRSettings
from stridewise.utils import console

_ENDS_A_STEP = re.compile(rb"\n|(?:[.!?]|\xe3\x80\x82)\s*$")
_Heads = nn.ParameterDict | dict[str, Tensor]
TOKENS_PER_DOWNLOAD = 32


@dataclass(frozen=True, eq=False)
class Trail:
    """The guide's decisions in one turn. Places count from the start of the episode."""

    features: Tensor
    """The scaled hidden state before each reasoning step's first token, as [reasoning steps, width]."""
    choices: Tensor
    """Each reasoning step's first place and chosen pattern. The number after the last pattern stands for none."""
    biased: Tensor
    """Each biased draw's place, its reasoning step, the automaton's state, and whether the token advanced."""
    earlier: int | None
    """The number of the trail of the turn before. An episode is played on one rank."""


@dataclass(frozen=True, eq=False)
class _Tables:
    """The automaton on a device."""

    starts: Tensor
    moves: Tensor
    advances: Tensor
    steered: Tensor
    classes: Tensor
    ends_a_step: Tensor


class LearnedGuide:
    depends_on = ("patterns",)
    reads_hidden = True

    def __init__(
        self,
        settings: CtrlRSettings,
        automaton: Automaton,
        usual: Sequence[Tokens],
        token_bytes: Sequence[bytes],
        width: int,
        ranks: Ranks = ALONE,
    ) -> None:
        """`usual` has the tokenizer's own spellings of the phrases."""
        self.settings = settings
        self.automaton = automaton
        self._ranks = ranks
        ends_a_step = np.array([bool(_ENDS_A_STEP.search(spelling)) for spelling in token_bytes])
        moves = np.where(automaton.complete[:, None], HELD, automaton.moves)
        starts = np.append(automaton.starts, HELD)
        advances = _advancing(automaton, usual)
        tables = starts, moves, advances, ~automaton.complete, automaton.classes, ends_a_step
        self._on = cache(lambda device: _Tables(*(torch.from_numpy(table).to(device) for table in tables)))
        self._trails: list[Trail] = []
        """Hidden states are large, so they stay on the rank that sampled them, and a rollout has only their address."""
        count = len(automaton.names)
        self.heads = nn.ParameterDict(
            {
                "selector": torch.zeros(count + 1, width),
                "preference": torch.tensor([0.0] * count + [float(np.log(count))]),  # none, half of the time
                "controller": torch.zeros(count, width),
                "offsets": torch.zeros(len(automaton.depth)),
            }
        )
        self._optimizer = torch.optim.Adam(self.heads.parameters(), lr=settings.lr)

    def begin(
        self, seeds: Sequence[int], limits: Tokens, device: torch.device, histories: Sequence[History]
    ) -> "LearnedGuideState":
        return LearnedGuideState(self, self._on(device), seeds, limits, histories)

    def keep(self, trail: Trail) -> tuple[int, int]:
        """Keep a turn's trail until the next `learn`, and return its address: this rank, and its number here."""
        self._trails.append(trail)
        return self._ranks.index, len(self._trails) - 1

    def learn(self, groups: Sequence[Group]) -> Metrics:
        """Each rank differentiates the responses that it sampled, and the ranks exchange only the gradients."""
        addresses = {r: r.guidance.trail for r in rollouts_of(groups) if r.guidance and r.reward is not None}
        sampled_here = []
        for rollout, (rank, number) in addresses.items():
            while rank == self._ranks.index and number is not None:
                sampled_here.append((rollout, self._trails[number]))
                number = self._trails[number].earlier
        self._trails = []
        if not addresses:
            return {}
        for rollout, trail in sampled_here:
            (self.loss(rollout, trail) / len(addresses)).backward()
        gradients = self._ranks.gather({name: head.grad for name, head in self.heads.items()})
        for name, head in self.heads.items():
            parts = [theirs[name] for theirs in gradients if theirs[name] is not None]
            head.grad = torch.stack(parts).sum(dim=0) if parts else None
        self._optimizer.step()
        self._optimizer.zero_grad(set_to_none=False)
        with torch.no_grad():
            sums = [_log_q(self.heads, trail.features).exp().sum(dim=0).numpy() for _, trail in sampled_here]
        totals = sum(self._ranks.gather(sum(sums, np.zeros(len(self.heads["preference"])))), np.zeros(1))
        shares = (totals / totals.sum()).tolist()
        return {f"choice/{name}": share for name, share in zip(self.automaton.names, shares, strict=False)}

    def loss(self, rollout: Rollout, trail: Trail) -> Tensor:
        assert rollout.guidance
        assert rollout.advantage is not None
        gain = torch.from_numpy(rollout.advantage * (1 if rollout.weight is None else rollout.weight))
        features = trail.features
        starts, patterns = trail.choices.T
        log_q = _log_q(self.heads, features)
        loss = -(gain[starts] * log_q.gather(1, patterns[:, None])[:, 0]).sum()
        loss += self.settings.selector_entropy * (log_q.exp() * log_q).sum()
        if not len(trail.biased):
            return loss
        places, steps, states, advanced = trail.biased.T
        bias = _bias(self.heads, self.settings.bound, features[steps], patterns[steps], states).double()
        with torch.no_grad():  # the sampler recorded log π - log μ = log Z - b · advanced, which gives p
            log_z = torch.from_numpy(rollout.guidance.logratios)[places] + bias * advanced
            p = (log_z.expm1() / bias.expm1().clamp(min=1e-6)).clamp(0, 1)
        log_z = (p * bias.expm1()).log1p()
        kl = bias * p * (bias - log_z).exp() - log_z
        return loss - (gain[places] * (bias * advanced - log_z)).sum() + self.settings.kl * kl.sum()

    def save(self, folder: Path) -> None:
        moments = {
            f"{name}/{k}": v for name, head in self.heads.items() for k, v in self._optimizer.state[head].items()
        }
        (folder / "heads.safetensors").write_bytes(save({**self.heads.state_dict(), **moments}))

    def load(self, folder: Path) -> None:
        stored = load((folder / "heads.safetensors").read_bytes())
        fitting = {name for name, head in self.heads.items() if stored[name].shape == head.shape}
        if unfit := sorted(self.heads.keys() - fitting):
            console.warn(f"The guide was trained with other phrases, so its {' and '.join(unfit)} begin anew.")
        self.heads.load_state_dict({name: stored[name] for name in fitting}, strict=False)
        for key, value in stored.items():
            name, _, kind = key.partition("/")
            if kind and name in fitting:
                self._optimizer.state[self.heads[name]][kind] = value.clone()


def _log_q(heads: _Heads, features: Tensor) -> Tensor:
    return (features @ heads["selector"].T + heads["preference"]).log_softmax(dim=-1)


def _bias(heads: _Heads, bound: float, features: Tensor, patterns: Tensor, states: Tensor) -> Tensor:
    return bound * ((features * heads["controller"][patterns]).sum(dim=-1) + heads["offsets"][states]).sigmoid()


class LearnedGuideState:
    """The device makes the decisions and logs them. The host reads that log now and then, and when a member ends."""

    def __init__(
        self, guide: LearnedGuide, tables: _Tables, seeds: Sequence[int], limits: Tokens, histories: Sequence[History]
    ) -> None:
        self._guide = guide
        self._tables = tables
        self._histories = histories
        device = tables.classes.device
        self._heads = {name: head.detach().to(device) for name, head in guide.heads.items()}
        uniforms = np.stack([np.random.default_rng(seed).random(limits.max()) for seed in seeds])
        self._uniforms = torch.from_numpy(uniforms.astype(np.float32)).to(device)
        self._steps, self._patterns, self._states = torch.zeros(3, len(seeds), dtype=torch.int64, device=device)
        self._at_a_start = torch.ones(len(seeds), dtype=torch.bool, device=device)
        self._features = self._uniforms.new_zeros(len(seeds), self._heads["selector"].shape[1])
        self._log: list[Tensor] = []
        self._decisions: list[list[np.ndarray]] = [[] for _ in seeds]
        self._step_features: list[list[np.ndarray]] = [[] for _ in seeds]

    def logit_bias(self, members: Tensor, hidden: Tensor | None) -> Tensor | None:
        assert hidden is not None
        starting = self._at_a_start[members]
        if members.device.type != "cpu" or starting.any():
            self._choose(members, starting, hidden.detach().float())
        steered = self._tables.steered[self._states[members]]
        return over_vocabulary(self._by_class, members, steered, self._tables.classes)

    def _choose(self, members: Tensor, starting: Tensor, hidden: Tensor) -> None:
        # At this scale an optimizer step moves a logit by at most the learning rate, however wide the model is.
        features = nn.functional.normalize(hidden, p=1)
        with torch.autocast(members.device.type, enabled=False):
            cumulative = _log_q(self._heads, features).exp().cumsum(dim=-1)
        uniforms = self._uniforms[members, self._steps[members].clamp_(max=self._uniforms.shape[1] - 1)]
        patterns = (cumulative[:, :-1] < uniforms[:, None]).sum(dim=-1)
        self._features[members] = features.where(starting[:, None], self._features[members])
        self._patterns[members] = patterns.where(starting, self._patterns[members])
        self._states[members] = self._tables.starts[patterns].where(starting, self._states[members])

    def _by_class(self, members: Tensor) -> Tensor:
        patterns = self._patterns[members].clamp_(max=len(self._heads["controller"]) - 1)
        states = self._states[members]
        bias = _bias(self._heads, self._guide.settings.bound, self._features[members], patterns, states)
        return bias[:, None] * self._tables.advances[states]

    def advance(self, members: Tensor, tokens: Tensor) -> None:
        tables = self._tables
        states = self._states[members]
        starting = self._at_a_start[members]
        classes = tables.classes[tokens]
        advanced = tables.advances[states, classes]
        decisions = torch.stack([members, starting.long(), self._patterns[members], states, advanced.long()], dim=1)
        self._log.append(torch.cat([decisions.float(), self._features[members]], dim=1))
        self._steps[members] += starting
        self._states[members] = tables.moves[states, classes]
        self._at_a_start[members] = tables.ends_a_step[tokens] & ~advanced
        if len(self._log) == TOKENS_PER_DOWNLOAD:
            self._download()

    def _download(self) -> None:
        log = torch.cat(self._log).cpu().numpy()
        self._log = []
        decisions = log[:, :5].astype(np.int64)
        features = log[:, 5:]
        order = np.argsort(decisions[:, 0], kind="stable")
        members, firsts = np.unique(decisions[order, 0], return_index=True)
        for member, rows in zip(members, np.split(order, firsts[1:]), strict=True):
            self._decisions[member].append(decisions[rows, 1:])
            self._step_features[member].append(features[rows[decisions[rows, 1] > 0]])

    def finish(self, member: int, logratios: Floats) -> Guidance:
        if self._log:
            self._download()
        automaton = self._guide.automaton
        offset = self._histories[member].length
        before = self._histories[member].guidance
        starting, patterns, states, advanced = np.concatenate(self._decisions[member])[: len(logratios)].T
        starts = np.flatnonzero(starting)
        places = np.flatnonzero(~automaton.complete[states])
        features = np.concatenate(self._step_features[member])[: len(starts)]
        self._step_features[member] = []
        choices = np.stack([offset + starts, patterns[starts]], axis=1)
        biased = np.stack([offset + places, starting.cumsum()[places] - 1, states[places], advanced[places]], axis=1)
        with torch.inference_mode(False):  # `learn` differentiates through them.
            tensors = torch.from_numpy(features), torch.from_numpy(choices), torch.from_numpy(biased)
        address = self._guide.keep(Trail(*tensors, before.trail[1] if before else None))
        names = [automaton.names[pattern] for pattern in patterns[starts] if pattern < len(automaton.names)]
        return Guidance(tuple(dict.fromkeys([*(before.patterns if before else ()), *names])), logratios, address)


def _advancing(automaton: Automaton, usual: Sequence[Tokens]) -> np.ndarray:
    """Mark, as [states, classes], the moves deeper into a phrase that end where one of its usual tokens does.

    Without the second condition the bias would favour every token that merely begins like a phrase.
    """
    waypoints = automaton.complete.copy()
    for tokens in usual:
        states = automaton.starts
        for token in tokens:
            states = automaton.after(states, token)
            waypoints[states[automaton.depth[states] == automaton.depth[states].max()]] = True
    deeper = (automaton.depth[automaton.moves] > automaton.depth[:, None]) | automaton.complete[automaton.moves]
    return waypoints[automaton.moves] & deeper & ~automaton.complete[:, None]
