"""`eval --verifier`: the verifier critiques a response, and the policy goes on from the first step marked wrong."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from stridewise.core.env import Env
from stridewise.core.protocols import POLICY, Sampler, Tokenizer
from stridewise.core.rollouts import Group, Rollout
from stridewise.core.settings import Role
from stridewise.methods.feedback.carried import carried_settings
from stridewise.methods.feedback.client import REVIEW, Solution, VerifierClient
from stridewise.methods.feedback.prompts import kept_steps
from stridewise.methods.feedback.redirection import prefix_at
from stridewise.methods.feedback.settings import VERIFIER, FeedbackPrompts, VerifierServers
from stridewise.methods.spec import NamedModel, Needs, SeedOf, Writing
from stridewise.trainer.continuations import Prefix, continue_and_grade
from stridewise.trainer.play import Sampling


class RetryPrompts(FeedbackPrompts):
    verifier: Annotated[str | None, Role.PATH, Role.FLAG] = None
    """A verifier that critiques each response, after which the policy may retry. The default is none."""


class RetrySettings(VerifierServers):
    """The `Retrying` of language feedback."""

    feedback: RetryPrompts = RetryPrompts()
    retries: int = Field(1, ge=1)
    """How often a verifier may send a response back to the policy."""

    @property
    def on(self) -> bool:
        return bool(self.feedback.verifier)

    @property
    def needs(self) -> Needs:
        if not self.on:
            return Needs()
        writing = Writing(self.feedback.critique_tokens, "verifier_sampler", self.verifier_sampler)
        verifier = NamedModel(self.feedback.verifier, writing=writing)
        return Needs(models={VERIFIER: verifier})

    @property
    def carried(self) -> Mapping[str, Any]:
        return carried_settings(self.feedback.verifier)

    def retrier(
        self, samplers: Mapping[str, Sampler], tokenizers: Mapping[str, Tokenizer], env: Env, sampling: Sampling
    ) -> "CritiqueRetrier":
        client = VerifierClient(self.feedback, tokenizers[VERIFIER], sampling.max_new_tokens)
        once = replace(sampling, group_size=1)
        return CritiqueRetrier(
            client, samplers[VERIFIER], samplers[POLICY], env, tokenizers[POLICY], once, self.retries
        )


@dataclass(frozen=True)
class CritiqueRetrier:
    """A `Retrier` in which only the verifier decides when to stop. No grade is looked at."""

    client: VerifierClient
    verifier: Sampler
    policy: Sampler
    env: Env
    tokenizer: Tokenizer
    sampling: Sampling
    """The policy's sampling, with a group size of 1."""
    retries: int

    def retry(self, first: Sequence[Group], seed: SeedOf) -> tuple[list[Rollout], list[int]]:
        latest = [group.rollouts[0] for group in first]
        tokens = [rollout.length for rollout in latest]
        pending = list(range(len(first)))
        quoted: dict[int, tuple[str, ...]] = {}  # Steps that were only in the prompt of the latest response.

        for attempt in range(self.retries):
            solutions = [
                Solution.of("", first[place], latest[place], self.env, self.tokenizer).after(quoted.get(place, ()))
                for place in pending
            ]
            seeds = [seed("critique", attempt, place) for place in pending]
            groups, _ = self.client.critique(solutions, 1, self.verifier.sample, self.sampling.temperature, seeds)
            critiques = {place: group.rollouts[0] for place, group in zip(pending, groups, strict=True) if group}

            prefixes: dict[int, Prefix] = {}
            for place, critique in critiques.items():
                tokens[place] += critique.length
                review = REVIEW.of(critique)
                if not review.can_redirect:
                    continue
                review = replace(review, anchor=review.first_error)
                if prefix := prefix_at(self.client.prompts, first[place].problem, review, self.env, self.tokenizer):
                    prefixes[place] = prefix
                    if not (self.client.prompts.keep_steps or prefix.recording):
                        quoted[place] = review.steps[: kept_steps(review, review.first_error or 0)]

            pending = list(prefixes)
            seeds = [seed("retry", attempt, place) for place in pending]
            continued = continue_and_grade(
                list(prefixes.values()), seeds, self.policy, self.env, self.tokenizer, self.sampling
            )
            for (place, prefix), [rest] in zip(prefixes.items(), continued, strict=True):
                # A recording lacks the critique's note, so a further retry can replay it.
                kept = prefix.recording.rollout if prefix.recording else prefix.so_far
                latest[place] = kept.followed_by(rest)
                tokens[place] += rest.length
        return latest, tokens
