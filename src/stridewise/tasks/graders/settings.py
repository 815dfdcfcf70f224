"""How responses are judged."""

from typing import Annotated

from pydantic import Field, field_validator

from stridewise.core.settings import Role, Settings
from stridewise.utils.errors import InputError, suggest

GRADER_NAMES = ("math", "choice", "text", "table", "code", "code-output", "code-input")


def grader_name(name: str) -> str:
    """The name as the table of graders spells it."""
    spelt = name.strip().lower().replace("_", "-")
    if spelt not in GRADER_NAMES:
        raise InputError(f"There is no grader '{name}'. {suggest(spelt, GRADER_NAMES)}")
    return spelt


class GradingSettings(Settings):
    grader: str | None = None
    """Grade every problem with math, choice, text, table, code, code-output or code-input, whatever its data says."""
    strict: bool = False
    """Take marked answers only: a box, an <answer> tag, #### or "answer is", and never just the last number."""
    reward: Annotated[tuple[str, ...], Role.PATH] = ()
    """Functions that score in place of the grader, each file.py:function[=WEIGHT]. grader[=WEIGHT] mixes it back in."""
    grading_seconds: float = Field(default=5.0, gt=0, le=86_400)
    """The time for comparing one answer, or for one test of a program. Waiting for a worker does not count."""
    grading_memory_gb: float = Field(default=2.0, ge=0.25, le=4096)
    """The address space of a grading worker, and of each process of a program under test."""
    grading_workers: int | None = Field(default=None, ge=1)
    """How many answers are worked on at once. By default one for each core, up to 8."""

    @field_validator("grader")
    @classmethod
    def _known_grader(cls, name: str | None) -> str | None:
        return None if name is None else grader_name(name)

    @field_validator("reward", mode="before")
    @classmethod
    def _one_or_several_rewards(cls, value: object) -> object:
        return (value,) if isinstance(value, str) else value
