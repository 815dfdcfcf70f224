"""What `check` is given, and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from stridewise.config.configs import TrainConfig
from stridewise.core.settings import Part
from stridewise.engine.settings import ModelSettings
from stridewise.jobs.planning.report import MemoryPlan


class OptionalModelSettings(ModelSettings):
    model: str = ""
    """The model to check with. Without one, only the data and the reward are checked."""


class CheckConfig(TrainConfig):
    model: Part[OptionalModelSettings]

    def warnings(self) -> list[str]:
        warnings = self.method.warnings()
        if self.task.tools.tools and self.model.model:
            warnings.append(
                "The memory plan is for one turn. Add the later turns and the tools' results to --prompt-tokens."
            )
        return warnings


@dataclass(frozen=True)
class CheckReport:
    """What `check` found. The counts of unusable records cover the held-out data too."""

    ok: bool
    """Whether training would start with these settings."""
    problems: int
    """The number of usable records of the training data."""
    graders: Mapping[str, int]
    """How many of them each grader has."""
    unreadable: int
    ungradable: int
    """The number of records whose gold answer fails its own grader."""
    duplicates: int
    eval_problems: int | None
    overlap: int | None
    """The number of held-out problems that are in the training data too."""
    faults: tuple[str, ...]
    """The first unusable records, each with its place and its fix."""
    warnings: tuple[str, ...]
    prompt: str | None
    """The first problem, as the model is given it if there is one."""
    answer: str | None
    too_long: int | None = None
    """The number of prompts that fill the model's context. The fields from here on need a model."""
    stop_tokens: tuple[str, ...] | None = None
    groups: int | None = None
    """The number of groups of a trial step."""
    groups_with_signal: int | None = None
    """The number of groups whose responses did not all earn the same."""
    reward: float | None = None
    step_seconds: float | None = None
    """An estimate for a step in which no group is skipped."""
    memory: MemoryPlan | None = None
    tools: tuple[str, ...] = ()
    """The tools that can be called, each with its arguments."""
    tool_format: str | None = None
    tool_metrics: Mapping[str, float] | None = None
    """The trial step's means per episode, such as `tools/calls` or `agent/calls`."""

    @classmethod
    def of_plan(cls, memory: MemoryPlan, warnings: Sequence[str]) -> "CheckReport":
        """Return the report of a check that read no data."""
        report = cls(memory.fits, 0, {}, 0, 0, 0, None, None, (), tuple(warnings), None, None)
        return replace(report, memory=memory, step_seconds=memory.step_seconds)

    def with_warnings(self, warnings: Sequence[str]) -> "CheckReport":
        return replace(self, warnings=(*self.warnings, *warnings))
