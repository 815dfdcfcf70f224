"""Score responses under the policy as if its prompt had held a hint: a column of the data, or a right response.

The hint's tokens go into each row's own context, so it works alike for questions, tools, environments and agents.

A response with no hint, or with one that does not fit the context, gets only the reward's term. The memory plan allows
for hints of `max_new_tokens` tokens.
"""

from collections.abc import Sequence

import numpy as np

from stridewise.core.arrays import Floats, Tokens
from stridewise.core.diagnostics import IdleCheck
from stridewise.core.problems import Problem
from stridewise.core.protocols import Tokenizer
from stridewise.core.rollouts import Group, Rollout, rollouts_of
from stridewise.methods.grpo import GrpoSettings, group_advantages
from stridewise.trainer.context import StepContext
from stridewise.trainer.notes import with_note
from stridewise.utils.errors import InputError, suggest

WORDING = "Here is a correct solution, for reference:\n\n{hint}\n\nNow solve the task yourself."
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
    rows: dict[Rollout, list[Rollout]] = {}
    to_score: list[Group] = []
    for group in groups:
        by_prompt: dict[bytes, Group] = {}
        for rollout in group.rollouts:
            hint = _column_text(group.problem, column) if column else _right_peer_text(group, rollout, tokenizer)
            if not (hint and rollout.length):
                continue
            hinted = _hinted_rows(group, rollout, hint, tokenizer)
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
    advantages = dict(zip(group.rollouts, group_advantages(group.rewards, GrpoSettings()), strict=True))
    right = [peer for peer in group.rollouts if (advantages[peer] > 0 if peer.correct is None else peer.correct)]
    peers = [peer for peer in right if not np.array_equal(peer.tokens, rollout.tokens)]
    if not peers:
        return ""
    best = max(peers, key=advantages.__getitem__)
    return "\n".join(tokenizer.decode(best.tokens[start:stop]) for start, stop in best.turn_spans).strip()


def _hinted_rows(group: Group, rollout: Rollout, hint: str, tokenizer: Tokenizer) -> list[tuple[Tokens, Rollout]]:
    """Split each row at the policy's first token, and put the hint at the end of the message before it."""
    hinted = []
    for row in rollout.rows(group.prompt):
        if not row.mask.any():
            continue
        first_chosen = int(row.mask.argmax())
        prompt = np.concatenate([row.prompt, row.tokens[:first_chosen]])
        response = Rollout.unsampled(row.tokens[first_chosen:], row.mask[first_chosen:])
        hinted.append((with_note(prompt, WORDING.format(hint=hint), tokenizer), response))
    return hinted
