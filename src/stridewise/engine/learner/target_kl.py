"""The setting `target_kl`: measure the policy before an update, and rescale the update afterwards.

Any `lr` reaches the target. With mini-batches an `update_scale` near 1 is best, since the later ones see the unscaled
update. The warm-up and the schedule scale the target by the square of their factor. The cost is a copy of the trained
weights, and usually three forward passes over the measured tokens. In bfloat16, rounding adds to the measured KL.
"""

from collections.abc import Sequence

from stridewise.core.arrays import Metrics
from stridewise.core.cost import Work
from stridewise.core.rollouts import Group
from stridewise.engine.learner.divergence import Divergence, measured_part
from stridewise.engine.learner.partition import Partition, split_rows
from stridewise.engine.learner.step_size import Rescaler
from stridewise.utils import console


class KlTarget:
    """The rescaling of one update of one model. Make it before the update's first optimizer step."""

    def __init__(self, groups: Sequence[Group], partition: Partition, temperature: float) -> None:
        model = partition.model
        measured = measured_part(groups)
        batches = partition.for_learning(split_rows(measured).groups)
        self._settings = partition.settings
        self._work_of_pass = Work.of(measured)
        self._divergence = Divergence(model, batches, temperature, partition.ranks)
        self._rescaler = Rescaler(model.trainable(), self._divergence, partition.ranks)

    @property
    def work(self) -> Work:
        """The size of all its forward passes so far."""
        return sum([self._work_of_pass] * self._divergence.passes, Work())

    def rescale(self, step: int, lr: float, has_gradient: bool, warnings: console.Warnings) -> Metrics:
        """A step with no gradient still moves by Adam's momentum. That is held under the target, and not scaled up."""
        schedule = lr / self._settings.lr  # The schedule scales the step as it would without a target.
        target = (self._settings.target_kl or 0) * schedule**2
        result = self._rescaler.rescale(target, may_grow=has_gradient)
        if has_gradient and not result.reaches(target):
            warnings.once(
                "target_kl",
                f"Step {step} moved the policy by a KL of {result.kl:.2g}, since no scale of its update was found that "
                f"gives the target of {target:.2g}. The metric update_kl shows any later such step. Choose another "
                "target_kl or lr; a target below bfloat16's rounding needs dtype=float32.",
            )
        return {"update_kl": result.kl, "update_scale": result.scale}
