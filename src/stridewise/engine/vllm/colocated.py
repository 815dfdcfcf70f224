"""Share a device between the learners and vLLM, which sleeps while they update and then takes their new weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from stridewise.core.protocols import Scorer
from stridewise.core.rollouts import Group
from stridewise.core.samples import Request, Sample
from stridewise.engine.learner.correction import TruncatedIS
from stridewise.engine.model.model import Model, chosen_device, chosen_dtype
from stridewise.engine.model.source import ModelSource
from stridewise.engine.settings import ModelSettings, cache_bytes
from stridewise.engine.vllm.arguments import checked_arguments
from stridewise.engine.vllm.checks import follows_adapter, logprob_gap, test_group
from stridewise.engine.vllm.engine import Engine
from stridewise.engine.vllm.memory import vllm_share
from stridewise.engine.vllm.weight_sync import adapter_tensors
from stridewise.utils import console
from stridewise.utils.errors import InputError

_INCIDENTAL = {
    "_name_or_path",
    "transformers_version",
    "dtype",
    "use_cache",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
}


def same_architecture(one: ModelSource, other: ModelSource) -> bool:
    """Return whether one engine can hold either model's weights."""
    first = one.config.to_dict()
    second = other.config.to_dict()
    return all(first.get(key) == second.get(key) for key in {*first, *second} - _INCIDENTAL)


class Colocated:
    """The engine that all models share, since vLLM can put only one to sleep in a process. It starts on first use."""

    def __init__(self, settings: ModelSettings, sources: Sequence[ModelSource], lora: int, trains: bool) -> None:
        self._settings = settings
        self._user_options = checked_arguments(settings.vllm_args)
        self._source = sources[0]
        self._lora = lora
        self._trains = trains
        self._trains_all_weights = trains and not lora
        several_weights = any(source.base or source is not sources[0] for source in sources)
        self.from_memory = self._trains_all_weights or several_weights
        """Whether all weights come from the models in this process. Otherwise vLLM reads them from disk, once."""
        self.models: list[Model] = []
        self.beside_builtin = False
        """Whether a built-in sampler needs room for its KV cache too."""
        self._engine: Engine | None = None
        self._asleep = False
        self._user: LocalService | None = None
        """The service whose present weights and adapter the engine has."""
        self._base: object = None if self.from_memory else sources[0]
        """The source whose frozen weights the engine has, or the service whose trained ones it has."""

    def engine_for(self, user: "LocalService") -> Engine:
        """Return the engine, awake and with the weights of `user`'s model."""
        if self._engine is None:
            self._engine = self._start()
        engine = self._engine
        if self._asleep:
            engine.wake("weights")
        if self._user is not user:
            self._switch_to(user, engine)
        if self._asleep:
            engine.wake("kv_cache")
            self._asleep = False
        return engine

    def changed(self, user: "LocalService") -> None:
        """The engine takes the new weights when it next samples for that model."""
        if self._user is user:
            self._user = None
        if self._base is user:
            self._base = None

    def sleep(self) -> None:
        if not self._engine or self._asleep:
            return
        self._engine.sleep(keep_weights=not self._trains_all_weights)
        self._asleep = True
        self._user = None
        if self._trains_all_weights:
            self._base = None

    def close(self) -> None:
        if self._engine:
            self._engine.close()
        self._engine = None
        self.models = []

    def _switch_to(self, user: "LocalService", engine: Engine) -> None:
        model = user.model
        base = user if self._trains_all_weights else user.source
        if model and self._base is not base:
            engine.load_weights(_base_tensors(model))
        if model and model.adapter:
            engine.load_adapter(adapter_tensors(model.trainable()), model.adapter.active_peft_config)
        else:
            engine.disable_adapter()
        engine.clear_caches()
        self._user = user
        self._base = base

    def _start(self) -> Engine:
        console.note("Starting vLLM.")
        settings = self._settings
        device = chosen_device(settings.device)
        options: dict[str, Any] = {}
        if settings.cache_gb or device.type != "cuda":
            options["kv_cache_memory_bytes"] = cache_bytes(settings.cache_gb, None)
        if device.type == "cuda":
            options |= {"gpu_memory_utilization": self._share(device), "enable_sleep_mode": self._trains}
        memory_bytes = options.get("kv_cache_memory_bytes")
        if memory_bytes is None:
            memory_bytes = options["gpu_memory_utilization"] * torch.cuda.mem_get_info(device)[1]
        options |= self._user_options
        dtype = chosen_dtype(settings.dtype, device, self._source.config.get_text_config())
        return Engine(self._source, device, dtype, self._lora, self.from_memory, memory_bytes, options)

    def _share(self, device: torch.device) -> float:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        moments = 2 * sum(weight.nbytes for model in self.models for weight in model.trainable().values())
        held = total - free + moments + self.beside_builtin * cache_bytes(self._settings.cache_gb, total)
        if not (share := vllm_share(total, held)):
            raise InputError(
                f"{held / 2**30:.1f} of the GPU's {total / 2**30:.1f} GiB are taken, which leaves no room for vLLM. "
                "Train with --lora, or a smaller model."
            )
        return share


class LocalService:
    """The sampler of one model on the shared engine, which also tells the engine when that model has changed."""

    serves_guides = True

    def __init__(self, shared: Colocated, source: ModelSource, correction: TruncatedIS) -> None:
        self._shared = shared
        self._max_gap = correction.max_gap
        self.source = source
        self.sampler = self
        self.context = source.tokenizer.context
        self.model: Model | None = None

    @property
    def needs_model(self) -> bool:
        return self._shared.from_memory

    def release(self) -> None:
        self._shared.sleep()

    def sample(self, requests: Sequence[Request]) -> list[list[Sample]]:
        return self._shared.engine_for(self).sample(requests) if requests else []

    def publisher(self, model: Model) -> "LocalService":
        self.model = model
        self._shared.models.append(model)
        return self

    def publish(self, model: Model | None = None) -> None:
        self._shared.changed(self)

    def check_against(self, scorer: Scorer, publish: Callable[[], None], temperature: float) -> None:
        """Show, before any work, that vLLM computes what the model does."""

        def groups() -> list[Group]:
            return [test_group(self.source, lambda request: self.sample([request])[0], 1.0)]

        assert self.model
        first = groups()
        gap = logprob_gap(scorer, first)
        if gap > self._max_gap:
            raise InputError(
                f"vLLM's log-probs for {self.source.name} differ from transformers' by {gap:.2f} a token. "
                "Use --sampler builtin."
            )
        if self.model.adapter and not all(follows_adapter(self.model, scorer, self.publish, groups, first)):
            raise InputError(
                f"vLLM does not apply an adapter on {self.source.name} as PEFT does. "
                "Choose other lora_targets, or use --sampler builtin."
            )
        self.publish()


def _base_tensors(model: Model) -> dict[str, Tensor]:
    """Return the weights without any adapter, as a checkpoint's files would have them."""
    tensors = model.module.state_dict()
    tensors = {name.replace(".base_layer.", "."): tensor for name, tensor in tensors.items() if ".lora_" not in name}
    return revert_weight_conversion(model.module, tensors)
