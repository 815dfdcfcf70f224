"""Turn a run's settings into the models, batches and samplers whose memory an Estimate adds up."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stridewise.config.configs import RunConfig, TrainConfig
from stridewise.core.protocols import POLICY
from stridewise.engine.memory.batch import Batch
from stridewise.engine.memory.machine import Machine
from stridewise.engine.memory.parts import Footprint
from stridewise.engine.memory.shape import ModelShape, read_config, shape_of
from stridewise.engine.model.quantization import stored_in_4_bits
from stridewise.engine.settings import BUILTIN, VLLM, LearnerSettings
from stridewise.jobs.planning.estimate import SERVERS, Estimate, PlannedModel
from stridewise.jobs.planning.workload import Workload
from stridewise.jobs.samplers import SamplerChoice
from stridewise.methods.losses import build_loss
from stridewise.methods.spec import NamedModel, Needs


class Estimator:
    """A maker of estimates for one run under other settings, which reads each model's sizes only once."""

    def __init__(
        self, config: RunConfig, machine: Machine, workload: Workload, model_configs: Mapping[str, Any] | None
    ) -> None:
        self._machine = machine
        self._workload = workload
        self._needs = config.method.needs if isinstance(config, TrainConfig) else Needs()
        self.model_configs = model_configs or _read_configs(config, self._needs)
        self.dtype = machine.dtype(config.model.dtype, self.model_configs[POLICY])
        self._shapes: dict[tuple[int, int | None], ModelShape] = {}

    def is_quantized(self, config: RunConfig, model: str = POLICY) -> bool:
        model_config = self.model_configs[model]
        return stored_in_4_bits(model_config, model_config.name_or_path) or bool(config.model.quantize)

    def estimate(self, config: RunConfig, ranks: int) -> Estimate:
        machine = replace(self._machine, ranks=ranks)
        step = self._workload.step(config, ranks)
        needs_reference = False
        updates = 1
        if isinstance(config, TrainConfig):
            loss = build_loss(config.method.loss, config.sampling.max_new_tokens)
            needs_reference = loss.needs_reference
            updates = loss.updates

        models: dict[str, PlannedModel] = {}
        for name, model_config in self.model_configs.items():
            declared = self._needs.models.get(name)
            if declared and declared.server:  # Its weights are not loaded here.
                continue
            trains = declared is None or declared.trains
            learner = config.learner if trains else None
            shape = self._shape(name, learner)
            samplers = _samplers(config, name, shape.base == self._shape(POLICY, config.learner).base)
            footprint = Footprint(
                shape,
                learner,
                machine,
                self.dtype.itemsize,
                sharded=config.learner.is_sharded(ranks) and not samplers,
                quantized=self.is_quantized(config, name),
                varlen=shape.fast and machine.has_varlen(self.dtype, shape.head_size),
            )
            batch = _batch_of(declared, step, self._needs.quoted_tokens, config.sampling.max_new_tokens)
            same_start = name != POLICY and model_config is self.model_configs[POLICY]
            models[name] = PlannedModel(
                footprint,
                _within(batch, shape.context),
                samplers,
                trains=trains,
                needs_reference=needs_reference and trains,
                shares_base=same_start and bool(config.learner.lora),
            )

        held_out = self._workload.evaluation(config, models[POLICY].batch)
        return Estimate(
            models,
            machine,
            config.learner,
            config.model.cache_gb,
            self._needs.branching,
            held_out and _within(held_out, models[POLICY].footprint.shape.context),
            dtype=str(self.dtype).removeprefix("torch."),
            updates=updates,
        )

    def _shape(self, name: str, learner: LearnerSettings | None) -> ModelShape:
        model_config = self.model_configs[name]
        key = id(model_config), learner.lora if learner else None
        if key not in self._shapes:
            self._shapes[key] = shape_of(model_config, learner)
        return self._shapes[key]


def _read_configs(config: RunConfig, needs: Needs) -> dict[str, Any]:
    policy = read_config(config.model.model, config.model.revision)
    model_configs = {POLICY: policy}
    for name, model in needs.models.items():
        model_configs[name] = policy if model.begins_as(config.model.model) else read_config(str(model.source), None)
    return model_configs


def _batch_of(model: NamedModel | None, rollouts: Batch, quoted_tokens: int, max_new_tokens: int) -> Batch:
    """Return the batch of a named model, or for None the policy's. A model that only scores has the policy's."""
    if model and model.writing:
        prompt = rollouts.prompt + model.writing.quoted_tokens
        return replace(rollouts, prompt=prompt, response=model.writing.max_new_tokens or max_new_tokens)
    return replace(rollouts, prompt=rollouts.prompt + quoted_tokens)


def _within(batch: Batch, context: int | None) -> Batch:
    if not context:
        return batch
    prompt = min(batch.prompt, context - 1)
    return replace(batch, prompt=prompt, response=min(batch.response, context - prompt))


def _samplers(config: RunConfig, name: str, has_policy_shape: bool) -> tuple[str, ...]:
    """Return a model's samplers. The first takes its rollouts. `sft` samples only to evaluate."""
    if not isinstance(config, TrainConfig):
        return (BUILTIN,) if config.evaluation.eval_data else ()
    choice = SamplerChoice.of(config)
    is_policy = name == POLICY
    if name not in choice.sampled_models:
        return ()
    if name in choice.servers:
        return (BUILTIN,) if is_policy and choice.needs.local_logits else (SERVERS,)
    if choice.in_process and has_policy_shape:
        return (BUILTIN, VLLM) if is_policy and choice.needs.hidden_states else (VLLM,)
    return (BUILTIN,)
