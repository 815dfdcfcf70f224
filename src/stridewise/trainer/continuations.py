"""Continue the beginning of an episode to its end, and grade the result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from stridewise.core.arrays import Mask, Tokens
from stridewise.core.env import NO_LIMITS, Attempt, Env, Episode, Observation, Reply
from stridewise.core.problems import Problem
from stridewise.core.protocols import Sampler, Tokenizer
from stridewise.core.rollouts import Group, Rollout
from stridewise.core.verdicts import Verdict
from stridewise.trainer.play import Member, PendingTurn, Sampling, batches_at_once, play, under_way
from stridewise.trainer.retracing import Departure, Recording, retrace
from stridewise.utils.errors import InputError


@dataclass(frozen=True, eq=False)
class Prefix:
    """The first `tokens` of a response to `prompt`. The next token is the policy's."""

    problem: Problem
    prompt: Tokens
    tokens: Tokens
    mask: Mask
    parent: Tokens | None = None
    """An earlier prompt and response, whose KV cache a sampler may reuse."""
    row_starts: tuple[int, ...] = ()
    """As in a Rollout."""
    revealed: int = 0
    """As in a Rollout."""
    recording: Recording | None = None
    """The turns that bring an Env with a state to this point. The policy sees `prompt` and `tokens`, and not these."""

    @classmethod
    def of(cls, group: Group, rollout: Rollout, length: int) -> Self:
        """A prefix that would end before or inside an environment's reply takes in the whole reply."""
        length += int(rollout.mask[length:].argmax())
        start = rollout.part(0, length)
        parent = rollout.row_around(group.prompt, length)
        recording = None
        if group.seed is not None:
            turns = sum(stop < length for _, stop in rollout.turn_spans)
            snapshots = rollout.verdict.snapshots if rollout.verdict else ()
            snapshot = snapshots[turns] if turns < len(snapshots) else None
            recording = Recording(group.seed, group.prompt, replace(start, verdict=None), turns, snapshot)
        return cls(
            group.problem, group.prompt, start.tokens, start.mask, parent, start.row_starts, start.revealed, recording
        )

    @property
    def so_far(self) -> Rollout:
        return replace(Rollout.unsampled(self.tokens, self.mask, self.row_starts), revealed=self.revealed)

    def group(self, continuations: tuple[Rollout, ...]) -> Group:
        """The group's prompt is what the policy saw after the prefix, so only the continuations would be trained."""
        return Group(self.problem, self.so_far.context_at(self.prompt), continuations)


def continue_and_grade(
    prefixes: Sequence[Prefix],
    seeds: Sequence[int],
    sampler: Sampler,
    env: Env,
    tokenizer: Tokenizer,
    sampling: Sampling,
    bonus: Callable[[Rollout], float] = lambda _: 0.0,
) -> list[tuple[Rollout, ...]]:
    """Return the continuations of each prefix, each with the verdict and the bonus of the whole episode.

    A turn that the prefix has begun has only the rest of its length limit.
    """
    sampling = replace(sampling, keep=False)
    members = [_members(prefix, seed, sampling) for prefix, seed in zip(prefixes, seeds, strict=True)]
    ended: dict[Episode, Rollout] = {}
    for batch in batches_at_once(env, [prefix.problem for prefix in prefixes], sampling.group_size):
        together = [(prefixes[place], members[place][part]) for place, part in batch]
        ended |= _play_on(together, sampler, env, tokenizer, sampling)

    def continuation(episode: Rollout, prefix: Prefix) -> Rollout:
        rest = episode.part(len(prefix.tokens))
        return replace(rest, text=tokenizer.decode(rest.tokens), bonus=bonus(episode))

    return [
        tuple(continuation(ended[member.episode], prefix) for member in group)
        for prefix, group in zip(prefixes, members, strict=True)
    ]


def _members(prefix: Prefix, seed: int, sampling: Sampling) -> list[Member]:
    """The policy draws from `seed`, and the Env from the seed that it had in the recording."""
    recording = prefix.recording
    env_seed = recording.seed if recording else seed
    snapshot = recording.snapshot if recording else None
    return [
        Member(Episode(prefix.problem, env_seed, sampling.trainer_state, snapshot=snapshot), seed, number)
        for number in range(sampling.group_size)
    ]


def _play_on(
    groups: Sequence[tuple[Prefix, Sequence[Member]]],
    sampler: Sampler,
    env: Env,
    tokenizer: Tokenizer,
    sampling: Sampling,
) -> dict[Episode, Rollout]:
    prefix_of = {member.episode: prefix for prefix, members in groups for member in members}

    def as_recorded(attempt: Attempt) -> Attempt:
        return _as_recorded(attempt, prefix_of[attempt.episode], tokenizer)

    with under_way(env, list(prefix_of)):
        replies = _retraced(groups, env, tokenizer)
        failed: dict[Episode, Rollout] = {}
        turns = []
        for prefix, members in groups:
            limits = NO_LIMITS
            for member in members:
                reply = replies.get(member.episode)
                if isinstance(reply, Verdict):
                    unplayed = replace(prefix.so_far, weights_version=sampling.weights_version)
                    failed[member.episode] = replace(unplayed, verdict=reply)
                elif isinstance(reply, Observation):
                    limits = reply.limits
            if going := [member for member in members if member.episode not in failed]:
                turns.append(
                    PendingTurn(going, prefix.prompt, prefix.so_far, going[0].first_seed, prefix.parent, limits)
                )
        return failed | play(turns, sampler, env, tokenizer, sampling, as_recorded)


def _as_recorded(attempt: Attempt, prefix: Prefix, tokenizer: Tokenizer) -> Attempt:
    """Take out any note that the prefix has added to its recording, so that no reward function can grade it."""
    recording = prefix.recording
    length = len(prefix.prompt) + len(prefix.tokens)
    if not recording or length == len(recording.prompt) + len(recording.rollout.tokens):
        return attempt
    rollout = recording.rollout.followed_by(attempt.rollout.part(len(prefix.tokens)))
    return Attempt(attempt.episode, recording.prompt, replace(rollout, text=tokenizer.decode(rollout.tokens)))


def _retraced(
    groups: Sequence[tuple[Prefix, Sequence[Member]]], env: Env, tokenizer: Tokenizer
) -> Mapping[Episode, Reply]:
    """Bring each episode that has a state to the end of its prefix, and return the last reply that it got."""
    recordings: dict[Episode, Recording] = {}
    for prefix, members in groups:
        if env.has_state(prefix.problem):
            assert prefix.recording, "An episode with a state goes on only from a recording."
            recordings |= dict.fromkeys((member.episode for member in members), prefix.recording)
    if not recordings:
        return {}

    replies: dict[Episode, Reply] = {}
    for episode, reached in retrace(recordings, env, tokenizer).items():
        if isinstance(reached, Departure):
            raise InputError(
                f"{episode.problem.id}: the environment or agent does not repeat itself, so no episode can go on from "
                f"its middle. With the same seed and the same actions, {reached.in_words(tokenizer)}. Make its "
                "observations depend only on those, or choose a method that takes no continuations, such as grpo."
            )
        replies[episode] = reached
    return replies
