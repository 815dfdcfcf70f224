"""What happened in one update, and the metrics that are made of it."""

from dataclasses import dataclass, field

from stridewise.core.arrays import Metrics
from stridewise.core.loss import Loss
from stridewise.engine.learner.totals import Sums


@dataclass(frozen=True)
class OptimizerStep:
    epoch: int
    """The number of earlier passes over the step's responses."""
    sums: Sums
    grad_norm: float


@dataclass
class UpdateLog:
    optimizer_steps: list[OptimizerStep] = field(default_factory=list)
    gaps: Sums = field(default_factory=Sums)
    """The comparison of the sampler with the learner, before any weight changed."""
    flops: int = 0

    @property
    def grad_norm(self) -> float:
        """The mean norm of the first epoch's gradients."""
        first_epoch = self._epoch(0)
        return sum(step.grad_norm for step in first_epoch) / len(first_epoch)

    def metrics(self, loss: Loss, with_entropy: bool) -> Metrics:
        """Describe the first epoch. Only `clip_fraction` is of the last, in which the policy has moved furthest."""
        first = sum((step.sums for step in self._epoch(0)), Sums())
        last = sum((step.sums for step in self._epoch(loss.updates - 1)), Sums())
        tokens = max(first.tokens, 1)
        metrics: Metrics = {
            "loss": first.loss / len(self._epoch(0)),
            "trained_tokens": int(first.tokens),
            "logprob_gap": self.gaps.gap / self.gaps.compared_tokens if self.gaps.compared_tokens else None,
            "nll": first.nll / tokens if first.tokens else None,
            "clip_fraction": last.clipped / tokens,
            "kl": first.kl / tokens if loss.kl else None,
            "truncated": first.truncated / tokens,
            "grad_norm": self.grad_norm,
            "flops": self.flops,
        }
        if with_entropy:
            metrics["entropy"] = first.entropy / tokens if first.tokens else None
        return metrics

    def _epoch(self, epoch: int) -> list[OptimizerStep]:
        return [step for step in self.optimizer_steps if step.epoch == epoch]
