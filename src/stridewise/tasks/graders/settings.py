"""The settings that say how responses are graded."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from stridewise.core.settings import ONE_OR_MANY, Role, Settings, SpecSetting
from stridewise.utils.errors import InputError, suggest

GRADER_NAMES = ("math", "choice", "text", "table", "code", "code-output", "code-input", "reasoning-gym")
UNGRADED = "ungraded"
"""The grader of a problem that has no gold answer. Every response to it earns 0."""


def grader_name(name: str) -> str:
    """Return the name as the table of graders spells it."""
    spelt = name.strip().lower().replace("_", "-")
    if spelt not in GRADER_NAMES:
        raise InputError(f"There is no grader '{name}'. {suggest(spelt, GRADER_NAMES)}")
    return spelt


class GradingSettings(Settings):
    grader: str | None = None
    """The grader of every problem: math, choice, text, table, code, code-output or code-input. Unset, data decides."""
    strict: bool = False
    """Whether only marked answers count. The marks are a box, an `<answer>` tag, `####` and "answer is"."""
    reward: Annotated[tuple[SpecSetting, ...], ONE_OR_MANY, Role.FUNCTION] = ()
    """Functions that score in the grader's place, each `file.py:function[=WEIGHT]`. `grader[=WEIGHT]` adds it back."""
    reward_threshold: float | None = None
    """The least reward, from functions or an environment, at which a response is right. It gives an accuracy."""
    reward_acc_key: str = "acc"
    """The key of a reward's dict that says whether a response is right. Its value is 1 or 0."""
    reward_seconds: Annotated[float | None, Role.FREE] = Field(default=None, gt=0, le=86_400)
    """The seconds for one call of a reward function, or unset for no limit. A slower response gets no reward."""
    grading_seconds: float = Field(default=5.0, gt=0, le=86_400)
    """The seconds for comparing one answer, or for one test of a program. Waiting for a worker does not count."""
    grading_memory_gb: float = Field(default=2.0, ge=0.25, le=4096)
    """The GiB of address space of each process that grades or runs a program."""
    grading_workers: Annotated[int | None, Role.FREE] = Field(default=None, ge=1)
    """The number of answers that are graded at once. Unset, it is one for each core, up to 8."""
    sandbox: Annotated[Literal["auto", "none"], Role.FREE] = "auto"
    """Whether model-written code is confined (`auto`) or not (`none`). If nothing can confine it, `auto` refuses."""

    @field_validator("grader")
    @classmethod
    def _known_grader(cls, name: str | None) -> str | None:
        return None if name is None else grader_name(name)
