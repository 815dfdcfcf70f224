"""The fixed things that a run's steps work with, and one step's view of them."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from stridewise.episodes import Sampling, roll_out
from stridewise.order import Order
from stridewise.records import Group, Metrics, Problem, Request, Sample
from stridewise.seams import Codec, Env, Sampler
from stridewise.seeds import derive


@dataclass(frozen=True)
class Scene:
    env: Env
    codec: Codec
    order: Order[Problem]
    sampling: Sampling
    seed: int


class StepStage:
    """The Stage of one step. It keeps the step's accounts: tokens sampled, and seconds by activity."""

    def __init__(self, scene: Scene, sampler: Sampler, step: int) -> None:
        self._scene, self._sampler, self._step = scene, sampler, step
        self._started = time.perf_counter()
        self._seconds: dict[str, float] = {}
        self.sampled_tokens = 0
        self.temperature = scene.sampling.temperature

    def seed(self, purpose: str, number: int) -> int:
        return derive(self._scene.seed, self._step, purpose, number)

    def sample(self, requests: Sequence[Request]) -> list[list[Sample]]:
        results = self._sampler.sample(requests)
        self.sampled_tokens += sum(len(sample.tokens) for samples in results for sample in samples)
        return results

    def roll_out(self, problems: Sequence[Problem], purpose: str) -> list[Group]:
        scene = self._scene
        seeds = [self.seed(purpose, place) for place in range(len(problems))]
        return roll_out(problems, seeds, self, scene.env, scene.codec, scene.sampling)

    def spare_problems(self, count: int, purpose: str) -> list[Problem]:
        return self._scene.order.spare(count, self._step, purpose)

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[f"seconds_{activity}"] = time.perf_counter() - started

    def accounts(self) -> Metrics:
        return {"sampled_tokens": self.sampled_tokens, "seconds": time.perf_counter() - self._started, **self._seconds}
