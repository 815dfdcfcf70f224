"""The passes of one update: forward and backward through the loss, and forward for the old and reference log-probs."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stridewise.core.loss import Loss, LossInputs
from stridewise.core.ranks import Ranks
from stridewise.core.rollouts import rollouts_of
from stridewise.engine.learner.batches import MicroBatch, MiniBatch
from stridewise.engine.learner.correction import TruncatedIS, is_fresh, is_sampled
from stridewise.engine.learner.loss import check_finite, token_losses
from stridewise.engine.learner.passes import run_pass
from stridewise.engine.learner.retry import Pass, Retry
from stridewise.engine.learner.totals import Sums, Totals
from stridewise.engine.model.model import Model
from stridewise.utils.errors import InputError


class Passes:
    """The passes of one step over one model. All ranks call the same methods, and get the sums of all."""

    def __init__(
        self,
        model: Model,
        reference: Model | None,
        temperature: float,
        correction: TruncatedIS,
        ranks: Ranks,
        loss: Loss,
        step: int,
        retry: Retry | None = None,
    ) -> None:
        """Without `retry`, a pass that runs out of memory is an error."""
        self._model = model
        self._reference = reference
        self._temperature = temperature
        self._correction = correction
        self._ranks = ranks
        self._loss = loss
        self._step = step
        self._retry = retry
        self._error: InputError | None = None
        """The first error of a user's loss. It waits for the end of the passes, since other ranks are making them."""

    def add_gradient(self, mini_batch: MiniBatch, loss_scale: float = 1.0) -> Sums:
        """Add the gradient of this rank's share of the loss, times `loss_scale`, to the weights' `grad`."""
        sums = self._run(mini_batch, partial(self._learn_from, loss_scale=loss_scale), adds_gradient=True)
        check_finite(self._loss, sums)
        return sums

    def compute_old_logprobs(self, mini_batches: Sequence[MiniBatch]) -> Sums:
        """Give the batches their old log-probs from the present weights. Return their gap from the sampler's."""
        return sum((self._run(batch, self._score, adds_gradient=False) for batch in mini_batches), Sums())

    def _run(self, mini_batch: MiniBatch, one_pass: Pass, adds_gradient: bool) -> Sums:
        if self._retry:
            totals = self._retry.run(mini_batch.micro_batches, one_pass, adds_gradient)
        else:
            totals = Totals()
            for batch in mini_batch.micro_batches:
                one_pass(batch, totals)
        return self._summed_over_ranks(totals)

    def _score(self, batch: MicroBatch, totals: Totals) -> None:
        batch.old_logprobs, batch.entropy = run_pass(self._model, batch.groups, self._temperature)
        self._measure_gap(batch, batch.old_logprobs, totals)

    def _learn_from(self, batch: MicroBatch, totals: Totals, loss_scale: float) -> None:
        if self._loss.needs_reference and batch.ref_logprobs is None:
            assert self._reference, "the learner was made without a reference model"
            batch.ref_logprobs, _ = run_pass(self._reference, batch.groups, self._temperature)
        if batch.is_padding:
            run_pass(self._model, batch.groups, self._temperature, lambda _, logprobs, __: 0 * logprobs.sum())
        else:
            self._forward_and_backward(batch, totals, loss_scale)

    def _forward_and_backward(self, batch: MicroBatch, totals: Totals, loss_scale: float) -> None:
        rollouts = list(rollouts_of(batch.groups))
        starts = np.cumsum([0, *(r.length for r in rollouts)])
        advantages = batch.per_token(lambda r: 0.0 if r.advantage is None else r.advantage)
        credit_weights = batch.per_token(lambda r: 1.0 if r.weight is None else r.weight)
        shares = batch.per_token(lambda r: batch.shares[r])
        sampler_logprobs = batch.per_token(lambda r: r.logprobs)
        sampled = batch.per_token(is_sampled).bool()

        def objective(part: slice, logprobs: Tensor, entropy: Tensor) -> Tensor:
            """Return the loss of the policy tokens in `part`, which come a chunk of logits at a time."""
            old_logprobs = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs[part]
            importance, truncated = self._correction.weights(old_logprobs, sampler_logprobs[part], sampled[part])
            inputs = LossInputs(
                logprobs=logprobs,
                old_logprobs=old_logprobs,
                sampler_logprobs=sampler_logprobs[part],
                ref_logprobs=None if batch.ref_logprobs is None else batch.ref_logprobs[part],
                advantages=advantages[part],
                entropy=entropy,
                mask=torch.ones_like(old_logprobs),
            )
            first, last = np.searchsorted(starts, [part.start, part.stop])
            try:
                losses = token_losses(
                    self._loss, inputs, credit_weights[part], importance, rollouts[first:last], totals
                )
            except InputError as error:
                self._error = self._error or error
                return 0 * logprobs.sum()
            total = (losses * shares[part]).sum()
            totals.add(loss=total, truncated=truncated)
            return total if loss_scale == 1 else total * loss_scale

        logprobs, entropy = run_pass(
            self._model, batch.groups, self._temperature, objective, self._loss.whole_responses
        )
        if batch.old_logprobs is None or batch.entropy is None:  # No weight has changed yet in this step.
            batch.old_logprobs = logprobs
            batch.entropy = entropy
            self._measure_gap(batch, logprobs, totals)
        totals.add(tokens=torch.ones_like(logprobs), nll=-batch.old_logprobs, entropy=batch.entropy)

    def _measure_gap(self, batch: MicroBatch, old_logprobs: Tensor, totals: Totals) -> None:
        sampled = batch.per_token(is_sampled).bool()
        fresh = batch.per_token(lambda r: is_fresh(r, self._step))
        gap = torch.where(sampled, old_logprobs - batch.per_token(lambda r: r.logprobs), 0.0).abs()
        totals.add(gap=gap, compared_tokens=sampled, fresh_gap=gap * fresh, fresh_tokens=fresh)

    def _summed_over_ranks(self, totals: Totals) -> Sums:
        sums = Sums()
        for rank_sums, rank_error in self._ranks.gather((totals.read(), self._error)):
            if rank_error:
                raise self._error or rank_error
            sums += rank_sums
        return sums


def adopt_sampler_logprobs(mini_batches: Sequence[MiniBatch]) -> None:
    """Give the batches the sampler's log-probs as their old ones, which takes no pass."""
    for mini_batch in mini_batches:
        for batch in mini_batch.micro_batches:
            batch.old_logprobs = batch.per_token(lambda r: r.logprobs)
            batch.entropy = batch.per_token(lambda r: r.entropy)
