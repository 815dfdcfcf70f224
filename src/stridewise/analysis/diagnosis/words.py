"""Find the words that the policy writes more often than it did."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress

from stridewise.analysis.diagnosis.records import Records
from stridewise.analysis.report.stored import StoredRollout, read_vocabulary
from stridewise.core.protocols import POLICY
from stridewise.core.token_text import Vocabulary, decode_tokens
from stridewise.utils.errors import InputError

Uses = defaultdict[str, float]

SHOWN = 5
LEAST_GROWTH = 0.3
"""A word has grown if a response has this many more of it, and `LEAST_FACTOR` times the share."""
LEAST_FACTOR = 1.25
_WORD = re.compile(r"\w{1,24}|[^\w\s]")
_COLUMNS = ("text", "tokens", "mask")


def grown_words(records: Records, before: range, after: range) -> str:
    """Return a sentence that names them, or nothing if there are none or the rollouts are not stored."""
    earlier_rows = records.rollouts(before, _COLUMNS, from_start=True)
    later_rows = records.rollouts(after, _COLUMNS)
    vocabulary = None
    if not all(all(row["mask"]) for row in (*earlier_rows, *later_rows)):
        with suppress(InputError):
            vocabulary = read_vocabulary(records.folder.vocabulary(POLICY))
    earlier, earlier_damped = _per_response(earlier_rows, vocabulary)
    later, later_damped = _per_response(later_rows, vocabulary)
    if not (earlier and later):
        return ""
    factor = LEAST_FACTOR * sum(later.values()) / sum(earlier.values())
    grown = [word for word, uses in later.items() if uses >= max(earlier[word] + LEAST_GROWTH, factor * earlier[word])]
    grown.sort(key=lambda word: (earlier_damped[word] - later_damped[word], word))
    named = [f"{word!r} ({earlier[word]:.1f} to {later[word]:.1f})" for word in grown[:SHOWN]]
    return f"The words that grew most, in uses per response, are {', '.join(named)}." if named else ""


def _per_response(rows: Sequence[StoredRollout], vocabulary: Vocabulary | None) -> tuple[Uses, Uses]:
    """Return each word's mean count, and its mean log(1 + count), which one response in a loop hardly moves."""
    plain: Uses = defaultdict(float)
    damped: Uses = defaultdict(float)
    for row in rows:
        for word, count in Counter(_WORD.findall(_policy_text(row, vocabulary))).items():
            plain[word] += count / len(rows)
            damped[word] += math.log1p(count) / len(rows)
    return plain, damped


def _policy_text(row: StoredRollout, vocabulary: Vocabulary | None) -> str:
    """An episode's text also holds what tools and environments wrote."""
    if vocabulary is None:
        return row["text"] or ""
    return "".join(compress(decode_tokens(row["tokens"], vocabulary), row["mask"]))
