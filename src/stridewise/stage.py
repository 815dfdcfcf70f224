"""The fixed things that a run's steps work with, and one step's view of them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from stridewise.episodes import Sampling, roll_out
from stridewise.order import Order
from stridewise.records import Group, Metrics, Problem, Request, Sample
from stridewise.seams import POLICY, Codec, Env, Finder, Guide, Sampler
from stridewise.seeds import derive


@dataclass(frozen=True)
class Scene:
    env: Env
    codec: Codec
    order: Order[Problem]
    sampling: Sampling
    seed: int
    finder: Finder | None = None


class StepStage:
    """The Stage of one step. It keeps the step's accounts: tokens sampled, and seconds by activity."""

    def __init__(self, scene: Scene, samplers: Mapping[str, Sampler], step: int, guide: Guide | None = None) -> None:
        self._scene, self._samplers, self.step, self._guide = scene, samplers, step, guide
        self._started = time.perf_counter()
        self._seconds: dict[str, float] = {}
        self.sampled_tokens = 0
        self.temperature = scene.sampling.temperature

    def seed(self, purpose: str, number: int) -> int:
        return derive(self._scene.seed, self.step, purpose, number)

    def sample(self, requests: Sequence[Request], model: str = POLICY) -> list[list[Sample]]:
        results = self._samplers[model].sample(requests)
        self.sampled_tokens += sum(len(sample.tokens) for samples in results for sample in samples)
        return results

    def roll_out(self, problems: Sequence[Problem], purpose: str, group_size: int | None = None) -> list[Group]:
        if group_size == 0:
            return []
        scene = self._scene
        sampling = replace(scene.sampling, group_size=group_size or scene.sampling.group_size, guide=self._guide)
        seeds = [self.seed(purpose, place) for place in range(len(problems))]
        groups = roll_out(problems, seeds, self, scene.env, scene.codec, sampling)
        if finder := scene.finder:
            return [group.having(replace(r, phrases=finder.find(r)) for r in group.rollouts) for group in groups]
        return groups

    def problems(self, step: int) -> list[Problem]:
        return self._scene.order.batch(step)

    def spare_problems(self, count: int, purpose: str) -> list[Problem]:
        return self._scene.order.spare(count, self.step, purpose)

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[f"seconds_{activity}"] = time.perf_counter() - started

    def accounts(self) -> Metrics:
        return {"sampled_tokens": self.sampled_tokens, "seconds": time.perf_counter() - self._started, **self._seconds}
