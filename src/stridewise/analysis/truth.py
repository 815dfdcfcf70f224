"""The true advantage of each step of a response, by many continuations from the step's two ends."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

import numpy as np

from stridewise.core.protocols import Attempt, StepContext
from stridewise.core.types import Floats, Group, Request, Rollout, Sample, Tokens, Verdict, as_tokens
from stridewise.methods.shape.segments import share_out
from stridewise.trainer.context import RolloutContext
from stridewise.trainer.metrics import mean

MOST_STEPS = 16
_ENDS_A_STEP = re.compile(r"\n|[.!?。]\s*$")


@dataclass(frozen=True, eq=False)
class Truth:
    """Of one response."""

    cuts: Tokens
    """Each step's first token."""
    advantages: Floats
    """[2, steps]: two independent estimates of the value after each step less the value before it."""


def step_cuts(pieces: Sequence[str]) -> Tokens:
    """A step is a line or a sentence with some word in it. `pieces` has the text of each token."""
    starts, worded = [0], False
    for place, (piece, following) in enumerate(pairwise(pieces), 1):
        worded = worded or any(character.isalpha() for character in piece)
        decimal = piece.endswith(".") and following[:1].isdigit() and pieces[max(place - 2, 0)][-1:].isdigit()
        if worded and not decimal and _ENDS_A_STEP.search(piece) and any(map(str.strip, pieces[place:])):
            starts.append(place)
            worded = False
    return share_out(as_tokens(starts), MOST_STEPS)


def estimate_truth(
    groups: Sequence[Group], rollout_context: RolloutContext, context: StepContext, continuations: int
) -> list[Truth | None]:
    """For each rollout; None if it has one step, or if it or its continuations could not be judged."""
    piece = cache(lambda token: rollout_context.tokenizer.decode(as_tokens([token])))
    cuts = {
        r: step_cuts([piece(t) for t in r.tokens.tolist()]) for g in groups for r in g.rollouts if r.reward is not None
    }
    cuts = {rollout: places for rollout, places in cuts.items() if len(places) > 1}
    ends = {
        (g, r.tokens[:place].tobytes()): (r, place) for g in groups for r in g.rollouts for place in cuts.get(r, [])
    }

    def request(number: int, group: Group, rollout: Rollout, place: int) -> Request:
        whole = np.concatenate([group.prompt, rollout.tokens])
        room = (
            min(rollout_context.sampling.max_new_tokens, rollout_context.tokenizer.context - len(group.prompt)) - place
        )
        prompt, seed = whole[: len(group.prompt) + place], context.seed("truth", number)
        return Request(
            prompt,
            2 * continuations,
            room,
            context.temperature,
            seed,
            rollout_context.tokenizer.stop_ids,
            parent=whole,
            images=group.problem.images,
        )

    def completed(rollout: Rollout, place: int, sample: Sample) -> Rollout:
        tokens = np.concatenate([rollout.tokens[:place], sample.tokens])
        return replace(
            rollout,
            tokens=tokens,
            mask=np.ones(len(tokens), bool),
            cut_off=sample.cut_off,
            text=rollout_context.tokenizer.decode(tokens),
        )

    sampled = context.sample([request(number, group, *end) for number, ((group, _), end) in enumerate(ends.items())])
    attempts = [
        Attempt((number, member), group.problem, group.prompt, completed(*end, sample))
        for number, (((group, _), end), samples) in enumerate(zip(ends.items(), sampled, strict=True))
        for member, sample in enumerate(samples)
    ]
    rewards = [
        verdict.reward if isinstance(verdict, Verdict) else None for verdict in rollout_context.env.respond(attempts)
    ]
    halves = np.array(
        [mean(rewards[start : start + continuations]) for start in range(0, len(rewards), continuations)], float
    )
    values = dict(zip(ends, halves.reshape(-1, 2), strict=True))

    def truth(group: Group, rollout: Rollout) -> Truth | None:
        if rollout not in cuts:
            return None
        along = np.array(
            [*(values[group, rollout.tokens[:place].tobytes()] for place in cuts[rollout]), [rollout.reward] * 2]
        )
        return None if np.isnan(along).any() else Truth(cuts[rollout], np.diff(along, axis=0).T)

    return [truth(group, rollout) for group in groups for rollout in group.rollouts]
