"""The keyword arguments of the Python calls. They are the command line's flags, and `settings` is its `--set`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from stridewise.utils.paths import PathLike


class TaskOptions(TypedDict, total=False):
    model: PathLike
    max_new_tokens: int
    temperature: float
    seed: int
    system_prompt: str
    prompt_template: str
    chat_template: PathLike
    stop: str | Sequence[str]
    columns: str | Sequence[str]
    encoding: str
    benchmark: str
    question_column: str
    answer_column: str
    grader: str
    strict: bool
    reward: str | Sequence[str]
    patterns: PathLike | Sequence[PathLike]


class EvalOptions(TaskOptions, total=False):
    data: PathLike | Sequence[PathLike]
    samples: int
    verifier: PathLike
    retries: int
    limit: int


class RunOptions(TaskOptions, total=False):
    data: PathLike
    eval_data: PathLike
    steps: int
    prompts: int
    lr: float
    lora: int
    save_every: int


class SftOptions(RunOptions, total=False):
    teach: str


class TrainOptions(RunOptions, total=False):
    verifier: PathLike
    method: str
    group_size: int
    keep_uniform: bool
    sampler: str | Sequence[str]


class AuditOptions(TaskOptions, total=False):
    data: PathLike
    limit: int
    continuations: int
    prompts: int
    group_size: int


class VerifyOptions(TypedDict, total=False):
    model: PathLike
    data: PathLike
    limit: int
    max_new_tokens: int
    temperature: float
    seed: int


MoreSettings = Mapping[str, Any] | None
