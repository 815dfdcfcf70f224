"""Where a step's first groups come from."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import Thread
from typing import Protocol

from stridewise.core.arrays import Metrics
from stridewise.core.rollouts import Group
from stridewise.runs.interrupts import reward_delays_stop
from stridewise.trainer.context import StepContext

PURPOSE = "rollout"
"""The label of the seeds of a step's own problems."""


class RolloutSource(Protocol):
    """The supplier of the graded groups with which each step begins.

    Whatever it samples goes through the context, which counts the cost. It may also return groups of earlier steps:
    each rollout has the version of its weights, and the loss corrects for its age.
    """

    def groups(self, context: StepContext, group_size: int) -> list[Group]: ...

    def preparing(self, context: StepContext, group_size: int) -> AbstractContextManager[None]:
        """Return a block in which to work for the step of `context`. The step before it makes its update there."""

    def observe(self, step: int, credited: Sequence[Group]) -> Metrics:
        """Take the groups that a step learns from. Only a source that replays them has any use for them."""
        return {}


class FreshRollouts(RolloutSource):
    """A source that samples each step's problems in that step, with the present weights."""

    def groups(self, context: StepContext, group_size: int) -> list[Group]:
        return context.roll_out(context.problems(), PURPOSE, group_size, reveal=True)

    def preparing(self, context: StepContext, group_size: int) -> AbstractContextManager[None]:
        return nullcontext()


class RolloutsAhead(RolloutSource):
    """A source that samples each step's problems during the update before it. A run's first step is fresh."""

    def __init__(self, last_step: int) -> None:
        self._last_step = last_step
        self._shares: dict[int, Future[list[Group]]] = {}
        """The groups of this rank, by the step that they are for."""

    def groups(self, context: StepContext, group_size: int) -> list[Group]:
        share = self._shares.pop(context.step, None)
        if share is None:
            return context.roll_out(context.problems(), PURPOSE, group_size, reveal=True)
        return context.collect(context.problems(), share.result)

    @contextmanager
    def preparing(self, context: StepContext, group_size: int) -> Iterator[None]:
        """Sample during the block, and wait at its end, so that new weights never arrive in mid-response.

        An error waits for the context's step, so that the step before it is finished first.
        """
        if context.step > self._last_step:
            yield
            return
        problems = context.problems()
        share: Future[list[Group]] = Future()
        self._shares[context.step] = share

        def sample() -> None:
            try:
                share.set_result(context.roll_out_share(problems, PURPOSE, group_size, reveal=True))
            except Exception as error:
                share.set_exception(error)

        Thread(target=sample, daemon=True).start()
        yield
        while wait([share], 0.5).not_done and not reward_delays_stop():
            pass
