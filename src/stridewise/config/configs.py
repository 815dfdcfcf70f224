"""A config has all the settings of a command. It is frozen and holds its parts, and each part is given only its own.

Users never spell a part's name: `places.py` maps their flat names, such as `lr`, to places such as `learner.lr`.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from stridewise.config import parts
from stridewise.config.mixtures import Mixture
from stridewise.config.places import places_of, with_values
from stridewise.core.settings import Part, Settings
from stridewise.engine.settings import LearnerSettings, ModelSettings, SamplerSettings, ServerSettings
from stridewise.methods.phrase_files import PatternSettings
from stridewise.methods.registry import MethodSettings, RetrySettings, TeachingSettings, VerifySettings
from stridewise.tasks.data.problems import ReadingSettings
from stridewise.tasks.envs.settings import EnvSettings
from stridewise.trainer.play import Sampling
from stridewise.utils.errors import InputError
from stridewise.utils.user_code import Spec

LENGTHS = ("steps", "epochs")
"""The settings of which either says how long a run is."""


class Config(Settings):
    """What every command that samples from a model has."""

    model: Part[ModelSettings]
    sampling: Part[parts.SamplingSettings]
    seed: int = Field(0, ge=0)
    """The number from which every random draw derives."""


class TaskConfig(Config):
    """What every command in which a model answers problems has."""

    task: Part[parts.TaskSettings]
    patterns: Part[PatternSettings]

    @classmethod
    def implied(cls, stated: Mapping[str, Any]) -> dict[str, Any]:
        return EnvSettings.implied(stated)


class EvalConfig(TaskConfig):
    sets: Part[parts.EvalSetSettings]
    sampler: Part[SamplerSettings]
    retrying: Part[RetrySettings]


class RunConfig(TaskConfig):
    """What every command that trains a model has."""

    job: ClassVar[str]
    """The command's name."""

    batches: Part[parts.BatchSettings]
    length: Part[parts.LengthSettings]
    learner: Part[LearnerSettings]
    evaluation: Part[parts.HeldOutSettings]
    checkpoints: Part[parts.CheckpointSettings]
    records: Part[parts.RecordSettings]

    @classmethod
    def implied(cls, stated: Mapping[str, Any]) -> dict[str, Any]:
        if all(str(stated.get(name)).lower() != "none" for name in LENGTHS):
            raise InputError("Both steps and epochs are given. Leave one out.")
        if str(stated.get("lora", 0)) == "0":
            return super().implied(stated)
        return super().implied(stated) | {"lr": 10 * places_of(cls)["lr"].field.default}

    @model_validator(mode="after")
    def _held_out_sets_read_like_their_namesakes(self) -> Self:
        held_out = self.evaluation.eval_data
        if not isinstance(held_out, Mixture):
            return self
        return with_values(self, {"eval_data": held_out.read_like(self.batches.data)})

    @model_validator(mode="after")
    def _best_by_a_score(self) -> Self:
        if self.checkpoints.keep_best and not self.evaluation.eval_data:
            raise ValueError("keep_best needs held-out problems to score. Give --eval-data")
        return self

    @model_validator(mode="after")
    def _quantized_base_is_frozen_and_whole(self) -> Self:
        quantize = self.model.quantize
        if quantize and not self.learner.lora:
            raise ValueError(f"Weights in {quantize} cannot be trained. Give --lora RANK too, or leave out --quantize")
        if quantize and self.learner.shard:
            raise ValueError(f"Weights in {quantize} cannot be sharded. Set shard=false, or leave out --quantize")
        return self

    @property
    def held_out_sampling(self) -> Sampling:
        temperature = self.evaluation.eval_temperature
        return Sampling(
            group_size=self.evaluation.eval_samples,
            max_new_tokens=self.evaluation.eval_max_new_tokens or self.sampling.max_new_tokens,
            temperature=self.sampling.temperature if temperature is None else temperature,
        )


class SftConfig(RunConfig):
    job = "sft"

    learner: Part[parts.SftLearnerSettings]
    teaching: Part[TeachingSettings]

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if isinstance(self.batches.data, Mixture):
            raise ValueError("sft learns from one source, and not a mixture. Put the records into one file or folder")
        return self

    @property
    def source(self) -> Spec:
        assert not isinstance(self.batches.data, Mixture)
        return self.batches.data


class TrainConfig(RunConfig):
    job = "train"

    sampling: Part[parts.GroupSamplingSettings]
    batches: Part[parts.TrainBatchSettings]
    length: Part[parts.SampledLengthSettings]
    sampler: Part[ServerSettings]
    method: Part[MethodSettings]

    @classmethod
    def implied(cls, stated: Mapping[str, Any]) -> dict[str, Any]:
        return super().implied(stated) | MethodSettings.implied(stated)


class AuditConfig(TrainConfig):
    """An audit takes a recipe of `train`, and ignores what only training needs."""

    audit: Part[parts.AuditSettings]


class VerifyConfig(Config):
    sampling: Part[parts.CritiqueSamplingSettings]
    reading: Part[ReadingSettings]
    sampler: Part[SamplerSettings]
    solutions: Part[VerifySettings]
