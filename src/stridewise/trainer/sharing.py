"""Parts whose work the ranks share out, behind the seams that they had."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from stridewise.core.protocols import AnswerProbe, Attempt, Env, ProbePrompt, Sampler, Stateful
from stridewise.core.ranks import Ranks
from stridewise.core.types import Group, Problem, Request, Sample, Tokens, Verdict


def collect_groups(ranks: Ranks, problems: Sequence[Problem], own: Callable[[], Sequence[Group]]) -> list[Group]:
    """A group for each problem, given those of this rank's problems. All ranks have the problems, so none are sent."""
    parts = ranks.collect(lambda: [(group.prompt, group.rollouts) for group in own()], ranks.in_turn(len(problems)))
    return [Group(problem, *part) for problem, part in zip(problems, parts, strict=True)]


@dataclass(frozen=True)
class SharedSampler:
    sampler: Sampler
    ranks: Ranks

    def sample(self, requests: Sequence[Request]) -> list[list[Sample]]:
        return self.ranks.spread(requests, self.sampler.sample)


@dataclass(frozen=True)
class SharedEnv:
    """For questions. A world's episode stays on the rank that began it."""

    env: Env
    ranks: Ranks

    def prompt(self, problem: Problem) -> Tokens:
        return self.env.prompt(problem)

    def respond(self, attempts: Sequence[Attempt]) -> list[Tokens | Verdict]:
        return self.ranks.spread(attempts, self.env.respond)


@dataclass(frozen=True)
class SharedAnswerProbe:
    answer_probe: AnswerProbe
    ranks: Ranks

    def prompt(self, problem: Problem, prompt: Tokens, prefix: Tokens) -> ProbePrompt:
        return self.answer_probe.prompt(problem, prompt, prefix)

    def judge(self, answers: Sequence[tuple[Problem, Tokens]]) -> list[bool | None]:
        """In unbroken stretches, since neighbours are often equal and then graded once."""
        owners = [place * self.ranks.count // len(answers) for place in range(len(answers))]
        return self.ranks.spread(answers, self.answer_probe.judge, owners)


@dataclass(frozen=True)
class SharedState:
    """A part that is the same on all ranks, and so saved by one."""

    part: Stateful
    ranks: Ranks

    def save(self, folder: Path) -> None:
        self.ranks.lead(lambda: self.part.save(folder))

    def load(self, folder: Path) -> None:
        self.part.load(folder)
