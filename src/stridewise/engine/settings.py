"""The engine's settings. They need no torch, so that a recipe is checked before a model loads."""

import datetime
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from stridewise.core.settings import ONE_OR_MANY, Hashed, Role, Settings, StepSettings
from stridewise.utils.secrets import redacted
from stridewise.utils.text import with_newlines

ALL_LINEAR, PEFT_DEFAULT = "all-linear", "peft-default"
VLLM, BUILTIN = "vllm", "builtin"
"""The names of the samplers that need no server."""
MAX_GAP = 0.15
GAP_CAP = 2.0
_Beta = Annotated[float, Field(ge=0, lt=1)]


def _split(value: Any) -> Any:
    """One text may hold several values, with commas between them."""
    return value.strip("[]()").replace(",", " ").split() if isinstance(value, str) else value


def is_jinja(text: str) -> bool:
    """Return whether text is a template itself, and so not the name of its file."""
    return bool(re.search(r"\{[{%]", text))


class ModelSettings(Settings):
    model: Annotated[str, Role.PATH, Hashed("model_revision")] = Field(min_length=1)
    """The model: a Hugging Face id, a folder for `from_pretrained`, a checkpoint or a PEFT adapter."""
    revision: str | None = None
    """The branch, tag or commit of a model from the hub. The default is its main branch."""
    chat_template: Annotated[str, Role.PATH, Hashed("chat_template_hash")] = Field("auto", min_length=1)
    """The chat template: Jinja text or its file, `auto` (the default) for the model's own, or `none` for plain text."""
    stop: Annotated[tuple[str, ...], ONE_OR_MANY] = ()
    """Strings that end the policy's response with the token that completes one. It then counts as not cut off."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the chat template, as in `chat_template_kwargs.enable_thinking = false`."""
    template_date: datetime.date | None = None
    """The day that a chat template reads as today. The default is the day on which the work began."""
    device: Annotated[str, Role.FREE] = Field("auto", pattern=r"^(auto|cpu|mps|cuda|[a-z]+:\d+)$")
    """The device: `cpu`, `cuda`, `cuda:N`, `mps`, or `auto` (the default) for the first of CUDA, MPS and the CPU."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The matmuls' dtype: `bfloat16`, `float16`, `float32`, or `auto` (the default). Trained weights are float32."""
    quantize: Literal["nf4"] | None = None
    """With `nf4`, the frozen weights are held in 4 bits. Training then needs `lora`. The default is none."""
    cache_gb: Annotated[float | None, Role.FREE] = Field(None, gt=0)
    """The size of the sampler's KV cache in GiB. A run plans it; elsewhere it is 2, or a quarter of a GPU."""
    vllm_args: Annotated[dict[str, Any], Role.FREE] = Field(default_factory=dict)
    """Further arguments for vLLM's engine in this process, as in `vllm_args.enforce_eager = true`."""
    image_size: int | None = Field(None, ge=1)
    """The longest side, in pixels, with which SmolVLM tiles an image. Qwen2.5-VL takes at most its square."""

    @field_validator("device", mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        """A script may give a `torch.device`."""
        return str(value) if type(value).__module__ == "torch" else value

    @field_validator("stop")
    @classmethod
    def _not_empty(cls, texts: tuple[str, ...]) -> tuple[str, ...]:
        if not all(texts):
            raise ValueError("an empty string would end every response at once")
        return tuple(map(with_newlines, texts))

    @field_validator("chat_template")
    @classmethod
    def _stored_whole(cls, template: str) -> str:
        """An export takes the template from the run's records, in which a secret is replaced."""
        if is_jinja(template) and redacted(template) != template:
            raise ValueError("this text holds what looks like a key, which is never stored. Give it as a file")
        return template

    @field_validator("model")
    @classmethod
    def _from_home(cls, model: str) -> str:
        return str(Path(model).expanduser()) if model.startswith("~/") else model


class LoraSettings(Settings):
    lora: int = Field(0, ge=0)
    """The rank of a LoRA adapter, or 0 (the default) to train all weights. In Python it may be a `LoraConfig`."""
    lora_alpha: float | None = Field(None, gt=0)
    """The scale of the adapter's output, times its rank. The default is twice the rank."""
    lora_targets: Annotated[tuple[str, ...], BeforeValidator(_split)] = Field((ALL_LINEAR,), min_length=1)
    """The adapted layers: names as in `q_proj,v_proj`, `peft-default`, or `all-linear` (the default, with experts)."""

    @field_validator("lora_targets")
    @classmethod
    def _as_a_set(cls, targets: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(targets)) > 1 and {ALL_LINEAR, PEFT_DEFAULT} & set(targets):
            raise ValueError(f"give {ALL_LINEAR} or {PEFT_DEFAULT} alone, or only names of layers")
        return tuple(sorted(set(targets)))

    @model_validator(mode="after")
    def _has_a_rank(self) -> Self:
        if not self.lora and (self.lora_alpha or self.lora_targets != (ALL_LINEAR,)):
            raise ValueError("lora_alpha and lora_targets describe an adapter. Give --lora RANK, or leave them out")
        return self


class PatienceSettings(Settings):
    patience_seconds: Annotated[float, Role.FREE] = Field(60.0, ge=1, le=86_400)
    """The seconds after which a rank or a server that gives no sign of life ends the run."""


class LearnerSettings(PatienceSettings, LoraSettings, StepSettings):
    lr: float = Field(1e-6, gt=0)
    """AdamW's learning rate at the end of the warm-up. With LoRA the default is ten times as large."""
    optimizer: Literal["adamw", "adamw-8bit"] = "adamw"
    """The optimizer: `adamw` (the default), or `adamw-8bit`, whose two moments take a quarter of the memory."""
    target_kl: float | None = Field(None, ge=1e-6)
    """The KL per token to which each step's update is rescaled; `lr` is then a first guess. The default is none."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The learning rate after the warm-up: `constant` (the default), or decaying toward 0 by `linear` or `cosine`."""
    warmup_steps: int = Field(0, ge=0)
    """The number of steps over which the learning rate rises linearly."""
    adam_betas: Annotated[tuple[_Beta, _Beta], BeforeValidator(_split)] = (0.9, 0.999)
    """The decay rates of AdamW's two moments."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float = Field(1.0, ge=0)
    """The norm to which the gradient is clipped; 0 never clips."""
    freeze_vision: bool = True
    """Whether a vision model's tower and its projection stay as they are, so that an image is encoded only once."""
    micro_batch_tokens: Annotated[int | None, Role.FREE] = Field(None, ge=1)
    """The tokens in one pass of the learner. The default is a prompt and 512 more, or 4,096 on CUDA, if that fits."""
    gradient_checkpointing: Annotated[bool | None, Role.FREE] = None
    """Whether each layer is recomputed in the backward pass, to save memory. The default does so only if needed."""
    keep_graphs: Annotated[bool | None, Role.FREE] = None
    """Whether the built-in sampler's CUDA graphs, cache and weights outlast an update. By default, if that fits."""
    keep_uniform: Annotated[bool, Role.FREE] = False
    """Whether responses with no advantage go through the learner too, which costs time and changes no gradient."""
    shard: Annotated[bool | None, Role.FREE] = None
    """Whether FSDP2 shards the weights over the ranks. The default shards unless `lora` or `adamw-8bit` is set."""

    @model_validator(mode="after")
    def _optimizer_takes_shards(self) -> Self:
        if self.shard and self.optimizer != "adamw":
            raise ValueError(f"{self.optimizer} cannot update sharded weights. Set shard=false, or optimizer=adamw")
        return self

    def is_sharded(self, ranks: int) -> bool:
        by_default = not self.lora and self.optimizer == "adamw"
        return ranks > 1 and (by_default if self.shard is None else self.shard)

    def micro_batch_on(self, device: str, prompt: int) -> int:
        """Each pass computes its prompts again, so the default leaves a long prompt room for several responses."""
        return self.micro_batch_tokens or prompt + (4096 if device == "cuda" else 512)


def _listed(value: Any) -> Any:
    """One string may hold several addresses, with commas between them."""
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, list | tuple) or not all(isinstance(part, str) for part in parts):
        return value
    names = (url for part in parts for url in part.replace(",", " ").split())
    return list(dict.fromkeys(name.lower() if name.lower() in (VLLM, BUILTIN) else name for name in names)) or None


class SamplerSettings(PatienceSettings):
    sampler: Annotated[tuple[str, ...] | None, BeforeValidator(_listed), Role.FREE] = None
    """The sampler: `vllm` in this process (the default on CUDA, if it fits), `builtin`, or servers' addresses."""
    requests: Annotated[int, Role.FREE] = Field(128, ge=1, le=900)
    """The number of requests that a rank has in flight to the servers. A group is one request."""
    max_gap: Annotated[float, Role.FREE] = Field(MAX_GAP, gt=0)
    """The largest mean gap between the sampler's log-probs and the learner's on fresh rollouts. More stops the run."""

    @field_validator("sampler")
    @classmethod
    def _one_kind(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if names and names[1:] and {VLLM, BUILTIN} & set(names):
            raise ValueError(f"give {VLLM} or {BUILTIN} alone, or only addresses")
        return names


class ServerSettings(SamplerSettings):
    sample_ahead: Annotated[bool, Role.FREE] = False
    """Whether the servers sample the next step while this one learns, so that its rollouts are one step old."""
    gap_cap: Annotated[float, Role.FREE] = Field(GAP_CAP, ge=1)
    """The cap on a token's importance weight, which is the learner's probability over the sampler's."""


def cache_bytes(cache_gb: float | None, device_bytes: int | None) -> int:
    """Return the size of the sampler's KV cache. `device_bytes` is a CUDA device's memory, and None elsewhere."""
    if cache_gb:
        return int(cache_gb * 2**30)
    return device_bytes // 4 if device_bytes else 2 * 2**30
