"""Print one of a step's groups, with each token coloured by its credit. A model's text is only ever printed as text."""

import re
import sys
from collections.abc import Sequence
from itertools import groupby

import numpy as np
from rich.console import Console
from rich.text import Text

from stridewise.core.arrays import Floats
from stridewise.core.rollouts import Group, Rollout
from stridewise.core.token_text import Vocabulary, decode_tokens
from stridewise.utils.console import printable
from stridewise.utils.secrets import redacted

MOST_RESPONSES = 8
MOST_TOKENS = 1000
"""A longer response is printed without its middle."""
MOST_PROMPT_CHARS = 1000
MARGIN = "  | "
"""Every line of a user's or a model's text begins with this, so that none can pass for a message of ours."""
_STYLES = {2: "bold bright_blue", 1: "blue", 0: "", -1: "yellow", -2: "bold bright_red"}
_MARKS = {2: ("[+", "+]"), -2: ("[-", "-]")}
_LINE_BREAK = re.compile("[\n\u2028\u2029]")


def print_group(step: int, groups: Sequence[Group], vocabulary: Vocabulary) -> None:
    """Print the first group that was sampled for the step and whose rewards differ, or else the first of all."""
    if not groups:
        return
    group = min(groups, key=lambda candidate: (candidate.replayed, candidate.uniform))
    terminal = Console(file=sys.stderr, force_jupyter=False, highlight=False, soft_wrap=True)
    in_colour = terminal.color_system is not None and not terminal.no_color
    text = group_text(step, group, vocabulary, in_colour)
    if (safe := redacted(text.plain)) != text.plain:  # A key spans many tokens, so it is found only in the whole.
        text = Text(safe)
    with terminal.capture() as rendered:  # Printing through `sys.stderr` keeps the text above a live progress bar.
        terminal.print(text, end="")
    print(rendered.get(), file=sys.stderr, flush=True)


def group_text(step: int, group: Group, vocabulary: Vocabulary, in_colour: bool) -> Text:
    problem = group.problem
    text = Text(f"Step {step}, {_indented(problem.id)}\n{MARGIN}{_indented(_shortened(problem.question))}")
    if problem.answer:
        text.append(f"\nGold answer\n{MARGIN}{_indented(_shortened(problem.answer))}")
    ranked = sorted(group.rollouts, key=lambda rollout: np.inf if rollout.reward is None else -rollout.reward)
    half = MOST_RESPONSES // 2
    shown = ranked if len(ranked) <= MOST_RESPONSES else ranked[:half] + ranked[-half:]
    scale = max((float(np.abs(_credit(rollout)).max(initial=0)) for rollout in shown), default=0.0)
    for rollout in shown:
        text.append(f"\n{_heading(rollout)}\n{MARGIN}")
        text.append(_response(rollout, vocabulary, scale, in_colour))
    if len(shown) < len(ranked):
        text.append(f"\nThese are the best and the worst of {len(ranked)} responses.")
    return text


def _credit(rollout: Rollout) -> Floats:
    if rollout.advantage is None:
        return np.zeros(len(rollout.tokens))
    credit = rollout.advantage if rollout.weight is None else rollout.advantage * rollout.weight
    return np.where(rollout.mask & np.isfinite(credit), credit, 0.0)


def _heading(rollout: Rollout) -> str:
    verdict = rollout.verdict
    parts = ["not judged" if rollout.reward is None else f"reward {rollout.reward:.3g}"]
    if verdict:
        parts.append(verdict.stated_reason.value)
        parts += [f"{_indented(name)} {score:.3g}" for name, score in verdict.scores.items()]
    if rollout.length:
        parts.append(f"credit {_credit(rollout)[rollout.mask].mean():+.2f}")
    parts.append(f"{rollout.length:,} tokens" + (", cut off" if rollout.cut_off else ""))
    return "  ".join(parts)


def _response(rollout: Rollout, vocabulary: Vocabulary, scale: float, in_colour: bool) -> Text:
    """With no colour, the heading has the mean credit, and brackets mark the tokens that are far from it."""
    credit = _credit(rollout)
    if not in_colour and rollout.length:
        credit = np.where(rollout.mask, credit - credit[rollout.mask].mean(), 0.0)
        scale = scale / 2
    levels = np.clip(np.rint(2 * credit / (scale or 1.0)), -2, 2).astype(int)
    levels = levels if in_colour else np.where(abs(levels) == 2, levels, 0)

    text = Text()
    left_out = len(rollout.tokens) - MOST_TOKENS
    parts = [slice(None)] if left_out <= 0 else [slice(MOST_TOKENS // 2), slice(-MOST_TOKENS // 2, None)]
    for number, part in enumerate(parts):
        if number:
            text.append(f"\n  ({left_out:,} tokens left out)\n{MARGIN}")
        pieces = decode_tokens(rollout.tokens[part].tolist(), vocabulary)
        tokens = zip(levels[part].tolist(), rollout.mask[part].tolist(), pieces, strict=True)
        for (level, is_chosen), run in groupby(tokens, key=lambda token: token[:2]):
            words = _indented("".join(piece for _, _, piece in run))
            if in_colour:
                text.append(words, _STYLES[level] if is_chosen else "dim")
            else:
                opening, closing = _MARKS.get(level, ("", ""))
                text.append(f"{opening}{words}{closing}")
    return text


def _indented(words: str) -> str:
    return _LINE_BREAK.sub(f"\n{MARGIN}", printable(words))


def _shortened(words: str) -> str:
    half = MOST_PROMPT_CHARS // 2
    return words if len(words) <= MOST_PROMPT_CHARS else f"{words[:half]} ... {words[-half:]}"
