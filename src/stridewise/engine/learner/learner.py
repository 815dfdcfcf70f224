"""The Learner: credited groups in, new weights out. Every rank is given the whole step, and runs its share of it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stridewise.core.loss import Loss
from stridewise.core.ranks import ALONE, Ranks
from stridewise.core.types import Floats, Group, Metrics, Rollout, rollouts_of
from stridewise.engine.cpu.memory import catch_oom
from stridewise.engine.learner import checkpoint as weights
from stridewise.engine.learner.loss import token_losses
from stridewise.engine.learner.optimizer import Optimizer
from stridewise.engine.learner.partition import DUMMY_BATCH, assign_ranks, own_batches
from stridewise.engine.learner.passes import run_pass
from stridewise.engine.model.model import Model
from stridewise.engine.settings import LearnerSettings
from stridewise.utils.errors import RunError

FEW_TOKENS = 32
"""A gap is judged as if over this many tokens at least: in bfloat16 a single one can be far off."""


@dataclass(frozen=True)
class TruncatedIS:
    """For a sampler that rounds otherwise, or lags: a token's loss is weighted by min(π_old / π_sampler, cap)."""

    cap: float
    max_gap: float


class TorchLearner:
    def __init__(
        self,
        model: Model,
        settings: LearnerSettings,
        temperature: float,
        on_publish: Callable[[], None],
        reference: Model | None = None,
        ranks: Ranks = ALONE,
        correction: TruncatedIS | None = None,
    ) -> None:
        """`reference` is the starting model, for a KL term. One with an adapter needs none."""
        self._model, self._settings, self._temperature, self._on_publish = model, settings, temperature, on_publish
        self._reference, self._ranks, self._correction = reference, ranks, correction
        self._budget = settings.micro_batch_tokens or (4096 if model.device.type == "cuda" else 1024)
        if model.root and not model.fast:
            self._budget = 1  # the plain path makes a pass for each response, and ranks must make equally many
        self._weights = model.trainable()
        self._optimizer = Optimizer(self._weights, settings, ranks)

    def score(self, groups: Sequence[Group]) -> list[Group]:
        unknown = [group.having(r for r in group.rollouts if np.isnan(r.entropy).any()) for group in groups]
        if not any(group.rollouts for group in unknown):
            return list(groups)
        scored = {}
        for rollout, (_, own) in zip(rollouts_of(unknown), self._statistics(unknown, self._temperature), strict=True):
            scored[rollout] = replace(rollout, entropy=np.zeros(len(rollout.tokens), np.float32))
            scored[rollout].entropy[rollout.mask] = own
        return [group.having(scored.get(r, r) for r in group.rollouts) for group in groups]

    def gap(self, groups: Sequence[Group], temperature: float) -> float:
        """The mean absolute difference between their sampler's log-probs and those of the present weights."""
        pairs = zip(rollouts_of(groups), self._statistics(groups, temperature), strict=True)
        gaps = np.concatenate([np.zeros(0), *(np.abs(ours - r.logprobs[r.mask]) for r, (ours, _) in pairs)])
        return float(gaps.sum()) / max(len(gaps), 1)

    @catch_oom("learn", "Lower micro_batch_tokens, set gradient_checkpointing=true, or begin anew with --lora.")
    def update(self, groups: Sequence[Group], loss: Loss, step: int) -> Metrics:
        lr = self._optimizer.rate(step)
        if not groups:
            return {"loss": 0.0, "trained_tokens": 0, "logprob_gap": None, "lr": lr}
        old: list[Tensor] = []
        rounds: list[Metrics] = []
        for _ in range(loss.updates):
            metrics = self.accumulate(groups, loss, old)
            if not rounds:
                self._check_gap(metrics, step)
            rounds.append(metrics | {"grad_norm": self._optimizer.apply(step)})
        return {**rounds[0], "clip_fraction": rounds[-1]["clip_fraction"], "lr": lr}

    def accumulate(self, groups: Sequence[Group], loss: Loss, old: list[Tensor] | None = None) -> Metrics:
        """Add the gradient of this rank's share of the loss to the weights' `grad`.

        `old` has the old log-probs of each micro-batch. If it is empty this pass is the first, and fills it.
        """
        old = [] if old is None else old
        judged = [r for r in rollouts_of(groups) if r.reward is not None and r.length]
        tokens = sum(r.length for r in judged)  # skipped responses count too, so skipping changes no gradient
        every = self._settings.keep_uniform or bool(loss.kl or loss.entropy)
        wanted = {r for r in judged if every or _has_signal(r)}
        trained = [group.having(r for r in group.rollouts if r in wanted) for group in groups]

        def share(rollout: Rollout) -> float:
            return 1 / tokens if loss.mean == "token" else 1 / (len(judged) * rollout.length)

        own: Any = Counter()
        for index, batch in enumerate(self._batches(trained, assign_ranks(trained, self._ranks))):
            counts, before = batch is not DUMMY_BATCH, old[index] if index < len(old) else None
            logprobs = self._backward(
                batch, loss, share if counts else lambda _: 0, before, own if counts else Counter()
            )
            if index == len(old):
                old.append(logprobs)
        sums: Any = Counter()
        for theirs in self._ranks.gather(own):
            sums.update(theirs)
        count = sums["tokens"]
        one = [groups[0].having(groups[0].rollouts[:1])]  # a step that trains on nothing still checks its sampler
        return {
            "loss": float(sums["loss"]),
            "trained_tokens": count,
            "logprob_gap": sums["gap"] / count if count else self.gap(one, self._temperature),
            "nll": sums["nll"] / count if count else None,
            "clip_fraction": sums["clipped"] / max(count, 1),
            "kl": sums["kl"] / max(count, 1) if loss.kl else None,
        } | ({"truncated": sums["truncated"] / max(count, 1)} if self._correction else {})

    def publish(self) -> None:
        self._on_publish()

    def save(self, folder: Path) -> None:
        weights.save(folder, self._weights, self._optimizer.adam, self._ranks)

    def load(self, folder: Path) -> None:
        self._ranks.each(lambda: weights.load_weights(folder, self._weights))
        self._ranks.each(lambda: weights.load_optimizer(folder, self._weights, self._optimizer.adam))
        self.publish()

    def _batches(self, groups: Sequence[Group], owners: Sequence[int]) -> list[list[Group]]:
        return own_batches(groups, owners, self._ranks, self._budget, equal_counts=bool(self._model.root))

    @catch_oom("score responses", "Lower micro_batch_tokens.")
    def _statistics(self, groups: Sequence[Group], temperature: float) -> list[tuple[Floats, Floats]]:
        """For each rollout, the log-probs and the entropies of the policy's tokens."""
        owners, own = assign_ranks(groups, self._ranks), []
        for batch in self._batches(groups, owners):
            ends = np.cumsum([rollout.length for rollout in rollouts_of(batch)])[:-1]
            values = run_pass(self._model, batch, temperature)
            logprobs, entropy = (np.split(each.cpu().numpy(), ends) for each in values)
            own += [] if batch is DUMMY_BATCH else list(zip(logprobs, entropy, strict=True))
        return self._ranks.collect(lambda: own, [o for g, o in zip(groups, owners, strict=True) for _ in g.rollouts])

    def _backward(
        self, batch: Sequence[Group], loss: Loss, share: Callable[[Rollout], float], old: Tensor | None, sums: Any
    ) -> Tensor:
        """One micro-batch, forward and backward. Adds its figures to `sums`, and returns its log-probs."""
        rollouts = list(rollouts_of(batch))
        advantage = self._joined(r.advantage[r.mask] for r in rollouts if r.advantage is not None)
        weight = self._joined(np.ones(r.length) if r.weight is None else r.weight[r.mask] for r in rollouts)
        shares = self._joined(np.full(r.length, share(r)) for r in rollouts)
        sampled = self._joined(r.logprobs[r.mask] for r in rollouts)
        reference = self._reference_logprobs(batch) if loss.kl else None

        def objective(part: slice, logprobs: Tensor, entropy: Tensor) -> Tensor:
            before, scale = logprobs.detach() if old is None else old[part], weight[part]
            if self._correction:
                ratio = (before - sampled[part]).exp()
                scale = scale * ratio.clamp(max=self._correction.cap)
                sums["truncated"] += int((ratio > self._correction.cap).sum())
            start = None if reference is None else reference[part]
            losses, clipped, kl = token_losses(loss, logprobs, before, advantage[part], scale, entropy, start)
            total = (losses * shares[part]).sum()
            sums.update(loss=total.item(), clipped=clipped.sum().item(), kl=kl.sum().item())
            return total

        logprobs, _ = run_pass(self._model, batch, self._temperature, objective)
        sums.update(tokens=len(logprobs), nll=-logprobs.sum().item(), gap=(logprobs - sampled).abs().sum().item())
        return logprobs

    def _check_gap(self, metrics: Metrics, step: int) -> None:
        gap, count = float(metrics["logprob_gap"] or 0), int(metrics["trained_tokens"] or 1)
        if self._correction and gap * min(1, count / FEW_TOKENS) > self._correction.max_gap:
            raise RunError(
                f"In step {step} the server's log-probs differ from the learner's by {gap:.2f} a token, which is more "
                f"than rounding (max_gap={self._correction.max_gap:g}). See that no other run uses the server and that "
                "it was not restarted; with sample_ahead, lower --lr."
            )

    def _reference_logprobs(self, batch: Sequence[Group]) -> Tensor:
        if self._reference:
            return run_pass(self._reference, batch, self._temperature)[0]
        with self._model.adapter.disable_adapter():
            return run_pass(self._model, batch, self._temperature)[0]

    def _joined(self, arrays: Iterable[Floats]) -> Tensor:
        return torch.from_numpy(np.concatenate(list(arrays), dtype=np.float32)).to(self._model.device)


def _has_signal(rollout: Rollout) -> bool:
    if rollout.advantage is None:
        return False
    return bool((rollout.advantage if rollout.weight is None else rollout.advantage * rollout.weight).any())
