"""Monte Carlo values: the mean reward of many continuations from the start of each step of a response."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from stridewise.core.arrays import Floats, Tokens, as_tokens
from stridewise.core.env import Env
from stridewise.core.protocols import Tokenizer
from stridewise.core.rollouts import Group, Rollout
from stridewise.trainer.context import StepContext
from stridewise.trainer.continuations import Prefix

_ENDS_A_STEP = re.compile(r"\n|[.!?。]\s*$")


def token_text(tokenizer: Tokenizer) -> Callable[[int], str]:
    """Return a cached function from a token to its text."""
    return cache(lambda token: tokenizer.decode(as_tokens([token])))


def even_cuts(candidates: Tokens, most: int) -> Tokens:
    """Cut before some candidates, so that the segments hold as nearly equal numbers of them as can be."""
    count = min(most, len(candidates))
    return as_tokens([0, *(candidates[k * len(candidates) // count] for k in range(1, count))])


def episode_cuts(rollout: Rollout, candidates: Tokens, most: int, env: Env) -> Tokens:
    """Cut where the policy's turns start, and then before as many candidates as `most` segments leave room for.

    A call of a tool and its result stay together, at the end of a segment.
    """
    spans = rollout.turn_spans
    allowed = rollout.mask.copy()
    for (start, stop), (following, _) in pairwise(spans):
        allowed[start + env.call_start(rollout.tokens[start:stop]) + 1 : following + 1] = False
    turns = even_cuts(as_tokens([start for start, _ in spans]), most)
    return np.union1d(turns, even_cuts(candidates[allowed[candidates]], most - len(turns) + 1))


def episode_steps(rollout: Rollout, text_of: Callable[[int], str], most: int, env: Env) -> Tokens:
    """Return the first token of each step of an episode. Each turn begins a step."""
    texts = [text_of(token) for token in rollout.tokens.tolist()]
    starts = [start + step_cuts(texts[start:stop], stop - start) for start, stop in rollout.turn_spans]
    return episode_cuts(rollout, np.concatenate(starts), most, env)


def step_cuts(texts: Sequence[str], most: int) -> Tokens:
    """Return each step's first token, given each token's text. A step is a line or a sentence with a word in it."""
    starts = [0]
    worded = False
    last = max((place for place, text in enumerate(texts) if text.strip()), default=0)
    for place, (text, following) in enumerate(pairwise(texts), 1):
        worded = worded or any(character.isalpha() for character in text)
        decimal = text.endswith(".") and following[:1].isdigit() and texts[max(place - 2, 0)][-1:].isdigit()
        if worded and not decimal and _ENDS_A_STEP.search(text) and place <= last:
            starts.append(place)
            worded = False
    return even_cuts(as_tokens(starts), most)


def continuations_from(
    groups: Sequence[Group], cuts: Mapping[Rollout, Tokens], count: int, context: StepContext, purpose: str
) -> dict[Rollout, list[Group]]:
    """Return a group of `count` graded continuations from each cut of a rollout.

    The responses of a group that begin the same share their continuations.
    """
    prefixes: dict[Hashable, Prefix] = {}
    keys: dict[Rollout, list[Hashable]] = {rollout: [] for rollout in cuts}
    for group in groups:
        for rollout in group.rollouts:
            for cut in cuts.get(rollout, ()):
                prefix = Prefix.of(group, rollout, cut)
                key = (group, prefix.tokens.tobytes(), prefix.mask.tobytes(), prefix.row_starts)
                prefixes[key] = prefix
                keys[rollout].append(key)
    continued = dict(zip(prefixes, context.continue_and_grade(list(prefixes.values()), count, purpose), strict=True))
    return {rollout: [continued[key] for key in at_cuts] for rollout, at_cuts in keys.items()}


def continuation_rewards(
    groups: Sequence[Group], cuts: Mapping[Rollout, Tokens], count: int, context: StepContext, purpose: str
) -> dict[Rollout, Floats]:
    """Return the rewards of `count` continuations from each cut of a rollout, as [cuts, count] with NaN if unjudged."""
    continued = continuations_from(groups, cuts, count, context, purpose)
    return {rollout: np.array([group.rewards for group in at_cuts]) for rollout, at_cuts in continued.items()}


def known_or_next(values: Iterable[float | None], last: float | None) -> Floats:
    """Give a step whose value is None or NaN that of the next, so that it gets no credit. `last` follows them all."""
    filled = np.array([*values, last], np.float64)
    for step in reversed(range(len(filled) - 1)):
        if np.isnan(filled[step]):
            filled[step] = filled[step + 1]
    return filled[:-1]


def known_mean(rewards: Floats) -> Floats:
    """Average the judged rewards along the last axis. The result is NaN where none was judged."""
    with np.errstate(invalid="ignore"):
        return np.nansum(rewards, axis=-1) / np.isfinite(rewards).sum(axis=-1)
