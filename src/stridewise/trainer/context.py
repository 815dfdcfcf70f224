"""What rollouts need: the parts that are fixed for a run, and one step's view of them."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from stridewise.core.arrays import Metrics, Tokens, common_length
from stridewise.core.cost import Work
from stridewise.core.env import Env
from stridewise.core.problems import Problem
from stridewise.core.protocols import POLICY, Actor, AnswerProbe, Finder, Guide, Tokenizer, TokenScores
from stridewise.core.ranks import ALONE, Ranks
from stridewise.core.rollouts import Group, Rollout, rollouts_of
from stridewise.core.samples import Request, Sample
from stridewise.core.seeds import derive
from stridewise.core.verdicts import TrainerState
from stridewise.trainer.continuations import Prefix, continue_and_grade
from stridewise.trainer.data_order import Order
from stridewise.trainer.play import Sampling
from stridewise.trainer.prefixes import AdaptivePrefixes
from stridewise.trainer.rollout import collect_groups, roll_out


@dataclass(frozen=True)
class RolloutContext:
    """The parts of a run that are the same in every step."""

    env: Env
    tokenizer: Tokenizer
    order: Order[Problem]
    sampling: Sampling
    seed: int
    finder: Finder | None = None
    ranks: Ranks = ALONE
    answer_probe: AnswerProbe | None = None
    steps: int = 1
    """The run's last step."""
    prefixes: AdaptivePrefixes | None = None

    def trainer_state(self, done: int) -> TrainerState:
        """Return what reward functions are told once `done` steps are over."""
        return TrainerState(
            global_step=done,
            max_steps=self.steps,
            epoch=self.order.epochs(done),
            num_train_epochs=max(1, math.ceil(self.order.epochs(self.steps))),
            is_world_process_zero=not self.ranks.index,
        )


class StepContext:
    """The way in which a method's parts sample, score and grade during one step.

    Every rank makes the same calls and gets the whole result. The context shares the work, and counts its cost.
    """

    def __init__(
        self,
        rollouts: RolloutContext,
        actors: Mapping[str, Actor],
        step: int,
        guide: Guide | None = None,
        bonuses: Sequence[Callable[[Rollout], float]] = (),
        weights_version: int | None = None,
    ) -> None:
        """`weights_version` is the step whose weights the samplers hold, by default the one before `step`."""
        self.rollouts = rollouts
        self.step = step
        self.tokenizer = rollouts.tokenizer
        self.temperature = rollouts.sampling.temperature
        self.bonuses = bonuses
        """What is added to a continuation's reward, as it is to a response's."""
        self.rolled_out: list[Group] = []
        """Every group that was sampled for this step, also those that an explorer drops."""
        self.sampled_tokens = 0
        self.flops = 0

        done = max(step - 1, 0)
        self._sampling = replace(
            rollouts.sampling,
            trainer_state=rollouts.trainer_state(done),
            weights_version=done if weights_version is None else weights_version,
        )
        self._actors = actors
        self._guide = guide
        self._ranks = rollouts.ranks
        self._started = time.perf_counter()
        self._seconds: dict[str, float] = {}
        self._cached_on: dict[int, int] = {}
        """The rank that has a row's KV cache, by the hash of the row's tokens."""

    @property
    def models(self) -> list[str]:
        """The names under which models sample and score."""
        return list(self._actors)

    def seed(self, purpose: str, number: int) -> int:
        return derive(self.rollouts.seed, self.step, purpose, number)

    def problems(self) -> list[Problem]:
        """Return the step's own batch."""
        return self.rollouts.order.batch(self.step)

    def roll_out(
        self, problems: Sequence[Problem], purpose: str, group_size: int | None = None, reveal: bool = False
    ) -> list[Group]:
        """Return a graded group of the policy for each problem. Each `purpose` has random streams of its own.

        With `reveal`, they get the run's prefixes, if it has any. That is for groups to learn from, and not to measure.
        """
        return self.collect(problems, lambda: self.roll_out_share(problems, purpose, group_size, reveal))

    def measure(self, problems: Sequence[Problem], purpose: str, group_size: int) -> list[Group]:
        """Roll out groups that cost tokens and are no part of the step, so that a curriculum does not see them."""
        groups = collect_groups(self._ranks, problems, lambda: self.roll_out_share(problems, purpose, group_size))
        self._count_sampling(POLICY, Work.of(groups))
        return groups

    def roll_out_share(
        self, problems: Sequence[Problem], purpose: str, group_size: int | None, reveal: bool = False
    ) -> list[Group]:
        """Roll out this rank's share of the problems. No other rank is waited for, so a thread may do it."""
        sampling = replace(self._sampling, group_size=group_size or self._sampling.group_size, guide=self._guide)
        share = self._ranks.share(problems)
        seeds = [self.seed(purpose, place) for place in self._ranks.share(range(len(problems)))]
        prefixes = self.rollouts.prefixes
        revealed = list(map(prefixes.draw, share, seeds)) if prefixes and reveal else None
        sampler = self._actors[POLICY].sampler
        groups = roll_out(share, seeds, sampler, self.rollouts.env, self.tokenizer, sampling, revealed)
        return [group.with_rollouts(map(self._with_phrases, group.rollouts)) for group in groups]

    def collect(self, problems: Sequence[Problem], share: Callable[[], Sequence[Group]]) -> list[Group]:
        """Exchange the results of `roll_out_share`, and count them toward this step."""
        groups = collect_groups(self._ranks, problems, share)
        self.rolled_out += groups
        self._count_sampling(POLICY, Work.of(groups))
        if self._sampling.keep and self._ranks.count > 1:
            self._note_caches(groups)
        return groups

    def continue_and_grade(self, prefixes: Sequence[Prefix], count: int, purpose: str) -> list[Group]:
        """Play `count` continuations of each prefix to their ends, and grade the whole episodes that they make."""
        sampling = replace(self._sampling, group_size=count)
        sampler = self._actors[POLICY].sampler

        def play_share(places: Sequence[int]) -> list[tuple[Rollout, ...]]:
            share = [prefixes[place] for place in places]
            seeds = [self.seed(purpose, place) for place in places]
            return continue_and_grade(share, seeds, sampler, self.rollouts.env, self.tokenizer, sampling, self._bonus)

        owners = self._owners([prefix.parent for prefix in prefixes])
        continued = self._ranks.spread(range(len(prefixes)), play_share, owners)
        groups = [prefix.group(rollouts) for prefix, rollouts in zip(prefixes, continued, strict=True)]
        for prefix, group in zip(prefixes, groups, strict=True):
            self._count_sampling(POLICY, Work.of([group], _cached(group.prompt, prefix.parent)))
        return groups

    def sample(self, requests: Sequence[Request], model: str = POLICY) -> list[list[Sample]]:
        """Return each request's samples, which no environment sees."""
        owners = self._owners([request.parent for request in requests])
        results = self._ranks.spread(requests, self._actors[model].sampler.sample, owners)
        for request, samples in zip(requests, results, strict=True):
            sequences = [np.concatenate([request.prompt, sample.tokens]) for sample in samples]
            drawn = sum(len(sample.tokens) for sample in samples)
            cached = request.prompt[: _cached(request.prompt, request.parent)]
            self._count_sampling(model, Work.of_sequences(sequences, drawn, cached))
        version = self._sampling.weights_version
        return [[replace(sample, weights_version=version) for sample in samples] for samples in results]

    def score(self, groups: Sequence[Group], model: str = POLICY) -> list[TokenScores]:
        """Return each rollout's log-probs and entropies under a model's present weights, at the run's temperature."""
        actor = self._actors[model]
        self.flops += actor.cost.forward(Work.of(groups))
        if len(groups) < self._ranks.count:  # A scorer gives whole groups to the ranks, and would leave some idle.
            groups = [part for group in groups for part in _split(group, self._ranks.count)]
        return actor.scorer.score(groups, self.temperature)

    def with_entropies(self, groups: Sequence[Group], model: str = POLICY) -> list[Group]:
        """Fill in the entropies that the model's sampler could not compute."""
        lacking = [group.with_rollouts(r for r in group.rollouts if not r.has_entropy) for group in groups]
        rollouts = list(rollouts_of(lacking))
        if not rollouts:
            return list(groups)
        scores = self.score(lacking, model)
        filled = {r: replace(r, entropy=score.entropy) for r, score in zip(rollouts, scores, strict=True)}
        return [group.with_rollouts(filled.get(r, r) for r in group.rollouts) for group in groups]

    def grade_forced(self, answers: Sequence[tuple[Problem, Tokens]]) -> list[bool | None]:
        """Grade forced answers. Each rank takes an unbroken stretch, since equal neighbours are graded once."""
        assert self.rollouts.answer_probe
        owners = [place * self._ranks.count // len(answers) for place in range(len(answers))]
        return self._ranks.spread(answers, self.rollouts.answer_probe.judge, owners)

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[f"seconds_{activity}"] = time.perf_counter() - started

    def costs(self) -> Metrics:
        return {
            "sampled_tokens": self.sampled_tokens,
            "flops": self.flops,
            "seconds": time.perf_counter() - self._started,
            **self._seconds,
        }

    def _count_sampling(self, model: str, work: Work) -> None:
        self.sampled_tokens += work.predictions
        self.flops += self._actors[model].cost.forward(work)

    def _with_phrases(self, rollout: Rollout) -> Rollout:
        finder = self.rollouts.finder
        return replace(rollout, phrases=finder.find(rollout)) if finder else rollout

    def _bonus(self, episode: Rollout) -> float:
        if not self.bonuses:
            return 0.0
        episode = self._with_phrases(episode)
        return sum(bonus(episode) for bonus in self.bonuses)

    def _note_caches(self, groups: Sequence[Group]) -> None:
        for group, rank in zip(groups, self._ranks.in_turn(len(groups)), strict=True):
            for rollout in group.rollouts:
                for start in (0, *rollout.row_starts):
                    self._cached_on[hash(rollout.row_around(group.prompt, start).tobytes())] = rank

    def _owners(self, parents: Sequence[Tokens | None]) -> list[int]:
        """Give each piece of work to the rank that has the KV cache of its parent, or else to the ranks in turn."""
        owners = self._ranks.in_turn(len(parents))
        for place, parent in enumerate(parents):
            if parent is not None and self._cached_on:
                owners[place] = self._cached_on.get(hash(parent.tobytes()), owners[place])
        return owners


def _cached(prompt: Tokens, parent: Tokens | None) -> int:
    """Count the prompt's tokens that were computed for its parent. The last runs again, for its logits."""
    return 0 if parent is None else common_length(prompt[:-1], parent[:-1])


def _split(group: Group, count: int) -> list[Group]:
    """Split a group's rollouts, in their order, into at most `count` groups of about one size."""
    size = max(1, math.ceil(len(group.rollouts) / count))
    return [group.with_rollouts(group.rollouts[start : start + size]) for start in range(0, len(group.rollouts), size)]
