"""Run vLLM in this process. Every call into vLLM is in this module or in `processors`.

vLLM seeds the global random generators of Python, NumPy and torch when it starts.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stridewise.core.arrays import Tokens, as_tokens
from stridewise.core.guidance import GuideState
from stridewise.core.samples import Request, Sample
from stridewise.engine.model.source import ModelSource
from stridewise.engine.sampler.generation import Generation, has_stopped, sample_with
from stridewise.engine.vllm import processors
from stridewise.engine.vllm.draws import Draws, EngineRequest
from stridewise.engine.vllm.installed import prepare_import
from stridewise.engine.vllm.memory import MOST_SEQUENCES, recurrent_sequences
from stridewise.engine.vllm.sampler import with_placeholders
from stridewise.utils.errors import InputError, RunError, brief
from stridewise.utils.images import upright

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""vLLM reserves room for an adapter of one of these ranks."""
_ADAPTER = 1


def knows(config: Any) -> bool:
    """Return whether vLLM has the model's architecture."""
    prepare_import()
    from vllm import ModelRegistry

    return bool(set(config.architectures or ()) & set(ModelRegistry.get_supported_archs()))


class Engine:
    """vLLM's engine, which holds one model's weights and one adapter at a time."""

    def __init__(
        self,
        source: ModelSource,
        device: torch.device,
        dtype: torch.dtype,
        lora: int,
        empty: bool,
        memory_bytes: float,
        options: Mapping[str, Any],
    ) -> None:
        """An `empty` engine reads no weights from disk. `options` are further arguments for vLLM, which grant it
        about `memory_bytes`.
        """
        self._source = source
        self._device = device
        self._dtype = dtype
        self._has_adapter = False
        self._makes_process_group = not torch.distributed.is_initialized()
        while source.base:
            source = source.base
        arguments = {
            "model": source.name,
            "revision": source.commit,
            "dtype": dtype,
            "load_format": "dummy" if empty else "auto",
            "max_model_len": -1,  # the model's context, or as much of it as the KV cache holds
            "enable_prefix_caching": True,
            "generation_config": "vllm",
            "distributed_executor_backend": "uni",
            "enforce_eager": device.type == "cpu",
            **options,
        }
        if lora:
            arguments |= {"enable_lora": True, "max_lora_rank": next((r for r in LORA_RANKS if r >= lora), lora)}
        if empty and device.type == "cpu":  # On a CPU, vLLM packs a tied head once and never reloads it.
            arguments["hf_overrides"] = {"tie_word_embeddings": False}
        if source.image_processor:
            arguments["mm_processor_kwargs"] = json.loads(source.image_processor.processor_settings())
        elif source.has_tower:
            arguments["language_model_only"] = True
        prepare_import()
        threads = torch.get_num_threads()
        try:
            self._engine = _started(arguments, device, memory_bytes)
        except Exception as error:
            self._clean_up()
            raise InputError(
                f"vLLM cannot start with {source.name}: {brief(error).rstrip('.')}. "
                "Fix that, if need be through vllm_args, or use --sampler builtin."
            ) from error
        finally:
            torch.set_num_threads(threads)  # vLLM leaves the whole process with one.

    def close(self) -> None:
        self._engine.engine_core.shutdown()
        del self._engine
        self._clean_up()

    def sleep(self, keep_weights: bool) -> None:
        """Free the KV cache and the weights. Weights that are kept wait in the host's memory."""
        self._engine.sleep(1 if keep_weights else 2)

    def wake(self, part: str) -> None:
        """`part` is `weights` or `kv_cache`."""
        self._engine.wake_up([part])

    def load_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """The tensors have the names and shapes of a checkpoint's files. Each is cast as vLLM takes it."""
        [in_float32] = self._engine.apply_model(_float32_weights)

        def cast(name: str, tensor: Tensor) -> Tensor:
            stays = not tensor.is_floating_point() or _ending(name) in in_float32
            return tensor if stays else tensor.to(self._dtype)

        weights = ((name, cast(name, tensor)) for name, tensor in tensors.items())
        self._engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})

    def load_adapter(self, tensors: Mapping[str, Tensor], config: Any) -> None:
        """vLLM's own call reads an adapter from disk, so its manager is given this one directly."""
        from vllm.lora.lora_model import LoRAModel
        from vllm.lora.peft_helper import PEFTHelper

        def load(model: Any) -> None:
            mapper = getattr(model, "hf_to_vllm_mapper", None)
            adapter = LoRAModel.from_lora_tensors(
                _ADAPTER,
                {name: tensor.detach().clone() for name, tensor in tensors.items()},  # vLLM scales them in place.
                PEFTHelper(r=config.r, lora_alpha=config.lora_alpha, target_modules=list(config.target_modules)),
                device="cpu",
                dtype=self._engine.vllm_config.lora_config.lora_dtype,
                weights_mapper=mapper and mapper.get_rename_mapper(),
            )
            model.lora_manager.add_adapter(adapter)
            model.lora_manager.activate_adapter(_ADAPTER)

        self._engine.remove_lora(_ADAPTER)
        self._engine.apply_model(load)
        self._has_adapter = True

    def disable_adapter(self) -> None:
        """Sample from the base weights until the next adapter is loaded."""
        self._has_adapter = False

    def clear_caches(self) -> None:
        if not self._engine.reset_prefix_cache(reset_running_requests=True):
            raise RunError("vLLM could not clear its prefix cache. Use --sampler builtin.")
        self._engine.reset_encoder_cache()

    def sample(self, requests: Sequence[Request]) -> list[list[Sample]]:
        return sample_with(self._generate, requests, self._device)

    def _generate(self, generations: Sequence[Generation], guide: GuideState | None) -> None:
        draws = Draws(generations, guide, self._device)
        responses = [as_tokens([])] * len(generations)
        try:
            for engine_request in draws.requests:
                self._add(engine_request)
            while self._engine.has_unfinished_requests():
                for output in self._engine.step():
                    member = int(output.request_id)
                    responses[member] = self._take_output(output, generations[member].request, responses[member])
        finally:
            self._engine.abort_request([str(generation.member) for generation in generations])
        draws.finish(responses)

    def _take_output(self, output: Any, request: Request, so_far: Tokens) -> Tokens:
        """Return the response with the output's tokens, and end it if it has stopped by a rule that vLLM lacks."""
        if request.images and output.prompt_token_ids != request.prompt.tolist():
            raise RunError("vLLM makes other tokens of an image than the learner. Use --sampler builtin.")
        tokens = np.append(so_far, as_tokens(output.outputs[0].token_ids))
        if not output.finished and len(tokens) and has_stopped(request, tokens):
            self._engine.abort_request([output.request_id])
        return tokens

    def _add(self, engine_request: EngineRequest) -> None:
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest
        from vllm.sampling_params import RequestOutputKind

        request = engine_request.generation.request
        context = self._engine.model_config.max_model_len
        needed = min(len(request.prompt) + request.max_new_tokens, self._source.tokenizer.context)
        if needed > context:
            raise RunError(
                f"vLLM's KV cache holds {context:,} tokens, and a prompt with its response needs {needed:,}. "
                "Lower --max-new-tokens, raise cache_gb if it is set, or train with --lora."
            )
        params = SamplingParams(
            temperature=0.0,
            max_tokens=request.max_new_tokens,
            stop_token_ids=sorted(request.stop_ids),
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA if request.until else RequestOutputKind.FINAL_ONLY,
            extra_args={processors.KEY: engine_request},
            skip_clone=True,  # The processor needs this very object.
        )
        prompt: dict[str, Any] = {"prompt_token_ids": with_placeholders(request, self._source)}
        if request.images:
            prompt["multi_modal_data"] = {"image": [upright(image) for image in request.images]}
        adapter = LoRARequest("stridewise", _ADAPTER, "in memory") if self._has_adapter else None
        [rendered] = self._engine.renderer.render_cmpl([prompt])
        self._engine.add_request(str(engine_request.generation.member), rendered, params, lora_request=adapter)

    def _clean_up(self) -> None:
        """vLLM has made a process group, unless the caller had one."""
        if self._makes_process_group and torch.distributed.is_initialized():
            from vllm.distributed.parallel_state import cleanup_dist_env_and_memory

            cleanup_dist_env_and_memory()


def _float32_weights(model: Any) -> set[str]:
    """Return the endings of the weights that vLLM keeps in float32, such as a recurrent layer's rates of decay."""
    return {_ending(name) for name, weight in model.named_parameters() if weight.dtype == torch.float32}


def _ending(name: str) -> str:
    """Return a weight's name within its layer. What comes before that may differ between vLLM and a checkpoint."""
    return ".".join(name.split(".")[-2:])


def _started(arguments: Mapping[str, Any], device: torch.device, memory_bytes: float) -> Any:
    from vllm import EngineArgs, LLMEngine
    from vllm.usage.usage_lib import UsageContext

    def config_with(sequences: int, **required: Any) -> Any:
        keywords = {"max_num_seqs": sequences, **arguments, **required}
        return EngineArgs(**keywords).create_engine_config(UsageContext.LLM_CLASS)

    sequences = MOST_SEQUENCES
    config = config_with(sequences)
    if config.model_config.is_hybrid or config.model_config.is_attention_free:
        sequences = recurrent_sequences(memory_bytes)
        config = config_with(sequences)
    processor = processors.for_runner_v2
    if not getattr(config, "use_v2_model_runner", True):  # Later versions have no other.
        config = config_with(sequences, enable_chunked_prefill=False)
        processor = processors.for_runner_v1
    config.model_config.logits_processors = [processor()]
    config.device_config.device = device  # vLLM has no argument for a GPU other than the first.
    return LLMEngine.from_vllm_config(config, UsageContext.LLM_CLASS, disable_log_stats=True)
