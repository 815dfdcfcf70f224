"""A method declares how its metrics show that it is doing nothing. The terminal and the report both ask here."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Line = Mapping[str, Any]
"""One step's metrics."""


@dataclass(frozen=True)
class Diagnostic:
    title: str
    finding: str
    advice: str
    metric: str
    """The name of the curve that shows the problem."""

    def __str__(self) -> str:
        return f"{self.title}. {self.finding} {self.advice}".rstrip()


@dataclass(frozen=True)
class IdleCheck:
    title: str
    finding: str
    """The end of the sentence "From step 1 to step 5, ..."."""
    advice: str
    metric: str
    """A step that did not record this metric is passed over."""
    idle: Callable[[Line], bool | None]
    """A test of whether the method did nothing in a step, which gives None if that step cannot tell."""
    steps: int = 5
    """The idle steps in a row that set it off. A tenth of all so far must be idle too, so that chance does not."""


class IdleWatch:
    """A watch that follows a run's metrics from step to step."""

    def __init__(self, checks: Sequence[IdleCheck], recorded: Iterable[Line] = ()) -> None:
        self._seen = dict.fromkeys(checks, 0)
        self._idle: dict[IdleCheck, list[int]] = {check: [] for check in checks}
        for line in recorded:
            self.add(line)

    def add(self, line: Line) -> list[Diagnostic]:
        """Return what this step shows, together with those before it."""
        found = []
        for check, steps in self._idle.items():
            if check.metric not in line or (idle := check.idle(line)) is None:
                continue
            self._seen[check] += 1
            if idle:
                steps.append(line["step"])
            else:
                steps.clear()
            if len(steps) >= max(check.steps, self._seen[check] // 10):
                finding = f"From step {steps[0]} to step {steps[-1]}, {check.finding}"
                found.append(Diagnostic(check.title, finding, check.advice, check.metric))
        return found
