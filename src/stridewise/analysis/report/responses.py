"""Convert one stored rollout for the page.

The page leaves out the context that an episode's rows repeat, so every index in the result counts the kept tokens only.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import compress, pairwise
from typing import Any

import numpy as np

from stridewise.analysis.report.decoder import Decoder
from stridewise.analysis.report.repeats import find_repeats
from stridewise.analysis.report.stored import StoredRollout
from stridewise.core.arrays import Floats, Mask
from stridewise.core.token_text import decode_tokens
from stridewise.tasks.tools.toolbox import Fault

ShownResponse = Mapping[str, Any]

_VERDICT = ("correct", "reason", "detail", "cut_off", "extracted", "reward", "bonus", "turn_rewards")
_COPIED = (*_VERDICT, "potentials", "last_potential", "pattern", "review", "revealed", "true_advantages")
_PER_TOKEN = ("advantage", "weight", "entropy", "logprobs", "guide_logratio", "teacher_logprobs", "student_logprobs")


def show_response(record: StoredRollout, prompt_tokens: Sequence[str], decoder: Decoder) -> ShownResponse:
    """A field that the record lacks is left out."""
    mask = np.array(record["mask"], bool)
    row_starts = set(record.get("row_starts") or ())
    turns = _turns(mask, row_starts)
    vocabulary = decoder.vocabulary(record.get("model") or "policy")
    tokens = decode_tokens(record["tokens"], vocabulary) if vocabulary else [""] * len(mask)

    contexts = {number: (start, stop) for number, (start, stop, _) in enumerate(turns) if start in row_starts}
    kept, repeats = find_repeats(prompt_tokens, tokens, list(contexts.values()))
    kept_before = [0, *np.cumsum(kept).tolist()]
    rows = [
        {"turn": number, "context": stop - start, "repeats": found}
        for (number, (start, stop)), found in zip(contexts.items(), repeats, strict=True)
    ]
    kept_turns = [(kept_before[start], kept_before[stop], chosen) for start, stop, chosen in turns]
    kept_tokens = list(compress(tokens, kept))

    ratios = record.get("guide_logratio")
    shown = {
        **{column: record.get(column) for column in _COPIED},
        **{column: _per_token(record.get(column), kept) for column in _PER_TOKEN},
        **({"tokens": kept_tokens} if vocabulary else {"text": record["text"]}),
        **_indices(record, decoder, kept_before),
        "credits": _credits(record, kept) or None,
        "scores": json.loads(record["scores"]) if record.get("scores") else None,
        "length": int(mask.sum()),
        "turns": kept_turns,
        "rows": rows or None,
        "errors": _failed_calls(kept_tokens, kept_turns) or None,
        "log_weight": None if ratios is None else float(np.array(ratios, float)[mask].sum()),
    }
    return {name: value for name, value in shown.items() if value is not None}


def _turns(mask: Mask, row_starts: set[int]) -> list[tuple[int, int, bool]]:
    """Split the tokens wherever the speaker changes or a row begins. True marks the policy's turns."""
    changes = (np.flatnonzero(np.diff(mask)) + 1).tolist()
    edges = sorted({0, *changes, *row_starts, len(mask)})
    return [(start, stop, bool(mask[start])) for start, stop in pairwise(edges)]


def _failed_calls(tokens: Sequence[str], turns: Sequence[tuple[int, int, bool]]) -> list[int]:
    """Return the starts of the replies that report a tool's fault."""
    replies = {start: "".join(tokens[start:stop]) for start, stop, chosen in turns if not chosen}
    return [start for start, text in replies.items() if any(fault.value in text for fault in Fault)]


def _indices(record: StoredRollout, decoder: Decoder, kept_before: Sequence[int]) -> dict[str, Any]:
    """Return the fields that hold indices of tokens."""
    starts = {column: record[column] for column in ("cuts", "true_starts") if record.get(column) is not None}
    phrases = record.get("phrases")
    ngrams = decoder.ngrams(record["tokens"], record["mask"])
    return {
        **{column: [kept_before[index] for index in indices] for column, indices in starts.items()},
        "phrases": phrases and [p | {end: kept_before[p[end]] for end in ("start", "stop")} for p in phrases],
        "ngrams": [(number, kept_before[start]) for number, start in ngrams],
    }


def _credits(record: StoredRollout, kept: Mask) -> list[dict[str, Floats | float | None]]:
    """Return the advantages and weights of each of an audit's credits."""
    credits = record.get("credits", {}).values()
    return [{column: _per_token(values, kept) for column, values in credit.items()} for credit in credits]


def _per_token(values: Sequence[float] | None, kept: Mask) -> Floats | float | None:
    """Values that are all equal become one number."""
    if not values or not kept.any():
        return None
    array = np.array(values, float)[kept]
    return float(array[0]) if (array == array[0]).all() else array
