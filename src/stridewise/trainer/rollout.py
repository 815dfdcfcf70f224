"""Rollouts, in which the policy and an environment take turns. All episodes are sampled together."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

from stridewise.core.arrays import Tokens, as_tokens, common_length
from stridewise.core.guidance import History
from stridewise.core.problems import Problem
from stridewise.core.protocols import Attempt, Env, Guide, Reply, Sampler, Tokenizer
from stridewise.core.ranks import Ranks
from stridewise.core.rollouts import Episode, Group, NewRow, Rollout
from stridewise.core.samples import Request
from stridewise.core.seeds import derive
from stridewise.core.verdicts import UNTRAINED, Reason, TrainerState, Verdict

Opening = Tokens | Verdict
"""An episode's prompt, or the verdict of one that could not begin."""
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


class LiveEnv(Protocol):
    """An Env whose episodes have a state, and so have to be begun."""

    @property
    def at_once(self) -> int:
        """The most episodes that should be under way together."""

    def begin(self, problems: Sequence[Problem], seeds: Sequence[int], count: int) -> list[list[Opening]]:
        """Begin `count` episodes of each problem. Episodes that were still under way are dropped."""

    def respond(self, attempts: Sequence[Attempt]) -> Sequence[Reply]: ...


@runtime_checkable
class HasMultiTurnEnvs(Protocol):
    """An Env that passes some problems to a multi-turn environment."""

    def multi_turn_env(self, problem: Problem) -> LiveEnv | None: ...


def live_env(env: Env, problem: Problem) -> LiveEnv | None:
    """Return the problem's environment, if it is one whose episodes have a state."""
    return env.multi_turn_env(problem) if isinstance(env, HasMultiTurnEnvs) else None


def roll_out(
    problems: Sequence[Problem],
    seeds: Sequence[int],
    sampler: Sampler,
    env: Env,
    tokenizer: Tokenizer,
    sampling: Sampling,
) -> list[Group]:
    """Return a graded group for each problem, drawn from that problem's seed. The problems are all of one set."""
    if any(map(env.has_turns, problems)):
        sampling = replace(sampling, keep=True)
    live = live_env(env, problems[0]) if problems else None
    if not live:
        prompts = [[env.prompt(problem)] * sampling.group_size for problem in problems]
        return _play_groups(problems, seeds, prompts, sampler, env, tokenizer, sampling)

    groups: list[Group] = []
    at_once = max(1, live.at_once // sampling.group_size)
    for start in range(0, len(problems), at_once):
        batch = slice(start, start + at_once)
        openings = live.begin(problems[batch], seeds[batch], sampling.group_size)
        groups += _play_groups(problems[batch], seeds[batch], openings, sampler, live, tokenizer, sampling)
    return groups


def collect_groups(ranks: Ranks, problems: Sequence[Problem], share: Callable[[], Sequence[Group]]) -> list[Group]:
    """Exchange the groups of each rank's share of the problems. All ranks have the problems, so none are sent."""
    parts = ranks.collect(lambda: [(group.prompt, group.rollouts) for group in share()], ranks.in_turn(len(problems)))
    return [Group(problem, prompt, rollouts) for problem, (prompt, rollouts) in zip(problems, parts, strict=True)]


@dataclass(frozen=True, eq=False)
class PendingTurn:
    """A turn that the policy has yet to take or to finish, in some episodes of one group that are equal so far."""

    group: int
    members: Sequence[int]
    problem: Problem
    prompt: Tokens
    so_far: Rollout
    seed: int
    parent: Tokens | None = None
    """As in a Request."""

    def request(self, tokenizer: Tokenizer, sampling: Sampling) -> Request:
        """The sampler sees only the episode's last row. A guide is told of the turns in all its rows."""
        so_far = self.so_far
        context = so_far.context_at(self.prompt)
        turns = [so_far.tokens[start:stop] for start, stop in so_far.turn_spans]
        already_said = len(turns[-1]) if turns and so_far.mask[-1] else 0
        return Request(
            context,
            count=len(self.members),
            max_new_tokens=min(sampling.max_new_tokens - already_said, tokenizer.context - len(context)),
            temperature=sampling.temperature,
            seed=self.seed,
            stop_ids=tokenizer.stop_ids,
            until=tokenizer.until,
            parent=self.parent,
            keep=sampling.keep,
            guide=sampling.guide,
            images=self.problem.images,
            history=History(turns, len(so_far.tokens), so_far.guidance),
        )


def play(
    turns: Sequence[PendingTurn],
    seeds: Sequence[int],
    sampler: Sampler,
    env: Env | LiveEnv,
    tokenizer: Tokenizer,
    sampling: Sampling,
) -> dict[Episode, Rollout]:
    """Play the episodes to their ends. `seeds` has each group's seed."""
    ended: dict[Episode, Rollout] = {}
    waiting: dict[Attempt, Reply | Future[Reply]] = {}
    try:
        while turns or waiting:
            if turns:
                attempts = _take_turns(turns, sampler, tokenizer, sampling)
                replies = env.respond(attempts)
                waiting.update(zip(attempts, replies, strict=True))
                # A reply that has missed its grace once does not delay later turns again.
                wait([reply for reply in replies if isinstance(reply, Future)], GRACE_SECONDS)

            next_turns = []
            for attempt, reply in _pop_arrived(waiting):
                if isinstance(reply, Verdict):
                    ended[attempt.episode] = replace(attempt.rollout, verdict=reply)
                    continue
                turn = _turn_after(attempt, reply, seeds)
                if len(turn.so_far.context_at(turn.prompt)) < tokenizer.context:
                    next_turns.append(turn)
                else:
                    ended[attempt.episode] = replace(attempt.rollout, cut_off=True, verdict=Verdict.of(Reason.CUT_OFF))
            turns = next_turns
    finally:
        for reply_to_come in waiting.values():
            if isinstance(reply_to_come, Future):
                reply_to_come.cancel()
    return ended


def _play_groups(
    problems: Sequence[Problem],
    seeds: Sequence[int],
    openings: Sequence[Sequence[Opening]],
    sampler: Sampler,
    env: Env | LiveEnv,
    tokenizer: Tokenizer,
    sampling: Sampling,
) -> list[Group]:
    """A group's prompt is what its openings share. Where they differ, the rest is each rollout's first reply."""
    prompts = [_shared_start(group_openings) for group_openings in openings]
    unbegun = replace(Rollout.unsampled(as_tokens([])), weights_version=sampling.weights_version)
    ended: dict[Episode, Rollout] = {}
    turns: list[PendingTurn] = []
    for group, problem in enumerate(problems):
        turns += _first_turns(group, problem, prompts[group], openings[group], seeds[group])
        for member, opening in enumerate(openings[group]):
            if isinstance(opening, Verdict):
                ended[group, member] = replace(unbegun, verdict=opening)

    ended |= play(turns, seeds, sampler, env, tokenizer, sampling)
    return [
        Group(problem, prompts[group], tuple(ended[group, member] for member in range(sampling.group_size)))
        for group, problem in enumerate(problems)
    ]


def _shared_start(openings: Sequence[Opening]) -> Tokens:
    prompts = [opening for opening in openings if not isinstance(opening, Verdict)]
    if not prompts:
        return as_tokens([])
    return prompts[0][: min(common_length(prompts[0], other) for other in prompts)]


def _first_turns(
    group: int, problem: Problem, prompt: Tokens, openings: Sequence[Opening], seed: int
) -> list[PendingTurn]:
    """Return one turn for each distinct opening of a group."""
    by_opening: dict[bytes, tuple[Tokens, list[int]]] = {}
    for member, opening in enumerate(openings):
        if not isinstance(opening, Verdict):
            _, members = by_opening.setdefault(opening.tobytes(), (opening, []))
            members.append(member)

    turns = []
    for tokens, members in by_opening.values():
        so_far = Rollout.unsampled(tokens[len(prompt) :])
        turn_seed = derive(seed, members[0]) if members[0] else seed
        turns.append(PendingTurn(group, members, problem, prompt, so_far, turn_seed))
    return turns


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
            attempts.append(Attempt((turn.group, member), turn.problem, turn.prompt, rollout, sampling.trainer_state))
    return attempts


def _turn_after(attempt: Attempt, reply: Tokens | NewRow, seeds: Sequence[int]) -> PendingTurn:
    """The turn's seed follows from its episode and its place there, so it does not matter when a reply arrives."""
    group, member = attempt.episode
    seed = derive(seeds[group], member, len(attempt.prompt) + len(attempt.rollout.tokens))
    if isinstance(reply, NewRow):
        replied = Rollout.unsampled(reply.tokens, row_starts=(0,))
        parent = None
    else:
        replied = Rollout.unsampled(reply)
        parent = attempt.rollout.context_at(attempt.prompt)
    so_far = attempt.rollout.followed_by(replied)
    return PendingTurn(group, [member], attempt.problem, attempt.prompt, so_far, seed, parent)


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
