"""How to make a model answer at once, after any prefix of its response."""

from collections.abc import Callable
from dataclasses import dataclass

from stridewise.core.types import Problem
from stridewise.tasks.graders.catalogue import name_for
from stridewise.tasks.graders.markers import closing_brace

_NOW = "\n\nTime is up. The final answer is "


@dataclass(frozen=True)
class Cue:
    text: str
    """Demands the answer. It does not close an open `<think>`: the caller puts `</think>` before it."""
    gold: str
    """A right answer as it would follow `text`."""
    ended: Callable[[str], bool]
    """Whether what has followed `text` so far is a complete answer."""


def cue_for(problem: Problem, grader_override: str | None) -> Cue | None:
    """None where the answer is a program, which cannot be given at once."""
    name, gold = name_for(problem, grader_override), problem.answer.strip()
    if name == "code":
        return None
    if name in ("code-output", "code-input"):  # a Python string may hold any braces
        return Cue(_NOW + "<answer>", (gold or "f()") + "</answer>", lambda forced: "</answer>" in forced)
    if name == "math":
        gold = gold.replace("\\$", "\0").replace("$", "").replace("\0", "\\$")
    return Cue(_NOW + "\\boxed{", gold + "}", lambda forced: closing_brace(forced, 0) is not None)
