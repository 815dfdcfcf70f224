"""Work that may never finish, and so is done in a process that can be killed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class MathJob:
    """Are two tidy mathematical answers equal? The tolerances are fractions, as text."""

    gold: str
    answer: str
    absolute: str = "0"
    relative: str = "0"


@dataclass(frozen=True, slots=True)
class CodeJob:
    """Does a program pass its tests? The fields are those of a code problem's `grading`."""

    program: str
    tests: Sequence[Mapping[str, Any]] = ()
    function: str | None = None
    asserts: Sequence[str] = ()


Work = MathJob | CodeJob
