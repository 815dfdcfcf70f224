"""A critique has this form, and earns the verifier this reward.

    Step 1: 48 / 2 is 24. [correct]
    Step 2: 48 + 24 is 72, not 62. [incorrect]
    Final: [incorrect]

reward = [the final verdict matches the outcome] + 0.8 · format,     or 0 if there is no final verdict
format = 1 - 0.8 [not one verdict for each step] - 0.4 [stray text]
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from stridewise.core.verdicts import Reason, Verdict

_MARK = re.compile(
    r"(?P<step>\bstep\s*(?P<number>\d{1,6})\s*\**\s*:\**)"
    r"|(?P<final>\bfinal(?:\s+verdict)?\s*\**\s*:\**)"
    r"|(?:\[|\\boxed\{)\s*(?P<verdict>correct|incorrect|right|wrong)\s*[\]}]",
    re.IGNORECASE,
)
FORMAT_WEIGHT, MISCOUNT, STRAY = 0.8, 0.8, 0.4


@dataclass(frozen=True, slots=True)
class Review:
    """A solution in steps, with one critique of it."""

    case: str
    """The solution's name, in its critiques and in the redirections that branch from it."""
    steps: tuple[str, ...]
    ends: tuple[int, ...]
    """Each step ends after this many of the solution's tokens."""
    right: bool
    """The solution's true outcome."""
    solution: tuple[int, ...] = ()
    """The ids that were sampled. A lone turn has no stop token."""
    turn_spans: tuple[Sequence[int], ...] = ()
    """If an environment's replies lie among those ids, each of the policy's turns has its start and its stop."""
    critique: str = ""
    analyses: tuple[str, ...] = ()
    verdicts: tuple[bool, ...] = ()
    """A step that is called correct has True. It is empty unless the critique has exactly one for each step."""
    final: bool | None = None
    """The final verdict, or None if the critique cannot be parsed."""
    anchor: int | None = None
    """A redirection branches at this step, counting from 1."""
    row_starts: tuple[int, ...] = ()
    """As in a Rollout."""
    seed: int | None = None
    """The seed of an episode with a state. With it and `prompt`, a redirection repeats the turns that it keeps."""
    prompt: tuple[int, ...] = ()
    bar: float | None = None
    """The mean reward of the solution's step. A reward that says neither right nor wrong is right if it is higher."""

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{name: _frozen(value) for name, value in stored.items()})

    @property
    def first_error(self) -> int | None:
        """Steps count from 1."""
        return self.verdicts.index(False) + 1 if False in self.verdicts else None

    @property
    def can_redirect(self) -> bool:
        return self.final is False and self.first_error is not None


def first_usable(reviews: Sequence[Review]) -> Review:
    """Return the first critique of a solution that can redirect it, or else the first of all."""
    return next((review for review in reviews if review.can_redirect), reviews[0])


@dataclass(frozen=True)
class Critique:
    analyses: tuple[str, ...] = ()
    verdicts: tuple[bool, ...] = ()
    """The steps' verdicts, which are empty unless each step has exactly one, in order."""
    final: bool | None = None
    stray: bool = False
    phantom: bool = False
    """Whether it names a step that the solution does not have."""

    def judged(self, right: bool) -> Verdict:
        """Reward the critique, given the solution's true outcome."""
        if self.final is None:
            return Verdict(Reason.NO_ANSWER, 0.0)
        form = 1 - MISCOUNT * (not self.verdicts) - STRAY * self.stray
        reason = Reason.RIGHT if self.final == right else Reason.WRONG
        return Verdict(reason, (self.final == right) + FORMAT_WEIGHT * form, verdict_word(self.final))


def parse_critique(text: str, steps: int) -> Critique:
    """An entry runs from its heading to the next verdict. With no final verdict, or with two, nothing is parsed."""
    text = text.rpartition("</think>")[2]
    entries: list[tuple[int | None, str, bool]] = []
    heading, end, stray = None, 0, False
    for mark in _MARK.finditer(text):
        if mark["verdict"] and heading:
            number = int(heading["number"]) if heading["step"] else None
            verdict = mark["verdict"].lower() in ("correct", "right")
            entries.append((number, text[heading.end() : mark.start()].strip(), verdict))
            stray |= _worded(text[end : heading.start()])
            heading, end = None, mark.end()
        elif not mark["verdict"] and (not heading or _opens_a_line(text, mark.start())):
            heading = mark  # in the middle of an analysis, "step 2:" is only a mention
    finals = [verdict for number, _, verdict in entries if number is None]
    numbers = [number for number, _, _ in entries if number is not None]
    phantom = any(not 1 <= number <= steps for number in numbers)
    if len(finals) != 1:
        return Critique(phantom=phantom)
    counted = [entry for entry in entries if entry[0] is not None] if numbers == list(range(1, steps + 1)) else []
    analyses, verdicts = tuple(entry[1] for entry in counted), tuple(entry[2] for entry in counted)
    return Critique(analyses, verdicts, finals[0], stray or _worded(text[end:]), phantom)


def write_critique(analyses: Sequence[str], verdicts: Sequence[bool], final: bool) -> str:
    lines = (
        f"Step {number}: {remark(analysis, verdict)}"
        for number, (analysis, verdict) in enumerate(zip(analyses, verdicts, strict=True), 1)
    )
    return "\n".join([*lines, f"Final: {remark('', final)}"])


def remark(analysis: str, verdict: bool) -> str:
    return f"{analysis} [{verdict_word(verdict)}]".strip()


def verdict_word(verdict: bool) -> str:
    return "correct" if verdict else "incorrect"


def _frozen(value: Any) -> Any:
    """Turn lists into tuples at every depth, since a review is used as a key."""
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _worded(text: str) -> bool:
    return any(map(str.isalnum, text))


def _opens_a_line(text: str, place: int) -> bool:
    return text[max(place - 8, 0) : place].rstrip(" \t*#-").endswith("\n")
