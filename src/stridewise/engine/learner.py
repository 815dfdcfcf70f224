"""The Learner: credited groups in, new weights out."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stridewise.engine import weights
from stridewise.engine.loss import token_losses
from stridewise.engine.network import Network
from stridewise.engine.passes import micro_batches, run_pass
from stridewise.engine.settings import LearnerSettings
from stridewise.errors import RunError
from stridewise.records import Floats, Group, Metrics, Rollout, rollouts_of
from stridewise.seams import Loss


class TorchLearner:
    def __init__(
        self,
        network: Network,
        settings: LearnerSettings,
        temperature: float,
        on_publish: Callable[[], None],
        needs_reference: bool = False,
    ) -> None:
        self._network, self._settings, self._temperature, self._on_publish = network, settings, temperature, on_publish
        self._budget = settings.micro_batch_tokens or (4096 if network.device.type == "cuda" else 1024)
        self._weights = network.trainable()
        self._optimizer = torch.optim.AdamW(
            self._weights.values(), lr=settings.lr, weight_decay=settings.weight_decay, fused=True
        )
        self._reference = network
        if needs_reference and not network.adapter:
            self._reference = replace(network, model=copy.deepcopy(network.model).requires_grad_(False))

    def score(self, groups: Sequence[Group]) -> list[Group]:
        scored = []
        for batch in micro_batches(groups, self._budget):
            values = run_pass(self._network, batch, self._temperature)[1].cpu().numpy()
            for rollout in rollouts_of(batch):
                entropy = np.zeros(len(rollout.tokens), np.float32)
                entropy[rollout.mask], values = values[: rollout.length], values[rollout.length :]
                scored.append(replace(rollout, entropy=entropy))
        remaining = iter(scored)
        return [group.having([next(remaining) for _ in group.rollouts]) for group in groups]

    def update(self, groups: Sequence[Group], loss: Loss, step: int) -> Metrics:
        lr = self._settings.lr * min(1.0, step / max(self._settings.warmup_steps, 1))
        self._optimizer.param_groups[0]["lr"] = lr
        if not groups:
            return {"loss": 0.0, "trained_tokens": 0, "logprob_gap": None, "lr": lr}
        old: list[Tensor] = []
        rounds = []
        for _ in range(loss.updates):
            metrics = self.accumulate(groups, loss, old)
            rounds.append(metrics | {"grad_norm": self._apply_gradient(step)})
        return {**rounds[0], "clip_fraction": rounds[-1]["clip_fraction"], "lr": lr}

    def accumulate(self, groups: Sequence[Group], loss: Loss, old: list[Tensor] | None = None) -> Metrics:
        """Add the loss's gradient to the weights' `grad`.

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

        sums: dict[str, float] = defaultdict(float)
        for index, batch in enumerate(micro_batches(trained, self._budget)):
            logprobs = self._backward(batch, loss, share, old[index] if index < len(old) else None, sums)
            if index == len(old):
                old.append(logprobs)
        count = sum(r.length for r in wanted)
        return {
            "loss": sums["loss"],
            "trained_tokens": count,
            "logprob_gap": sums["gap"] / count if count else self._gap_of_one(groups),
            "nll": sums["nll"] / count if count else None,
            "clip_fraction": sums["clipped"] / max(count, 1),
            "kl": sums["kl"] / max(count, 1) if loss.kl else None,
        }

    def publish(self) -> None:
        self._on_publish()

    def save(self, folder: Path) -> None:
        weights.save(folder, self._weights, self._optimizer)

    def load(self, folder: Path) -> None:
        weights.load_weights(folder, self._weights)
        weights.load_optimizer(folder, self._weights, self._optimizer)
        self.publish()

    def _backward(
        self,
        batch: Sequence[Group],
        loss: Loss,
        share: Callable[[Rollout], float],
        old: Tensor | None,
        sums: dict[str, float],
    ) -> Tensor:
        """One micro-batch, forward and backward. Adds its figures to `sums`, and returns its log-probs."""
        rollouts = list(rollouts_of(batch))
        advantage = self._joined(r.advantage[r.mask] for r in rollouts if r.advantage is not None)
        weight = self._joined(np.ones(r.length) if r.weight is None else r.weight[r.mask] for r in rollouts)
        shares = self._joined(np.full(r.length, share(r)) for r in rollouts)
        reference = self._reference_logprobs(batch) if loss.kl else None

        def objective(part: slice, logprobs: Tensor, entropy: Tensor) -> Tensor:
            before = logprobs.detach() if old is None else old[part]
            start = None if reference is None else reference[part]
            losses, clipped, kl = token_losses(loss, logprobs, before, advantage[part], weight[part], entropy, start)
            total = (losses * shares[part]).sum()
            for name, value in (("loss", total), ("clipped", clipped.sum()), ("kl", kl.sum())):
                sums[name] += value.item()
            return total

        logprobs, _ = run_pass(self._network, batch, self._temperature, objective)
        sums["nll"] -= logprobs.sum().item()
        sums["gap"] += self._gap(logprobs, rollouts)
        return logprobs

    def _apply_gradient(self, step: int) -> float:
        for weight in self._weights.values():
            if weight.grad is None:  # as if the skipped responses had run: Adam's momentum goes on
                weight.grad = torch.zeros_like(weight)
        norm = float(torch.nn.utils.get_total_norm([w.grad for w in self._weights.values() if w.grad is not None]))
        if not np.isfinite(norm):
            raise RunError(f"The gradient of step {step} is not finite. Try a lower --lr, or dtype=float32.")
        if 0 < self._settings.max_grad_norm < norm:
            torch.nn.utils.clip_grads_with_norm_(
                self._weights.values(), self._settings.max_grad_norm, torch.tensor(norm)
            )
        self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    def _reference_logprobs(self, batch: Sequence[Group]) -> Tensor:
        if not self._network.adapter:
            return run_pass(self._reference, batch, self._temperature)[0]
        with self._network.adapter.disable_adapter():
            return run_pass(self._network, batch, self._temperature)[0]

    def _gap(self, logprobs: Tensor, rollouts: Sequence[Rollout]) -> float:
        return float((logprobs - self._joined(r.logprobs[r.mask] for r in rollouts)).abs().sum())

    def _gap_of_one(self, groups: Sequence[Group]) -> float:
        """A step that trains on nothing still checks the sampler against the learner, on one response."""
        one = groups[0].having(groups[0].rollouts[:1])
        logprobs, _ = run_pass(self._network, [one], self._temperature)
        return self._gap(logprobs, one.rollouts) / max(len(logprobs), 1)

    def _joined(self, arrays: Iterable[Floats]) -> Tensor:
        return torch.from_numpy(np.concatenate(list(arrays), dtype=np.float32)).to(self._network.device)


def _has_signal(rollout: Rollout) -> bool:
    if rollout.advantage is None:
        return False
    return bool((rollout.advantage if rollout.weight is None else rollout.advantage * rollout.weight).any())
