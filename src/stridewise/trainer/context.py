"""The fixed things that a run's steps work with, and one step's view of them."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from stridewise.core.protocols import POLICY, Env, Finder, Guide, Sampler, Tokenizer
from stridewise.core.ranks import ALONE, Ranks
from stridewise.core.seeds import derive
from stridewise.core.types import Group, Metrics, Problem, Request, Sample, rollouts_of
from stridewise.trainer.data_order import Order
from stridewise.trainer.rollout import Sampling, roll_out
from stridewise.trainer.sharing import collect_groups


@dataclass(frozen=True)
class RolloutContext:
    env: Env
    tokenizer: Tokenizer
    order: Order[Problem]
    sampling: Sampling
    seed: int
    finder: Finder | None = None
    ranks: Ranks = ALONE


class LocalStepContext:
    """It shares the sampling out among the ranks, and counts tokens and seconds."""

    def __init__(
        self, rollout_context: RolloutContext, samplers: Mapping[str, Sampler], step: int, guide: Guide | None = None
    ) -> None:
        self._rollout_context, self._samplers, self.step, self._guide = rollout_context, samplers, step, guide
        self._started = time.perf_counter()
        self._seconds: dict[str, float] = {}
        self._homes: dict[int, int] = {}
        """By the hash of a prompt and its response, the rank that has their cache."""
        self.sampled_tokens = 0
        self.temperature = rollout_context.sampling.temperature

    def seed(self, purpose: str, number: int) -> int:
        return derive(self._rollout_context.seed, self.step, purpose, number)

    def sample(self, requests: Sequence[Request], model: str = POLICY) -> list[list[Sample]]:
        ranks = self._rollout_context.ranks
        owners = [
            turn if r.parent is None or not self._homes else self._homes.get(hash(r.parent.tobytes()), turn)
            for r, turn in zip(requests, ranks.in_turn(len(requests)), strict=True)
        ]
        results = ranks.spread(requests, self._samplers[model].sample, owners)
        self.sampled_tokens += sum(len(sample.tokens) for samples in results for sample in samples)
        return results

    def roll_out(self, problems: Sequence[Problem], purpose: str, group_size: int | None = None) -> list[Group]:
        if group_size == 0:
            return []
        return self.collect(problems, lambda: self.own_groups(problems, purpose, group_size))

    def own_groups(self, problems: Sequence[Problem], purpose: str, group_size: int | None) -> list[Group]:
        """Those of this rank's share of the problems. It waits for no other rank, and so can run in a thread."""
        rollout_context, own = self._rollout_context, self._rollout_context.ranks.own
        sampling = replace(
            rollout_context.sampling, group_size=group_size or rollout_context.sampling.group_size, guide=self._guide
        )
        seeds = [self.seed(purpose, place) for place in own(range(len(problems)))]
        groups = roll_out(
            own(problems), seeds, self._samplers[POLICY], rollout_context.env, rollout_context.tokenizer, sampling
        )
        if finder := rollout_context.finder:
            return [group.having(replace(r, phrases=finder.find(r)) for r in group.rollouts) for group in groups]
        return groups

    def collect(self, problems: Sequence[Problem], own_groups: Callable[[], Sequence[Group]]) -> list[Group]:
        ranks = self._rollout_context.ranks
        groups = collect_groups(ranks, problems, own_groups)
        self.sampled_tokens += sum(rollout.length for rollout in rollouts_of(groups))
        if self._rollout_context.sampling.keep and ranks.count > 1:
            for group, rank in zip(groups, ranks.in_turn(len(groups)), strict=True):
                self._homes |= {hash(np.concatenate([group.prompt, r.tokens]).tobytes()): rank for r in group.rollouts}
        return groups

    def problems(self, step: int) -> list[Problem]:
        return self._rollout_context.order.batch(step)

    def spare_problems(self, count: int, purpose: str) -> list[Problem]:
        return self._rollout_context.order.spare(count, self.step, purpose)

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[f"seconds_{activity}"] = time.perf_counter() - started

    def accounts(self) -> Metrics:
        return {"sampled_tokens": self.sampled_tokens, "seconds": time.perf_counter() - self._started, **self._seconds}
