"""Sample and grade a model's responses to held-out problems."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from stridewise.analysis.answers import Answered, Reply, SameAnswer, majority_vote, problem_key
from stridewise.core.env import Env
from stridewise.core.problems import Problem
from stridewise.core.protocols import Finder, Sampler, Tokenizer
from stridewise.core.ranks import ALONE, Ranks
from stridewise.core.rollouts import Group, Rollout
from stridewise.core.seeds import derive
from stridewise.core.verdicts import Verdict
from stridewise.trainer.play import Sampling
from stridewise.trainer.rescoring import ScoredBatch
from stridewise.trainer.reward_failures import RewardFailures
from stridewise.trainer.rollout import roll_out
from stridewise.utils.secrets import redacted, without_secrets

RESPONSES_AT_ONCE = 256


@dataclass(frozen=True)
class Evaluator:
    sampler: Sampler
    env: Env
    tokenizer: Tokenizer
    same_answer: SameAnswer
    sampling: Sampling
    seed: int
    finder: Finder | None = None
    ranks: Ranks = ALONE
    on_first_batch: Callable[[ScoredBatch], None] | None = None
    """A function that gets the groups that begin with the first problem, to store them for scoring again."""

    def answer(self, problems: Sequence[Problem], done: int = 0) -> Iterator[list[Answered]]:
        """Yield batches of answers, from the `done`-th problem on. Resuming does not move where batches begin."""
        size = max(1, RESPONSES_AT_ONCE // self.sampling.group_size) * self.ranks.count
        failures = RewardFailures()
        for start in range(done - done % size, len(problems) if done < len(problems) else 0, size):
            places = range(start, min(start + size, len(problems)))
            answered, verdicts = zip(*self.ranks.spread(places, partial(self._answer, problems)), strict=True)
            failures.count(verdicts, start, enough=places.stop == len(problems))
            yield list(answered[max(done - start, 0) :])

    def _answer(
        self, problems: Sequence[Problem], places: Sequence[int]
    ) -> list[tuple[Answered, list[Verdict | None]]]:
        seeds = [derive(self.seed, "evaluation", place) for place in places]
        groups = roll_out([problems[p] for p in places], seeds, self.sampler, self.env, self.tokenizer, self.sampling)
        if self.on_first_batch and 0 in places:
            self.on_first_batch(ScoredBatch(groups, self.sampling.trainer_state))
        return [(self._answered(group), [r.verdict for r in group.rollouts]) for group in groups]

    def _answered(self, group: Group) -> Answered:
        problem = group.problem
        replies = tuple(self._reply(rollout, rollout.verdict) for rollout in group.rollouts if rollout.verdict)
        key = problem_key(problem)
        majority = majority_vote(problem, replies, self.same_answer)
        return Answered(redacted(problem.id), key, problem.question, problem.answer, majority, replies, problem.subject)

    def _reply(self, rollout: Rollout, verdict: Verdict) -> Reply:
        return Reply(
            text=rollout.text,
            tokens=rollout.length,
            cut_off=rollout.cut_off,
            extracted=verdict.extracted,
            reason=verdict.stated_reason.value,
            correct=None if verdict.inferred else rollout.correct,
            reward=rollout.reward,
            turns=rollout.turns,
            phrase_tokens=self._phrase_tokens(rollout),
            metrics=verdict.metrics,
            logged=without_secrets(verdict.logged),
        )

    def _phrase_tokens(self, rollout: Rollout) -> dict[str, int]:
        if not self.finder:
            return {}
        phrases = self.finder.find(rollout)
        return {
            name: len({place for p in phrases if p.pattern == name for place in range(p.start, p.stop)})
            for name in self.finder.names
        }
