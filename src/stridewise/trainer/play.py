"""The loop in which the policy and an Env take turns. All episodes are sampled together."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace

from stridewise.core.arrays import Tokens
from stridewise.core.env import NO_LIMITS, Attempt, Env, Episode, Observation, Reply, TurnLimits
from stridewise.core.guidance import History
from stridewise.core.problems import Problem
from stridewise.core.protocols import Guide, Sampler, Tokenizer
from stridewise.core.rollouts import Rollout
from stridewise.core.samples import Request
from stridewise.core.seeds import derive
from stridewise.core.token_text import StopStrings
from stridewise.core.verdicts import UNTRAINED, TrainerState, Verdict

GRACE_SECONDS = 1.0
"""How long episodes that can go on wait for replies that are not ready, so that they are sampled together."""


@dataclass(frozen=True)
class Sampling:
    """How to sample a batch of episodes."""

    group_size: int
    max_new_tokens: int
    """The limit of each turn."""
    temperature: float
    keep: bool = False
    """Whether later requests will branch from these responses, so that their KV cache is worth keeping."""
    guide: Guide | None = None
    trainer_state: TrainerState = UNTRAINED
    weights_version: int | None = None
    """The training step after which the sampler's weights were taken. Each rollout records it."""


@dataclass(frozen=True, eq=False)
class Member:
    """An episode as the sampler knows it."""

    episode: Episode
    group_seed: int
    number: int
    """The episode's place in its group."""

    @property
    def first_seed(self) -> int:
        """The seed of a first turn that this member takes together with later ones."""
        return derive(self.group_seed, self.number) if self.number else self.group_seed


@dataclass(frozen=True, eq=False)
class PendingTurn:
    """A turn that the policy has yet to take or to finish, in some episodes of one group that are equal so far."""

    members: Sequence[Member]
    prompt: Tokens
    so_far: Rollout
    seed: int
    parent: Tokens | None = None
    """As in a Request."""
    limits: TurnLimits = NO_LIMITS

    def request(self, tokenizer: Tokenizer, sampling: Sampling) -> Request:
        """The sampler sees only the episode's last row. A guide is told of the turns in all its rows."""
        so_far = self.so_far
        context = so_far.context_at(self.prompt)
        turns = [so_far.tokens[start:stop] for start, stop in so_far.turn_spans]
        already_said = len(turns[-1]) if turns and so_far.mask[-1] else 0
        if len(so_far.tokens) == so_far.revealed + already_said:
            already_said += so_far.revealed
        limit = min(sampling.max_new_tokens, self.limits.max_new_tokens or sampling.max_new_tokens)
        return Request(
            context,
            count=len(self.members),
            max_new_tokens=min(limit - already_said, tokenizer.context - len(context)),
            temperature=sampling.temperature,
            seed=self.seed,
            stop_ids=tokenizer.stop_ids,
            until=self._until(tokenizer),
            parent=self.parent,
            keep=sampling.keep,
            guide=sampling.guide,
            images=self.members[0].episode.problem.images,
            history=History(turns, len(so_far.tokens), so_far.guidance),
        )

    def _until(self, tokenizer: Tokenizer) -> Callable[[Tokens], bool] | None:
        if not self.limits.stop:
            return tokenizer.until
        return StopStrings((*tokenizer.stop_strings, *self.limits.stop), tokenizer.token_bytes)


def batches_at_once(env: Env, problems: Sequence[Problem], group_size: int) -> list[list[tuple[int, slice]]]:
    """Split groups into batches whose episodes may be under way together, each as places of groups and their members.

    A group is split only if it is larger than the Env allows.
    """
    if not problems:
        return []
    limit = min((limit for problem in problems if (limit := env.at_once(problem))), default=len(problems) * group_size)
    places = range(len(problems))
    if limit < group_size:
        return [[(place, slice(start, start + limit))] for place in places for start in range(0, group_size, limit)]
    size = limit // group_size
    return [[(place, slice(None)) for place in places[start : start + size]] for start in places[::size]]


@contextmanager
def under_way(env: Env, episodes: Sequence[Episode]) -> Iterator[None]:
    """End the episodes after the block, however it ends."""
    try:
        yield
    finally:
        env.end(episodes)


def awaited(replies: Sequence[Reply | Future[Reply]]) -> list[Reply]:
    return [reply.result() if isinstance(reply, Future) else reply for reply in replies]


def play(
    turns: Sequence[PendingTurn],
    sampler: Sampler,
    env: Env,
    tokenizer: Tokenizer,
    sampling: Sampling,
    for_env: Callable[[Attempt], Attempt] = lambda attempt: attempt,
) -> dict[Episode, Rollout]:
    """Play the episodes to their ends. `for_env` turns what the policy saw into what the Env is shown."""
    members = {member.episode: member for turn in turns for member in turn.members}
    if any(env.has_turns(episode.problem) for episode in members):
        sampling = replace(sampling, keep=True)
    ended: dict[Episode, Rollout] = {}
    waiting: dict[Attempt, Reply | Future[Reply]] = {}
    try:
        while turns or waiting:
            if turns:
                attempts = _take_turns(turns, sampler, tokenizer, sampling)
                replies = env.respond(list(map(for_env, attempts)))
                waiting.update(zip(attempts, replies, strict=True))
                # A reply that has missed its grace once does not delay later turns again.
                wait([reply for reply in replies if isinstance(reply, Future)], GRACE_SECONDS)

            next_turns = []
            out_of_room = []
            for attempt, reply in _pop_arrived(waiting):
                if isinstance(reply, Verdict):
                    ended[attempt.episode] = replace(attempt.rollout, verdict=reply)
                    continue
                turn = _turn_after(attempt, reply, members[attempt.episode])
                if len(turn.so_far.context_at(turn.prompt)) < tokenizer.context:
                    next_turns.append(turn)
                else:
                    out_of_room.append(attempt)
            for attempt, verdict in zip(out_of_room, env.cut_off(out_of_room) if out_of_room else (), strict=True):
                ended[attempt.episode] = replace(attempt.rollout, cut_off=True, verdict=verdict)
            turns = next_turns
    finally:
        for reply_to_come in waiting.values():
            if isinstance(reply_to_come, Future):
                reply_to_come.cancel()
    return ended


def _take_turns(
    turns: Sequence[PendingTurn], sampler: Sampler, tokenizer: Tokenizer, sampling: Sampling
) -> list[Attempt]:
    requests = [turn.request(tokenizer, sampling) for turn in turns]
    attempts = []
    for turn, samples in zip(turns, sampler.sample(requests), strict=True):
        for member, sample in zip(turn.members, samples, strict=True):
            said = replace(Rollout.of(sample), guidance=sample.guidance, weights_version=sampling.weights_version)
            rollout = turn.so_far.followed_by(said)
            rollout = replace(rollout, text=tokenizer.decode(rollout.tokens))
            attempts.append(Attempt(member.episode, turn.prompt, rollout))
    return attempts


def _turn_after(attempt: Attempt, observation: Observation, member: Member) -> PendingTurn:
    """The turn's seed follows from its episode and its place there, so it does not matter when a reply arrives."""
    seed = derive(member.group_seed, member.number, len(attempt.prompt) + len(attempt.rollout.tokens))
    if observation.new_row:
        replied = Rollout.unsampled(observation.tokens, row_starts=(0,))
        parent = None
    else:
        replied = Rollout.unsampled(observation.tokens)
        parent = attempt.rollout.context_at(attempt.prompt)
    so_far = attempt.rollout.followed_by(replied)
    return PendingTurn([member], attempt.prompt, so_far, seed, parent, observation.limits)


def _pop_arrived(waiting: dict[Attempt, Reply | Future[Reply]]) -> list[tuple[Attempt, Reply]]:
    """Remove and return the replies that are ready. If none is, wait for the first and give the others their grace."""
    pending = [reply for reply in waiting.values() if isinstance(reply, Future) and not reply.done()]
    if len(pending) == len(waiting):
        wait(pending, return_when=FIRST_COMPLETED)
        wait(pending, GRACE_SECONDS)

    arrived = []
    for attempt, reply in list(waiting.items()):
        if not isinstance(reply, Future) or reply.done():
            del waiting[attempt]
            arrived.append((attempt, reply.result() if isinstance(reply, Future) else reply))
    return arrived
