"""Force an answer after any prefix of a response, with the cue of the problem's own grader."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from stridewise.core.arrays import Tokens
from stridewise.core.problems import Problem
from stridewise.core.protocols import ProbePrompt, Tokenizer
from stridewise.tasks.envs.question import opens_reasoning
from stridewise.tasks.graders.catalogue import name_for
from stridewise.tasks.graders.manager import Completion, RewardManager
from stridewise.tasks.graders.markers import closing_brace

_NOW = "\n\nTime is up. The final answer is "


@dataclass(frozen=True)
class Cue:
    text: str
    """The text that asks for the answer. An open `<think>` stays open: the caller puts `</think>` before the text."""
    gold: str
    """A right answer, as it would follow `text`."""
    ended: Callable[[str], bool]
    """Says whether what has followed `text` so far is a complete answer."""


def cue_for(problem: Problem, grader_override: str | None) -> Cue | None:
    """Return the cue that makes a model answer at once, or None for a program or with no gold to force."""
    name, gold = name_for(problem, grader_override), problem.answer.strip()
    if name == "code" or (name == "reasoning-gym" and not gold):
        return None
    if name in ("code-output", "code-input", "reasoning-gym"):  # These answers may hold any braces.
        return Cue(_NOW + "<answer>", (gold or "f()") + "</answer>", lambda forced: "</answer>" in forced)
    if name == "math":
        gold = gold.replace("\\$", "\0").replace("$", "").replace("\0", "\\$")
    return Cue(_NOW + "\\boxed{", gold + "}", lambda forced: closing_brace(forced, 0) is not None)


class GraderProbe:
    def __init__(self, tokenizer: Tokenizer, reward_manager: RewardManager, grader: str | None) -> None:
        self._tokenizer = tokenizer
        self._reward_manager = reward_manager
        self._grader = grader
        self._encode = lru_cache(maxsize=1024)(tokenizer.encode)

    def prompt(self, problem: Problem, prompt: Tokens, prefix: Tokens, turn_start: int = 0) -> ProbePrompt:
        cue, tokenizer = self._cue(problem), self._tokenizer
        before, prefill = (prefix[:turn_start], "") if turn_start else (prompt, problem.prefill)
        so_far = "<think>" * opens_reasoning(tokenizer, before, prefill) + tokenizer.decode(prefix[turn_start:])
        text = ("\n</think>" if so_far.rfind("<think>") > so_far.rfind("</think>") else "") + cue.text
        tokens, joined = self._encode(text), self._encode(text + cue.gold)
        gold = joined[len(tokens) :] if np.array_equal(joined[: len(tokens)], tokens) else self._encode(cue.gold)
        return ProbePrompt(tokens, gold, lambda forced: cue.ended(tokenizer.decode(forced)))

    def judge(self, answers: Sequence[tuple[Problem, Tokens]]) -> list[bool | None]:
        """Use the grader alone, as reward functions are not made for forced answers. An unfinished answer is wrong."""
        keys = [(id(problem), tokens.tobytes()) for problem, tokens in answers]
        distinct = dict(zip(keys, answers, strict=True))
        texts = {key: self._tokenizer.decode(tokens) for key, (_, tokens) in distinct.items()}
        ended = {
            key: Completion(p, self._cue(p).text + texts[key])
            for key, (p, _) in distinct.items()
            if self._cue(p).ended(texts[key])
        }
        verdicts = dict(zip(ended, self._reward_manager.grade(list(ended.values())), strict=True))
        return [key in verdicts and verdicts[key].correct for key in keys]

    def _cue(self, problem: Problem) -> Cue:
        cue = cue_for(problem, self._grader)
        assert cue, "why_unprobeable has seen every problem"
        return cue


def why_unprobeable(problems: Sequence[Problem], reward_manager: RewardManager, grader: str | None) -> str | None:
    """Name the first problem on which no answer can be forced, and say why. Return None if there is none."""
    for problem in problems:
        if cue_for(problem, grader) is None:
            return f"{problem.id} is answered by a program or has no gold answer"
    unchecked = [problem for problem in problems if not reward_manager.of(problem).uses_grader]
    for problem, fault in zip(unchecked, reward_manager.grader_faults(unchecked), strict=True):
        if fault:
            return f"{problem.id} has no gold answer that a grader can check ({fault})"
    return None
