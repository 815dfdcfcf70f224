"""Convert stored rollouts to the groups that the page shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

import numpy as np

from stridewise.analysis.report.decoder import Decoder
from stridewise.analysis.report.responses import ShownResponse, show_response
from stridewise.analysis.report.stored import StoredRollout
from stridewise.core.token_text import decode_prompt, decode_tokens
from stridewise.methods.grpo import GrpoSettings, group_advantages

MAX_TOKENS = 150_000
"""A larger group is shown in part. Context that an episode repeats does not count."""
CREDIT_COST = 0.5
"""Each of an audit's credits adds at most this much to the room that a token takes."""


@dataclass(frozen=True)
class ShownGroup:
    id: str
    step: int
    model: str
    problem: str
    subject: str | None
    question: str
    answer: str
    prompt: str | None
    prompt_tokens: Sequence[str] | None
    """The text of each of the prompt's tokens, if an episode has rows that may repeat them."""
    images: Sequence[str]
    age: int | None
    """For a replayed group, the number of updates since the weights that sampled it. None for any other."""
    size: int
    responses: Sequence[ShownResponse]
    """Each also has its `number` in the group, and the advantage that plain `grpo` gives it without any bonus."""


def show_group(step: int, records: Sequence[StoredRollout], decoder: Decoder) -> ShownGroup:
    first = records[0]
    model = first.get("model") or "policy"
    vocabulary = decoder.vocabulary(model)
    has_rows = any(record.get("row_starts") for record in records)
    prompt_tokens = decode_tokens(first["prompt"], vocabulary) if vocabulary and has_rows else None
    rewards = [np.nan if record["reward"] is None else record["reward"] - record["bonus"] for record in records]
    grpo = group_advantages(np.array(rewards), GrpoSettings()).tolist()
    return ShownGroup(
        id=first["group"],
        step=step,
        model=model,
        problem=first["problem"],
        subject=first.get("subject"),
        question=first["question"],
        answer=first["answer"],
        prompt=decode_prompt(first["prompt"], vocabulary) if vocabulary else None,
        prompt_tokens=prompt_tokens,
        images=first.get("images") or [],
        age=step - 1 - first["weights_step"] if first.get("replayed") else None,
        size=len(records),
        responses=_fitting(records, grpo, prompt_tokens or [], decoder),
    )


def _fitting(
    records: Sequence[StoredRollout], grpo: Sequence[float], prompt_tokens: Sequence[str], decoder: Decoder
) -> list[ShownResponse]:
    """Return as many responses as fit, and at least one, taking those above the mean and the others in turn."""
    above = [place for place, advantage in enumerate(grpo) if advantage > 0]
    others = [place for place, advantage in enumerate(grpo) if advantage <= 0]
    shown: dict[int, ShownResponse] = {}
    tokens = 0.0
    for place in chain(*zip_longest(above, others)):
        if place is None:
            continue
        response = show_response(records[place], prompt_tokens, decoder)
        length = sum(stop - start for start, stop, _ in response["turns"])
        tokens += length * (1 + CREDIT_COST * len(response.get("credits", ())))
        if shown and tokens > MAX_TOKENS:
            break
        shown[place] = {**response, "number": place + 1, "grpo": grpo[place]}
    return [shown[place] for place in sorted(shown)]
