"""Choose the fastest memory settings with which a run fits a machine, or find the changes with which it would.

A plan assumes that every response reaches the length limit, and does not count images. On a CPU or MPS it only lowers
the settings, and stops no run.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from stridewise.config.configs import RunConfig, TrainConfig
from stridewise.config.places import objects_of, with_values
from stridewise.core.protocols import POLICY
from stridewise.engine.memory.machine import GIB, Machine
from stridewise.engine.model.quantization import refuse_untrainable
from stridewise.engine.settings import BUILTIN, VLLM, cache_bytes
from stridewise.jobs.planning.estimate import SERVERS, Estimate
from stridewise.jobs.planning.estimator import Estimator
from stridewise.jobs.planning.report import MemoryFix, MemoryPlan
from stridewise.jobs.planning.workload import Workload
from stridewise.jobs.samplers import QUANTIZED, SamplerChoice, refuse_vllm_if_quantized, vllm_obstacle
from stridewise.runs.manifest import Manifest

Changes = dict[str, Any]
"""Values of settings, by their flat names."""

PLANNED = ("gradient_checkpointing", "micro_batch_tokens", "cache_gb", "sampler", "keep_graphs")
"""The settings that a plan chooses where they are unset. They change a run's results only by rounding."""
FILLED = 0.95
"""The share of the memory that a plan fills, unless the run cannot do with less."""
PASS_TOKENS = 256
"""The fixed cost of one pass of the learner, as the number of tokens that cost as much."""
LORA_RANK = 16
"""The rank that a fix suggests."""


@dataclass(frozen=True)
class PlannedRun:
    memory: MemoryPlan
    changes: Changes
    """The chosen values that the run must be given, since the engine would not take them by default."""


class Planner:
    def __init__(
        self,
        config: RunConfig,
        machine: Machine,
        workload: Workload,
        model_configs: Mapping[str, Any] | None = None,
        previous: Manifest | None = None,
    ) -> None:
        """`model_configs` has the models' configs, if they were read. `previous` is a resumed run's manifest."""
        self._config = config
        self._machine = machine
        self._estimator = Estimator(config, machine, workload, model_configs)
        self._previous = previous

    def plan(self) -> PlannedRun:
        """Return the plan of the run as it is set, with fixes if it does not fit."""
        config = self._config
        quantized = self._estimator.is_quantized(config)
        refuse_untrainable(quantized, config.learner, self._machine.ranks)
        if isinstance(config, TrainConfig):
            refuse_vllm_if_quantized(SamplerChoice.of(config), quantized)
        planned = self._choose(config, self._machine.ranks)
        if planned.memory.fits:
            return planned
        return replace(planned, memory=replace(planned.memory, fixes=tuple(self._fixes())))

    def _choose(self, config: RunConfig, ranks: int) -> PlannedRun:
        """Take vLLM unless it decodes fewer than half the rows of the built-in sampler, which is about half as fast."""
        planned = self._with_sampler(config, ranks, {})
        if not isinstance(config, TrainConfig) or config.sampler.sampler:
            return planned
        obstacle = self._vllm_obstacle(config, ranks)
        if not obstacle:
            with_vllm = self._with_sampler(config, ranks, {"sampler": (VLLM,)})
            has_room = with_vllm.memory.fits and 2 * (with_vllm.memory.rows or 0) >= (planned.memory.rows or 0)
            if has_room or not self._machine.card:
                return with_vllm
            obstacle = "there is too little room for vLLM's copy of the weights and its cache"
        return replace(planned, memory=replace(planned.memory, fallback=obstacle if self._machine.card else None))

    def _vllm_obstacle(self, config: TrainConfig, ranks: int) -> str | None:
        if self._estimator.is_quantized(config):
            return QUANTIZED
        model_config = self._estimator.model_configs[POLICY]
        choice = SamplerChoice.of(config)
        return vllm_obstacle(choice, model_config, self._machine.device, self._estimator.dtype, ranks, self._previous)

    def _with_sampler(self, config: RunConfig, ranks: int, sampler: Changes) -> PlannedRun:
        """The update and the sampling take turns in the same memory, so their settings are chosen apart."""
        unset = [name for name, value in objects_of(config).items() if name in PLANNED and value is None]
        changes = sampler | self._for_update(with_values(config, sampler), ranks)
        changes |= self._for_sampling(with_values(config, changes), ranks)
        changes |= self._for_graphs(with_values(config, changes), ranks)

        estimate = self._estimator.estimate(with_values(config, changes), ranks)
        plan = estimate.plan()
        values: Changes = {
            "gradient_checkpointing": bool(estimate.learner.gradient_checkpointing),
            "micro_batch_tokens": estimate.micro_batch_tokens,
            "sampler": plan.sampler,
        }
        if "keep_graphs" in changes:
            values["keep_graphs"] = True
        if plan.sampler == VLLM:
            values["cache_gb"] = _tenths(plan.sampling.get("KV cache", 0.0)) or 0.1
        elif estimate.has_builtin_sampler:
            values["cache_gb"] = estimate.cache_gb or _tenths(cache_bytes(None, self._machine.card) / GIB)
        return PlannedRun(replace(plan, chosen={name: values[name] for name in unset if name in values}), changes)

    def _for_update(self, config: RunConfig, ranks: int) -> Changes:
        """Return the fastest choice that fits, or else the fastest of those that take the least memory."""
        tried = []
        for changes in self._update_choices(config, self._estimator.estimate(config, ranks)):
            plan = self._estimator.estimate(with_values(config, changes), ranks).plan()
            if plan.update_gb <= FILLED * plan.device_gb:
                return changes
            tried.append((plan.update_gb, changes))
        return min(tried, key=lambda pair: pair[0])[1]

    def _update_choices(self, config: RunConfig, estimate: Estimate) -> list[Changes]:
        """List the choices of checkpointing and micro-batch, the fastest first. Each pass computes its prompt again."""
        learner = config.learner
        prompt = estimate.models[POLICY].batch.prompt
        usual_room = max(estimate.micro_batch_tokens - prompt, 1)
        sizes: list[Changes] = [{}]
        if not learner.micro_batch_tokens:
            sizes += [{"micro_batch_tokens": prompt + usual_room // 2**times} for times in range(1, 5)]
        switches: list[Changes] = [{}]
        if learner.gradient_checkpointing is None and estimate.can_checkpoint:
            switches.append({"gradient_checkpointing": True})

        def cost(changes: Changes) -> float:
            room = changes.get("micro_batch_tokens", prompt + usual_room) - prompt
            passes = (2 if learner.lora else 3) + ("gradient_checkpointing" in changes)
            return passes * (PASS_TOKENS + prompt + room) / room

        return sorted((switch | size for switch in switches for size in sizes), key=cost)

    def _for_sampling(self, config: RunConfig, ranks: int) -> Changes:
        """Return the built-in sampler's largest KV cache that fits. Only on a GPU may it exceed the usual size."""
        estimate = self._estimator.estimate(config, ranks)
        if config.model.cache_gb or not estimate.has_builtin_sampler:
            return {}
        card = self._machine.card
        keeps_pool = config.learner.keep_graphs and estimate.can_keep_graphs
        growing = replace(estimate, learner=config.learner.model_copy(update={"keep_graphs": False}))

        def sampling_with(cache_gb: float) -> MemoryPlan:
            """Plan for a pool that holds no more than the step needs."""
            return replace(growing, cache_gb=cache_gb).plan()

        def fits(tenths: int) -> bool:
            plan = replace(estimate, cache_gb=tenths / 10).plan()
            # Later turns and probes may fill what the step's first responses leave of the cache.
            unused = max(tenths / 10 - plan.sampling.get("KV cache", 0.0), 0.0) if card else 0.0
            peak_gb = plan.peak_gb if keeps_pool else plan.sampling_gb + unused
            return peak_gb <= FILLED * plan.device_gb

        usual = cache_bytes(None, card) / GIB
        if not card and fits(round(10 * usual)):
            return {}
        wanted = sampling_with(card / GIB).sampling.get("KV cache", 0.0) if card else 0.0
        low = math.ceil(10 * sampling_with(1 / GIB).sampling.get("KV cache", 0.1))  # It holds one response.
        high = math.ceil(10 * max(usual, wanted))
        while low < high:
            middle = (low + high + 1) // 2
            if fits(middle):
                low = middle
            else:
                high = middle - 1
        return {"cache_gb": low / 10}

    def _for_graphs(self, config: RunConfig, ranks: int) -> Changes:
        """Keep the graphs only in room that is left over, since the other choices save far more time than they do."""
        if config.learner.keep_graphs is not None or not isinstance(config, TrainConfig):
            return {}
        keeping = {"keep_graphs": True}
        estimate = self._estimator.estimate(with_values(config, keeping), ranks)
        if not estimate.can_keep_graphs:
            return {}
        plan = estimate.plan()
        return keeping if plan.sampler == BUILTIN and plan.peak_gb <= FILLED * plan.device_gb else {}

    def _fixes(self) -> Iterator[MemoryFix]:
        """Prefer settings that leave the result as it is. Failing that, give the least change of each other kind."""
        config = self._config
        ranks = self._machine.ranks
        if fix := self._fix({}, ranks):
            yield fix
            return
        lighter = self._lighter_training()
        fixes = [fix for changes in lighter if (fix := self._fix(changes, ranks))]
        yield from fixes

        halved_limits = (config.sampling.max_new_tokens // 2**times for times in range(1, 8))
        shorter = [{"max_new_tokens": limit} for limit in halved_limits if limit >= 256]
        bases = [{}] if fixes else [{}, *lighter]
        yield from _first(self._fix(base | limit, ranks) for base in bases for limit in shorter)

        can_shard = config.learner.optimizer == "adamw" and not self._estimator.is_quantized(config)
        if self._machine.card and can_shard:
            spread = {} if config.learner.is_sharded(2) else {"shard": True}
            yield from _first(self._fix(spread, count) for count in (2, 4, 8, 16, 32, 64) if count > ranks)

    def _lighter_training(self) -> list[Changes]:
        """List the ways to hold less for the weights. A plan only suggests these, since they change the result."""
        config = self._config
        learner = config.learner
        whole = {"shard": False} if learner.shard else {}
        adapter = {} if learner.lora else {"lora": LORA_RANK}
        ways: list[Changes] = []
        if not learner.lora and learner.optimizer == "adamw":
            ways.append({"optimizer": "adamw-8bit"} | whole)
        if adapter:
            ways.append(adapter)
        if not self._estimator.is_quantized(config):
            ways.append(adapter | {"quantize": "nf4"} | whole)
        return ways

    def _fix(self, changes: Changes, ranks: int) -> MemoryFix | None:
        """Return the changes if they fit, with new values for the user's memory settings if those are in the way."""
        config = with_values(self._config, changes)
        values = objects_of(config)
        set_by_user = [name for name in PLANNED if values.get(name) is not None]
        if values.get("sampler") != (VLLM,) and "sampler" in set_by_user:
            set_by_user.remove("sampler")
        elif "sampler" in set_by_user and (ranks > 1 or config.model.quantize):
            return self._fix(changes | {"sampler": (BUILTIN,)}, ranks)
        if config.model.quantize and self._estimator.estimate(config, ranks).plan().sampler == SERVERS:
            return None

        for freed in ([], *([name] for name in set_by_user), set_by_user):
            plan = self._choose(with_values(config, dict.fromkeys(freed)), ranks).memory
            if plan.fits:
                chosen = {name: value for name, value in plan.chosen.items() if name in freed}
                if "sampler" in chosen:
                    chosen["sampler"] = (chosen["sampler"],)
                if "keep_graphs" in freed and values["keep_graphs"]:
                    chosen.setdefault("keep_graphs", False)
                differing = {name: value for name, value in chosen.items() if value != values[name]}
                return MemoryFix(changes | differing, ranks, plan.peak_gb, plan.rows)
        return None


def _tenths(number: float) -> float:
    return math.floor(10 * number) / 10


def _first(fixes: Iterable[MemoryFix | None]) -> Iterator[MemoryFix]:
    return islice(filter(None, fixes), 1)
