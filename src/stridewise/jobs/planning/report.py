"""A plan of a run's memory, as `check` reports it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

_POLICY_PARTS = ("weights", "gradients", "optimizer", "reference model")
_WORKING_PARTS = ("decoding copy", "KV cache", "CUDA graphs", "activations", "logits", "temporary buffers", "overhead")


def in_order(parts: Collection[str]) -> list[str]:
    """Sort the names of a plan's parts: the policy's, then the other models, then what a stage works with."""
    models = [name for name in parts if name not in (*_POLICY_PARTS, *_WORKING_PARTS)]
    return [name for name in (*_POLICY_PARTS, *models, *_WORKING_PARTS) if name in parts]


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    """Return the settings as they are given on the command line."""
    values = {name: ",".join(value) if isinstance(value, tuple) else value for name, value in settings.items()}
    return [f"--set {name}={str(value).lower()}" for name, value in values.items()]


@dataclass(frozen=True)
class MemoryFix:
    """Changes with which a plan fits."""

    settings: Mapping[str, Any]
    ranks: int
    peak_gb: float
    rows: int | None

    def flags(self) -> list[str]:
        return as_flags(self.settings)


@dataclass(frozen=True)
class MemoryPlan:
    """An estimate of one rank's memory in GiB, with every response at the length limit."""

    fits: bool
    device: str
    device_gb: float
    ranks: int
    sampler: str
    """`builtin`, `vllm` or `servers`."""
    tokens: int
    """The number of tokens in a prompt and its response."""
    rows: int | None
    """The number of a step's responses that decode at once. Servers decide that themselves."""
    sampling: Mapping[str, float]
    """The parts that are in memory while the sampler runs."""
    update: Mapping[str, float]
    """The parts that are in memory at the learner's peak."""
    sampling_gb: float
    update_gb: float
    host_gb: float
    """What the host needs to load or export the model. That counts in `peak_gb` unless the device is a GPU."""
    peak_gb: float
    fixes: tuple[MemoryFix, ...] = ()
    """Alternatives that fit, if the plan does not."""
    chosen: Mapping[str, Any] = field(default_factory=dict)
    """The values of `gradient_checkpointing`, `micro_batch_tokens`, `cache_gb` and `sampler`, where unset.

    `keep_graphs` is there too if the plan turns it on.
    """
    fallback: str | None = None
    """Why vLLM was not chosen on a GPU."""
    dtype: str = ""
    card: str | None = None
    """The card that stands for a GPU of which only the size was given."""
    step_seconds: float | None = None
    """A rough estimate of the policy's sampling and update on that card, from arithmetic alone."""
