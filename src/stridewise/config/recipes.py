"""All the settings of each job. Each part declares its own; here they are put together."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from stridewise.core.settings import ONE_OR_MANY, Hashed, Role, Settings
from stridewise.engine.settings import LearnerSettings, ModelSettings, ServerSettings
from stridewise.methods.ctrl_r.settings import PatternSettings
from stridewise.methods.feedback.settings import FeedbackPrompts
from stridewise.methods.registry import MethodSettings
from stridewise.tasks.data.problems import DataSettings, ReadingSettings
from stridewise.tasks.envs.settings import EnvSettings
from stridewise.tasks.graders.settings import GradingSettings
from stridewise.trainer.rollout import Sampling


class TaskRecipe(PatternSettings, EnvSettings, GradingSettings, DataSettings, ModelSettings):
    """A model that answers problems."""

    system_prompt: str | None = None
    """Goes before every problem that has no system message of its own."""
    max_new_tokens: int = Field(512, ge=1)
    """The length limit of a response, per turn."""
    temperature: float = Field(1.0, ge=0)
    """Of sampling; 0 is greedy, for `eval` only. There is no top-k or top-p, and a model's own defaults are ignored."""
    seed: int = Field(0, ge=0)
    """Every random draw derives from it."""


class EvalRecipe(TaskRecipe):
    data: Annotated[tuple[str, ...], ONE_OR_MANY, Role.PATH, Hashed("data_hashes")] = Field(min_length=1)
    """One or several sets of problems."""
    samples: int = Field(1, ge=1)
    """Responses to each problem."""
    limit: int | None = Field(None, ge=1)
    """Take only the first problems of each set."""
    retries: int = Field(1, ge=1)
    """With a verifier: how often it may send a response back to the policy."""
    feedback: FeedbackPrompts = FeedbackPrompts()


class RunSettings(Settings):
    data: Annotated[str, Role.PATH, Hashed("data_hash")] = Field(min_length=1)
    """What to train on: a file, a folder, a hub id, a benchmark's name or `arithmetic`."""
    steps: Annotated[int, Role.FREE] = Field(100, ge=1)
    """The last step. A finished run goes on when this is raised."""
    prompts: int = Field(8, ge=1)
    """Problems in a step."""
    eval_data: Annotated[str | None, Role.PATH, Hashed("eval_data_hash")] = None
    """Held-out problems, evaluated before the first step and after the last."""
    eval_every: int = Field(0, ge=0)
    """Evaluate after every so many steps too."""
    eval_limit: int | None = Field(None, ge=1)
    """Evaluate only the first problems."""
    eval_samples: int = Field(1, ge=1)
    """Responses to each held-out problem."""
    eval_temperature: float | None = Field(None, ge=0)
    """For held-out problems, in place of `temperature`; 0 is greedy."""
    eval_max_new_tokens: int | None = Field(None, ge=1)
    """For held-out problems, in place of `max_new_tokens`."""
    save_every: int = Field(20, ge=1)
    """Steps between checkpoints. The last step, Ctrl-C and SIGTERM always save one."""
    keep_checkpoints: int = Field(2, ge=1)
    """Older checkpoints are removed."""
    tracker: Literal["tensorboard", "wandb"] | None = None
    """Send the metrics there too."""


class RunRecipe(RunSettings, LearnerSettings, TaskRecipe):
    """What every job that trains a model has."""

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"lr": 10 * cls.model_fields["lr"].default} if str(given.get("lora", 0)) != "0" else {}

    @property
    def held_out_sampling(self) -> Sampling:
        temperature = self.temperature if self.eval_temperature is None else self.eval_temperature
        return Sampling(self.eval_samples, self.eval_max_new_tokens or self.max_new_tokens, temperature)


class SftRecipe(RunRecipe):
    lr: float = Field(1e-5, gt=0)
    """As for `train`, but ten times as large by default."""
    teach: Literal["responses", "steps", "critiques", "both"] = "responses"
    """The responses as they are; or, from worked solutions, the `<step>` format, critiques for a verifier, or both."""
    feedback: FeedbackPrompts = FeedbackPrompts()


class TrainRecipe(MethodSettings, ServerSettings, RunRecipe):
    group_size: int = Field(8, ge=1)
    """Responses to each problem."""

    @field_validator("temperature")
    @classmethod
    def _sampled(cls, temperature: float) -> float:
        if not temperature:
            raise ValueError("training needs responses that differ, so it must be above 0")
        return temperature


class AuditRecipe(TrainRecipe):
    """It takes a recipe of `train`, and ignores what only training needs."""

    limit: int = Field(32, ge=2)
    """Take the first so many problems."""
    continuations: int = Field(8, ge=1)
    """From each end of each step, for each of the two estimates of the truth."""


class VerifyRecipe(ReadingSettings, ModelSettings):
    data: Annotated[str, Role.PATH, Hashed("data_hash")] = Field(min_length=1)
    """Solutions in steps, with the first wrong step of each labelled."""
    limit: int | None = Field(None, ge=1)
    """Take a fixed random sample of so many solutions."""
    max_new_tokens: int = Field(512, ge=1)
    """The length limit of a critique."""
    temperature: float = Field(0.0, ge=0)
    """Of sampling; 0 is greedy."""
    seed: int = Field(0, ge=0)
    """Every random draw derives from it."""
    feedback: FeedbackPrompts = FeedbackPrompts()


class ReplayRecipe(MethodSettings):
    max_new_tokens: int = Field(TaskRecipe.model_fields["max_new_tokens"].default, ge=1)
    """The length limit under which the rollouts were sampled."""
