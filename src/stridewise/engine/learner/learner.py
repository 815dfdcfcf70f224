"""The learner, which updates a model's weights. Every rank gets the whole step, and runs its share of it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from stridewise.core.arrays import Metrics
from stridewise.core.cost import Work
from stridewise.core.loss import Loss
from stridewise.core.ranks import ALONE, Ranks
from stridewise.core.rollouts import Group, rollouts_of
from stridewise.engine.cpu.memory import catch_oom
from stridewise.engine.learner import checkpoint
from stridewise.engine.learner.batches import MiniBatch, plan_mini_batch
from stridewise.engine.learner.correction import DEFAULT_CORRECTION, TruncatedIS, is_exact, is_fresh, is_sampled
from stridewise.engine.learner.gradient import Passes, adopt_sampler_logprobs
from stridewise.engine.learner.optimizer import Optimizer
from stridewise.engine.learner.partition import Partition, mini_batches
from stridewise.engine.learner.retry import Retry
from stridewise.engine.learner.scorer import TorchScorer
from stridewise.engine.learner.target_kl import KlTarget
from stridewise.engine.learner.totals import Sums
from stridewise.engine.learner.update_log import OptimizerStep, UpdateLog
from stridewise.engine.model.cost import cost_of
from stridewise.engine.model.model import Model
from stridewise.engine.settings import LearnerSettings
from stridewise.utils import console

_FIX = "Begin anew with --lora, --quantize nf4 or a lower --max-new-tokens, or use more GPUs."
_FIX_IF_SHARDED = "Lower micro_batch_tokens, set gradient_checkpointing=true or keep_graphs=false, or use more GPUs."
"""Ranks that hold shards do not retry an update in less memory by themselves."""


class TorchLearner:
    def __init__(
        self,
        model: Model,
        settings: LearnerSettings,
        temperature: float,
        on_publish: Callable[[], None],
        reference: Model | None = None,
        ranks: Ranks = ALONE,
        correction: TruncatedIS = DEFAULT_CORRECTION,
        before_update: Callable[[], None] = lambda: None,
        one_sampler: bool = True,
        give_up_graphs: Callable[[], bool] = lambda: False,
    ) -> None:
        """`reference` is the starting model. A model with an adapter needs none, since it can disable the adapter.

        `one_sampler` says that all rollouts come from the same code and weights, as they may not with vLLM.
        """
        self._model = model
        self._settings = settings
        self._reference = reference or (model.without_adapter() if model.adapter else None)
        self._temperature = temperature
        self._ranks = ranks
        self._correction = correction
        self._one_sampler = one_sampler
        self._on_publish = on_publish
        self._before_update = before_update
        self._weights = model.trainable()
        self._optimizer = Optimizer(self._weights, settings, ranks, model.dtype, model.embeddings())
        self._partition = Partition(model, settings, ranks)
        self._retry = Retry(model, bool(settings.gradient_checkpointing), give_up_graphs)
        self._scorer = TorchScorer(model, settings, ranks)
        self._cost = cost_of(model)
        self._reference_cost = cost_of(self._reference or model)
        self._warnings = console.Warnings()

    def update(self, groups: Sequence[Group], loss: Loss, step: int) -> Metrics:
        with catch_oom("learn", _FIX_IF_SHARDED if self._model.root else _FIX):
            return self._update(groups, loss, step)

    def _update(self, groups: Sequence[Group], loss: Loss, step: int) -> Metrics:
        lr = self._optimizer.rate(step)
        if not groups:
            return {"loss": 0.0, "trained_tokens": 0, "logprob_gap": None, "flops": 0, "lr": lr}
        self._before_update()
        kl_target = KlTarget(groups, self._partition, self._temperature) if self._settings.target_kl else None

        log = self._optimize(groups, loss, step)

        rescaling: Metrics = {}
        if kl_target:
            rescaling = kl_target.rescale(step, lr, has_gradient=bool(log.grad_norm), warnings=self._warnings)
            log.flops += self._cost.forward(kl_target.work)
        lacks_entropy = not all(rollout.has_entropy for rollout in rollouts_of(groups))
        return log.metrics(loss, with_entropy=lacks_entropy) | rescaling | {"lr": lr}

    def _optimize(self, groups: Sequence[Group], loss: Loss, step: int) -> UpdateLog:
        """Make an optimizer step on each mini-batch, `loss.updates` times over.

        The split depends only on the step, so a resumed run repeats it.
        """
        passes = self._passes(loss, step, self._retry)
        parts = mini_batches(groups, loss.mini_batches, step)
        batches = [plan_mini_batch(part, loss, self._partition) for part in parts]
        log = UpdateLog(flops=sum(self._training_flops(batch, loss) for batch in batches))

        for epoch in range(loss.updates):
            for batch in batches:
                sums = passes.add_gradient(batch, self._optimizer.loss_scale)
                if not log.optimizer_steps:
                    log.gaps = sums
                    self._set_old_logprobs(batches[1:], groups, passes, step, log)
                    self._check_sampler(groups, step, log)
                while (grad_norm := self._optimizer.apply(step)) is None:  # float16 overflowed at that loss scale.
                    passes.add_gradient(batch, self._optimizer.loss_scale)
                log.optimizer_steps.append(OptimizerStep(epoch, sums, grad_norm))
        return log

    def accumulate(self, groups: Sequence[Group], loss: Loss) -> Metrics:
        """Add the gradient of this rank's share of the loss to the weights' `grad`, with no optimizer step or guard."""
        loss = replace(loss, updates=1)
        batch = plan_mini_batch(groups, loss, self._partition)
        sums = self._passes(loss, step=1).add_gradient(batch)
        log = UpdateLog([OptimizerStep(0, sums, grad_norm=0.0)], gaps=sums, flops=self._training_flops(batch, loss))
        metrics = log.metrics(loss, with_entropy=False)
        del metrics["grad_norm"]
        return metrics

    def publish(self) -> None:
        self._ranks.gather(None)  # Another rank may still be sampling ahead, for longer than tensors may wait.
        self._on_publish()

    def save(self, folder: Path) -> None:
        self._optimizer.save(folder)

    def load(self, folder: Path) -> None:
        self._ranks.each(lambda: checkpoint.load_weights(folder, self._weights))
        self._ranks.each(lambda: self._optimizer.load(folder))
        self.publish()

    def _passes(self, loss: Loss, step: int, retry: Retry | None = None) -> Passes:
        return Passes(self._model, self._reference, self._temperature, self._correction, self._ranks, loss, step, retry)

    def _set_old_logprobs(
        self, later: Sequence[MiniBatch], groups: Sequence[Group], passes: Passes, step: int, log: UpdateLog
    ) -> None:
        """Fix the old log-probs of the later mini-batches before any weight changes. The first got its own in passing.

        That takes a forward pass, unless the first has shown that the sampler computes what the learner does.
        """
        if not later:
            return
        all_fresh = all(is_fresh(r, step) and r.has_entropy for r in rollouts_of(groups) if r.length)
        if self._one_sampler and all_fresh and is_exact(log.gaps):
            adopt_sampler_logprobs(later)
        else:
            log.gaps += passes.compute_old_logprobs(later)
            log.flops += sum(self._cost.forward(batch.work) for batch in later)

    def _check_sampler(self, groups: Sequence[Group], step: int, log: UpdateLog) -> None:
        """Compare the sampler with the learner. A step that trains on no sampled token does so on one response."""
        if not log.gaps.compared_tokens:
            sampled = [(g, r) for g in groups for r in g.rollouts if r.length and is_sampled(r)]
            if not sampled:
                return
            group, rollout = max(sampled, key=lambda pair: is_fresh(pair[1], step))
            probe = [group.with_rollouts([rollout])]
            [scores] = self._scorer.score(probe, self._temperature)
            gap = float(np.abs(scores.logprobs - rollout.logprobs)[rollout.mask].sum())
            log.gaps = Sums(gap=gap, compared_tokens=rollout.length)
            if is_fresh(rollout, step):
                log.gaps += Sums(fresh_gap=gap, fresh_tokens=rollout.length)
            log.flops += self._cost.forward(Work.of(probe))
        self._correction.check(log.gaps, step)

    def _training_flops(self, batch: MiniBatch, loss: Loss) -> int:
        """Count a forward and a backward pass in each epoch, and the reference model's one pass."""
        each_epoch = self._cost.forward(batch.work) + self._cost.backward(batch.work)
        reference = self._reference_cost.forward(batch.work) if loss.needs_reference else 0
        return loss.updates * each_epoch + reference
