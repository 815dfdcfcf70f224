"""Score responses under the policy as if its prompt had held a hint: a column of the data, or a right response.

The hint's tokens go into each row's own context, so it works alike for questions, tools, environments and agents.
"""

from collections.abc import Sequence

import numpy as np

from stridewise.core.arrays import Floats, Tokens, common_length
from stridewise.core.diagnostics import IdleCheck
from stridewise.core.problems import Message, Problem
from stridewise.core.protocols import Tokenizer
from stridewise.core.rollouts import Group, Rollout, rollouts_of
from stridewise.trainer.context import StepContext
from stridewise.utils.errors import InputError, suggest

WORDING = "\n\nHere is a correct solution, for reference:\n\n{hint}\n\nNow solve the task yourself."
NO_HINTS = IdleCheck(
    "The teacher has no hints",
    "no response had a hint that fits the model's context.",
    "Set distill.hint to a column of short solutions, or use easier problems or a larger --group-size.",
    "distill/hinted",
    lambda line: line["distill/hinted"] == 0,
)


def refuse_missing_hints(problems: Sequence[Problem], column: str) -> None:
    """Refuse a column that no problem fills, or that holds something other than texts and numbers."""
    for problem in problems:
        if not isinstance(problem.columns.get(column), str | int | float | None):
            raise InputError(f"{problem.id}: its '{column}' is not a text. Set distill.hint to a column of texts.")
    if not any(_column_text(problem, column) for problem in problems):
        others = dict.fromkeys(name for problem in problems for name in problem.columns if name != column)
        fix = suggest(column, others) if others else "The data has no columns, so leave it out."
        raise InputError(f"distill.hint names the column '{column}', which no problem fills. {fix}")


def hinted_logprobs(groups: Sequence[Group], column: str | None, context: StepContext) -> list[Floats | None]:
    """Return each rollout's log-probs after its hint, or None if it has none that fits the model's context."""
    tokenizer = context.tokenizer
    end_of_turn = _end_of_turn(tokenizer)
    rows: dict[Rollout, list[Rollout]] = {}
    to_score: list[Group] = []
    for group in groups:
        by_prompt: dict[bytes, Group] = {}
        for rollout in group.rollouts:
            hint = _column_text(group.problem, column) if column else _right_peer_text(group, rollout, tokenizer)
            if not (hint and rollout.length):
                continue
            hinted = _hinted_rows(group, rollout, tokenizer.encode(WORDING.format(hint=hint)), end_of_turn)
            if any(len(prompt) + len(row.tokens) > tokenizer.context for prompt, row in hinted):
                continue
            rows[rollout] = [row for _, row in hinted]
            for prompt, row in hinted:  # Rows with one prompt are one group, which computes it once.
                shared = by_prompt.get(prompt.tobytes(), Group(group.problem, prompt, ()))
                by_prompt[prompt.tobytes()] = shared.with_rollouts([*shared.rollouts, row])
        to_score += by_prompt.values()

    scores = dict(zip(rollouts_of(to_score), context.score(to_score), strict=True)) if to_score else {}

    def aligned(rollout: Rollout) -> Floats:
        logprobs = np.zeros(len(rollout.tokens), np.float32)
        logprobs[rollout.mask] = np.concatenate([scores[row].logprobs[row.mask] for row in rows[rollout]])
        return logprobs

    return [aligned(rollout) if rollout in rows else None for rollout in rollouts_of(groups)]


def _column_text(problem: Problem, column: str) -> str:
    value = problem.columns.get(column)
    is_missing = value is None or (isinstance(value, float) and np.isnan(value))
    return "" if is_missing else str(value).strip()


def _right_peer_text(group: Group, rollout: Rollout, tokenizer: Tokenizer) -> str:
    """Return the turns of the group's best right response that differs from this one.

    Where no grader says what is right, that is a reward above the group's mean.
    """
    rewards = {r: r.reward for r in group.rollouts if r.reward is not None}
    lowest = min(rewards.values(), default=0.0)
    # Measured from the lowest, equal rewards are exactly 0, and so none is above their mean by rounding.
    total = sum(reward - lowest for reward in rewards.values())

    def is_right(peer: Rollout) -> bool:
        return (rewards[peer] - lowest) * len(rewards) > total if peer.correct is None else peer.correct

    peers = [peer for peer in rewards if is_right(peer) and not np.array_equal(peer.tokens, rollout.tokens)]
    if not peers:
        return ""
    best = max(peers, key=rewards.__getitem__)
    return "\n".join(tokenizer.decode(best.tokens[start:stop]) for start, stop in best.turn_spans).strip()


def _end_of_turn(tokenizer: Tokenizer) -> Tokens:
    """Return the tokens that the chat template puts between a user's text and the policy's first token."""
    first, second = (tokenizer.render([Message("user", text)]) for text in ("1", "2"))
    return first[len(first) - common_length(first[::-1], second[::-1]) :]


def _hinted_rows(group: Group, rollout: Rollout, hint: Tokens, end_of_turn: Tokens) -> list[tuple[Tokens, Rollout]]:
    """Split each row at the policy's first token, and put the hint at the end of the turn before it."""
    hinted = []
    for row in rollout.rows(group.prompt):
        if not row.mask.any():
            continue
        first_chosen = int(row.mask.argmax())
        prompt = np.concatenate([row.prompt, row.tokens[:first_chosen]])
        response = Rollout.unsampled(row.tokens[first_chosen:], row.mask[first_chosen:])
        hinted.append((np.insert(prompt, _last_turn_end(prompt, end_of_turn), hint), response))
    return hinted


def _last_turn_end(prompt: Tokens, end_of_turn: Tokens) -> int:
    """Return the last place from which the prompt repeats the most of `end_of_turn`, or its end if there is none.

    A prefill may follow those tokens, and a record's own template arguments may change the later ones.
    """
    starts = np.flatnonzero(np.isin(prompt, end_of_turn[:1])).tolist()
    return max(reversed(starts), key=lambda start: common_length(prompt[start:], end_of_turn), default=len(prompt))
