"""Rolling out: the policy and an environment take turns, with all episodes sampled together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from stridewise.records import Group, Problem, Reason, Request, Rollout, Sample, Tokens, Verdict
from stridewise.seams import Attempt, Codec, Env, Guide, Sampler
from stridewise.seeds import derive


@dataclass(frozen=True)
class Sampling:
    group_size: int
    max_new_tokens: int
    """Per turn."""
    temperature: float
    keep: bool = False
    """Later requests will branch from these responses."""
    guide: Guide | None = None


def roll_out(
    problems: Sequence[Problem], seeds: Sequence[int], sampler: Sampler, env: Env, codec: Codec, sampling: Sampling
) -> list[Group]:
    """A graded group for each problem, drawn from that problem's seed."""

    def request(g: int, prompt: Tokens, count: int, seed: int, parent: Tokens | None = None) -> Request:
        room = min(sampling.max_new_tokens, codec.context - len(prompt))
        keep = sampling.keep or parent is not None
        return Request(
            prompt,
            count,
            room,
            sampling.temperature,
            seed,
            codec.stop_ids,
            parent=parent,
            keep=keep,
            guide=sampling.guide,
            images=problems[g].images,
        )

    prompts = [env.prompt(problem) for problem in problems]
    first = sampler.sample([request(g, prompt, sampling.group_size, seeds[g]) for g, prompt in enumerate(prompts)])
    attempts = [
        Attempt((g, member), problems[g], prompts[g], _opening(sample, codec))
        for g, samples in enumerate(first)
        for member, sample in enumerate(samples)
    ]
    ended: dict[tuple[int, int], Rollout] = {}
    while attempts:
        waiting, requests = [], []
        for attempt, reply in zip(attempts, env.respond(attempts), strict=True):
            so_far = np.concatenate([attempt.prompt, attempt.rollout.tokens])
            if isinstance(reply, Verdict):
                ended[attempt.episode] = replace(attempt.rollout, verdict=reply)
            elif len(so_far) + len(reply) >= codec.context:
                ended[attempt.episode] = replace(attempt.rollout, cut_off=True, verdict=Verdict.of(Reason.CUT_OFF))
            else:
                g, member = attempt.episode
                waiting.append((attempt, reply))
                requests.append(
                    request(g, np.concatenate([so_far, reply]), 1, derive(seeds[g], member, len(so_far)), so_far)
                )
        turns = sampler.sample(requests) if requests else []
        attempts = [
            replace(attempt, rollout=_continued(attempt.rollout, reply, turn, codec))
            for (attempt, reply), [turn] in zip(waiting, turns, strict=True)
        ]
    return [
        Group(problem, prompt, tuple(ended[g, member] for member in range(sampling.group_size)))
        for g, (problem, prompt) in enumerate(zip(problems, prompts, strict=True))
    ]


def _opening(turn: Sample, codec: Codec) -> Rollout:
    mask = np.ones(len(turn.tokens), bool)
    return Rollout(
        turn.tokens, mask, turn.logprobs, turn.entropy, turn.cut_off, codec.decode(turn.tokens), guidance=turn.guidance
    )


def _continued(rollout: Rollout, reply: Tokens, turn: Sample, codec: Codec) -> Rollout:
    blank, tokens = np.zeros(len(reply), np.float32), np.concatenate([rollout.tokens, reply, turn.tokens])
    return Rollout(
        tokens,
        np.concatenate([rollout.mask, np.zeros(len(reply), bool), np.ones(len(turn.tokens), bool)]),
        np.concatenate([rollout.logprobs, blank, turn.logprobs]),
        np.concatenate([rollout.entropy, blank, turn.entropy]),
        turn.cut_off,
        codec.decode(tokens),
    )
