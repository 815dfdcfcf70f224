"""The keyword arguments of the Python calls. They are the command line's flags, and `settings` is its `--set`."""

from collections.abc import Callable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, TypedDict

from stridewise.methods.options import MethodOptions, RetryOptions, TeachingOptions
from stridewise.utils.paths import PathLike

if TYPE_CHECKING:
    from peft import LoraConfig

Data = PathLike | Sized | Callable[[], Any]
"""The name of a source, or a list of dicts, a Dataset or a DataFrame, or an environment's class."""
Function = str | Callable[..., Any]
Reward = Function | tuple[Function, float]


class TaskOptions(TypedDict, total=False):
    model: PathLike
    quantize: str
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
    reward: Reward | Sequence[Reward]
    tools: Function | Sequence[Function]
    environment_factory: Function | Mapping[str, Function]
    patterns: PathLike | Sequence[PathLike]


class AgentOptions(TypedDict, total=False):
    agent: Function


class EvalOptions(TaskOptions, AgentOptions, RetryOptions, total=False):
    data: Data
    samples: int
    limit: int
    sampler: str | Sequence[str]


class RunOptions(TaskOptions, total=False):
    data: Data
    eval_data: Data
    steps: int
    epochs: float
    prompts: int
    lr: float
    lr_schedule: str
    optimizer: str
    lora: "int | LoraConfig"
    save_every: int
    keep_best: bool


class SftOptions(RunOptions, TeachingOptions, total=False):
    pass


class TrainOptions(RunOptions, AgentOptions, MethodOptions, total=False):
    method: Function
    group_size: int
    curriculum: bool
    prefix_column: str
    keep_uniform: bool
    log_completions: int
    sampler: str | Sequence[str]


class AuditOptions(TaskOptions, AgentOptions, total=False):
    data: Data
    limit: int
    continuations: int
    lora: "int | LoraConfig"
    prompts: int
    group_size: int
    sampler: str | Sequence[str]


class VerifyOptions(TypedDict, total=False):
    model: PathLike
    data: Data
    limit: int
    max_new_tokens: int
    temperature: float
    seed: int
    sampler: str | Sequence[str]


MoreSettings = Mapping[str, Any] | None
