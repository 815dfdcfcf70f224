"""In a rollout the policy and an environment take turns. All episodes are sampled together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import numpy as np

from stridewise.core.protocols import Attempt, Env, Guide, Sampler, Tokenizer
from stridewise.core.ranks import Ranks
from stridewise.core.seeds import derive
from stridewise.core.types import (
    UNTRAINED,
    Group,
    Problem,
    Reason,
    Request,
    Rollout,
    Sample,
    Tokens,
    TrainerState,
    Verdict,
    as_tokens,
    common_length,
)

Episode = tuple[int, int]
"""An episode is known by the place of its group, and by its place in that group."""


@dataclass(frozen=True)
class Sampling:
    group_size: int
    max_new_tokens: int
    """The limit applies to each turn."""
    temperature: float
    keep: bool = False
    """Later requests will branch from these responses."""
    guide: Guide | None = None
    trainer_state: TrainerState = UNTRAINED


class LiveEnv(Protocol):
    """An Env whose episodes have a state, and so have to be begun."""

    @property
    def at_once(self) -> int:
        """The most episodes that should be under way together."""

    def begin(self, problems: Sequence[Problem], seeds: Sequence[int], count: int) -> list[list[Tokens | Verdict]]:
        """For each problem, return the prompts of `count` episodes, or the verdicts of those that could not begin.

        Episodes that were still under way are dropped.
        """

    def respond(self, attempts: Sequence[Attempt]) -> Sequence[Tokens | Verdict]: ...


@runtime_checkable
class HasMultiTurnEnvs(Protocol):
    """An Env that passes some problems to a multi-turn environment."""

    def multi_turn_env(self, problem: Problem) -> LiveEnv | None: ...


def roll_out(
    problems: Sequence[Problem],
    seeds: Sequence[int],
    sampler: Sampler,
    env: Env,
    tokenizer: Tokenizer,
    sampling: Sampling,
) -> list[Group]:
    """Return a graded group for each problem, drawn from that problem's seed. The problems are all of one set."""
    size = sampling.group_size
    if not (problems and isinstance(env, HasMultiTurnEnvs) and (live := env.multi_turn_env(problems[0]))):
        return _play(problems, seeds, [[env.prompt(p)] * size for p in problems], sampler, env, tokenizer, sampling)
    groups: list[Group] = []
    most = max(1, live.at_once // size)
    for start in range(0, len(problems), most):
        some, their_seeds = problems[start : start + most], seeds[start : start + most]
        openings = live.begin(some, their_seeds, size)
        groups += _play(some, their_seeds, openings, sampler, live, tokenizer, replace(sampling, keep=True))
    return groups


def collect_groups(ranks: Ranks, problems: Sequence[Problem], own: Callable[[], Sequence[Group]]) -> list[Group]:
    """Exchange the groups of each rank's own problems. All ranks have the problems, so none are sent."""
    parts = ranks.collect(lambda: [(group.prompt, group.rollouts) for group in own()], ranks.in_turn(len(problems)))
    return [Group(problem, *part) for problem, part in zip(problems, parts, strict=True)]


def _play(
    problems: Sequence[Problem],
    seeds: Sequence[int],
    openings: Sequence[Sequence[Tokens | Verdict]],
    sampler: Sampler,
    env: Env | LiveEnv,
    tokenizer: Tokenizer,
    sampling: Sampling,
) -> list[Group]:
    """A group's prompt is what its openings share. Where they differ, the rest is each rollout's first reply."""
    prompts = [_shared([o for o in own if not isinstance(o, Verdict)]) for own in openings]

    def request(g: int, prompt: Tokens, count: int, seed: int, parent: Tokens | None = None) -> Request:
        room = min(sampling.max_new_tokens, tokenizer.context - len(prompt))
        return Request(
            prompt,
            count,
            room,
            sampling.temperature,
            seed,
            tokenizer.stop_ids,
            tokenizer.until,
            parent=parent,
            keep=sampling.keep or parent is not None,
            guide=sampling.guide,
            images=problems[g].images,
        )

    ended: dict[Episode, Rollout] = {}
    alike: dict[tuple[int, bytes], tuple[Tokens, list[int]]] = {}
    for g, own in enumerate(openings):
        for member, opening in enumerate(own):
            if isinstance(opening, Verdict):
                ended[g, member] = replace(EMPTY, verdict=opening)
            else:
                alike.setdefault((g, opening.tobytes()), (opening, []))[1].append(member)
    requests = [
        request(g, opening, len(members), derive(seeds[g], members[0]) if members[0] else seeds[g])
        for (g, _), (opening, members) in alike.items()
    ]
    first = sampler.sample(requests) if requests else []
    attempts = [
        Attempt(
            (g, member),
            problems[g],
            prompts[g],
            extended(EMPTY, opening[len(prompts[g]) :], turn, tokenizer),
            sampling.trainer_state,
        )
        for ((g, _), (opening, members)), turns in zip(alike.items(), first, strict=True)
        for member, turn in zip(members, turns, strict=True)
    ]
    while attempts:
        waiting, requests = [], []
        for attempt, reply in zip(attempts, env.respond(attempts), strict=True):
            so_far = np.concatenate([attempt.prompt, attempt.rollout.tokens])
            if isinstance(reply, Verdict):
                ended[attempt.episode] = replace(attempt.rollout, verdict=reply)
            elif len(so_far) + len(reply) >= tokenizer.context:
                ended[attempt.episode] = replace(attempt.rollout, cut_off=True, verdict=Verdict.of(Reason.CUT_OFF))
            else:
                g, member = attempt.episode
                waiting.append((attempt, reply))
                requests.append(
                    request(g, np.concatenate([so_far, reply]), 1, derive(seeds[g], member, len(so_far)), so_far)
                )
        later = sampler.sample(requests) if requests else []
        attempts = [
            replace(attempt, rollout=extended(attempt.rollout, reply, turn, tokenizer))
            for (attempt, reply), [turn] in zip(waiting, later, strict=True)
        ]
    return [
        Group(problem, prompt, tuple(ended[g, member] for member in range(sampling.group_size)))
        for g, (problem, prompt) in enumerate(zip(problems, prompts, strict=True))
    ]


def _shared(openings: Sequence[Tokens]) -> Tokens:
    return openings[0][: min(common_length(openings[0], other) for other in openings)] if openings else as_tokens([])


EMPTY = Rollout(as_tokens([]), np.zeros(0, bool), np.zeros(0, np.float32), np.zeros(0, np.float32))


def extended(rollout: Rollout, reply: Tokens, turn: Sample | Rollout, tokenizer: Tokenizer) -> Rollout:
    """Append context tokens, and then a turn of the policy."""
    blank, tokens = np.zeros(len(reply), np.float32), np.concatenate([rollout.tokens, reply, turn.tokens])
    return Rollout(
        tokens,
        np.concatenate([rollout.mask, np.zeros(len(reply), bool), np.ones(len(turn.tokens), bool)]),
        np.concatenate([rollout.logprobs, blank, turn.logprobs]),
        np.concatenate([rollout.entropy, blank, turn.entropy]),
        turn.cut_off,
        tokenizer.decode(tokens),
        guidance=None if len(tokens) > len(turn.tokens) else turn.guidance,  # it covers one turn only
    )
