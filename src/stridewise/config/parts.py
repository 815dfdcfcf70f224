"""The parts of a config that no lower layer declares: a job's task, data, sampling, length and records."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from stridewise.config.mixtures import DataSetting, Mixture, RequiredData
from stridewise.core.settings import ONE_OR_MANY, Hashed, Part, Role, Settings, StepSettings
from stridewise.engine.settings import LearnerSettings
from stridewise.tasks.agents.settings import AgentSettings
from stridewise.tasks.data.problems import DataSettings
from stridewise.tasks.envs.settings import EnvSettings
from stridewise.tasks.graders.settings import GradingSettings
from stridewise.tasks.tools.settings import ToolSettings


class TaskSettings(Settings):
    """How problems are read, put to the model and graded."""

    reading: Part[DataSettings]
    grading: Part[GradingSettings]
    environment: Part[EnvSettings]
    tools: Part[ToolSettings]
    agent: Part[AgentSettings]
    system_prompt: str | None = None
    """The system message of every problem that has none of its own."""


class SamplingSettings(Settings):
    max_new_tokens: int = Field(512, ge=1)
    """The length limit of a response, per turn."""
    temperature: float = Field(1.0, ge=0)
    """The sampling temperature; 0 is greedy, for `eval` only. No top-k, top-p or default of the model applies."""


class GroupSamplingSettings(SamplingSettings):
    group_size: int = Field(8, ge=1)
    """The number of responses to each problem."""

    @field_validator("temperature")
    @classmethod
    def _sampled(cls, temperature: float) -> float:
        if not temperature:
            raise ValueError("training needs responses that differ, so it must be above 0")
        return temperature


class BatchSettings(Settings):
    """What a run trains on, and how much of it a step takes."""

    data: Annotated[RequiredData, Role.PATH, Hashed("data_hash")]
    """What to train on: a file, a folder, a hub id, a benchmark's name, `arithmetic` or `reasoning-gym:NAME`.
    A table of such sources by name is a mixture."""
    prompts: int = Field(8, ge=1)
    """The number of problems in a step."""

    @property
    def fresh_prompts(self) -> int:
        """The number of problems that each step takes from the data."""
        return self.prompts


class ReplaySettings(Settings):
    size: Annotated[int, Role.UNSAMPLED] = Field(0, ge=0)
    """The number of recent groups that are kept for replay. Only groups with a signal are, and 0 replays none."""
    share: float = Field(0.5, gt=0, lt=1)
    """The share of a step's `prompts` that is replayed."""


class TrainBatchSettings(BatchSettings):
    data_weights: dict[str, PositiveFloat] = Field(default_factory=dict)
    """Each set's share of a mixture, by its name. Unset, every problem is drawn equally often."""
    curriculum: bool = False
    """Whether problems are drawn by their pass rates so far. Fewer groups are then all right or all wrong."""
    prefix_column: Annotated[str | None, Role.UNSAMPLED] = None
    """The column of worked solutions. The policy is shown as much of one as it needs to solve the rest."""
    replay: ReplaySettings = ReplaySettings()

    @model_validator(mode="after")
    def _every_set_has_a_weight(self) -> Self:
        names = self.data.names if isinstance(self.data, Mixture) else []
        if self.data_weights and not names:
            raise ValueError('data_weights needs a mixture. Give data as a table of sets, as in {math = "gsm8k"}')
        if self.data_weights and sorted(self.data_weights) != names:
            raise ValueError(
                f"data_weights names {', '.join(sorted(self.data_weights))}, and the sets are {', '.join(names)}. "
                "Give each set a weight"
            )
        return self

    @model_validator(mode="after")
    def _replay_has_room(self) -> Self:
        if self.replay.share != ReplaySettings().share and not self.replay.size:
            raise ValueError("replay.share does nothing until groups are kept. Set replay.size too, such as to 64")
        if self.replay.size and not 0 < self.replayed_prompts < self.prompts:
            raise ValueError(
                f"replay.share={self.replay.share:g} of prompts={self.prompts} must leave a step at least one replayed "
                "group and one fresh one. Change either"
            )
        if self.replay.size < self.replayed_prompts:
            raise ValueError(f"A step replays {self.replayed_prompts} groups, so replay.size must be at least that")
        return self

    @property
    def replayed_prompts(self) -> int:
        return round(self.replay.share * self.prompts) if self.replay.size else 0

    @property
    def fresh_prompts(self) -> int:
        return self.prompts - self.replayed_prompts


class LengthSettings(StepSettings):
    epochs: Annotated[float | None, Role.FREE] = Field(None, gt=0)
    """The number of passes over the data, in place of `steps`."""
    max_flops: Annotated[float | None, Role.FREE] = Field(None, gt=0, allow_inf_nan=False)
    """The sum of the metric `flops` at which the run ends early."""

    @property
    def budgets(self) -> dict[str, float | None]:
        """The sum of each metric at which the run ends, if it has such a limit."""
        return {"flops": self.max_flops}


class SampledLengthSettings(LengthSettings):
    max_sampled_tokens: Annotated[int | None, Role.FREE] = Field(None, ge=1)
    """The sampled tokens after which the run ends early. Refills, probes and critiques count."""

    @property
    def budgets(self) -> dict[str, float | None]:
        return super().budgets | {"sampled_tokens": self.max_sampled_tokens}


class HeldOutSettings(Settings):
    eval_data: Annotated[DataSetting | None, Role.PATH, Hashed("eval_data_hash")] = None
    """Held-out problems, evaluated before the first step and after the last, or a table of such sets by name."""
    eval_every: Annotated[int, Role.FREE] = Field(0, ge=0)
    """The number of steps between further evaluations; 0 makes none."""
    eval_limit: Annotated[int | None, Role.FREE] = Field(None, ge=1)
    """The most held-out problems to evaluate, from the start of each set."""
    eval_samples: Annotated[int, Role.FREE] = Field(1, ge=1)
    """The number of responses to each held-out problem."""
    eval_temperature: Annotated[float | None, Role.FREE] = Field(None, ge=0)
    """The temperature of held-out responses; 0 is greedy. The default is `temperature`."""
    eval_max_new_tokens: Annotated[int | None, Role.FREE] = Field(None, ge=1)
    """The length limit of held-out responses. The default is `max_new_tokens`."""


class CheckpointSettings(Settings):
    save_every: Annotated[int, Role.FREE] = Field(20, ge=1)
    """The number of steps between checkpoints. The last step, an error, Ctrl-C and SIGTERM also save one."""
    keep_checkpoints: Annotated[int, Role.FREE] = Field(2, ge=1)
    """The number of checkpoints that are kept. Older ones are removed."""
    keep_best: Annotated[bool, Role.FREE] = False
    """Whether the step with the best held-out score is kept too. The score is the accuracy, or else the reward."""
    accept_edited_code: Annotated[bool, Role.FREE] = False
    """Whether a run resumes although your functions or environment have changed."""


class RecordSettings(Settings):
    store_entropy: Annotated[bool, Role.FREE] = False
    """Whether servers' rollouts get entropies even if the method reads none. `credit` and the report use them."""
    log_completions: Annotated[int, Role.FREE] = Field(0, ge=0)
    """The number of steps between printed groups; 0 prints none. Their tokens are coloured by credit."""
    tracker: Annotated[Literal["tensorboard", "wandb"] | None, Role.FREE] = None
    """A second place for the metrics: `tensorboard` or `wandb`."""


class SftLearnerSettings(LearnerSettings):
    lr: float = Field(1e-5, gt=0)
    """AdamW's learning rate. Its default is ten times that of `train`."""


class EvalSetSettings(Settings):
    data: Annotated[tuple[DataSetting, ...], ONE_OR_MANY, Role.PATH, Hashed("data_hashes")] = Field(min_length=1)
    """One or several sets of problems. A table of sets by name is scored as one, with a score for each name."""
    samples: int = Field(1, ge=1)
    """The number of responses to each problem."""
    limit: int | None = Field(None, ge=1)
    """The most problems to take from the start of each set."""


class AuditSettings(Settings):
    limit: int = Field(32, ge=2)
    """The number of problems that are taken from the start."""
    continuations: int = Field(8, ge=1)
    """The number of continuations from each end of a step. Each of the two estimates of the truth takes so many."""


class CritiqueSamplingSettings(SamplingSettings):
    max_new_tokens: int = Field(512, ge=1)
    """The length limit of a critique."""
    temperature: float = Field(0.0, ge=0)
    """The sampling temperature; 0 is greedy."""
