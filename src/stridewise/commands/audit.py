"""`audit` measures whether a method puts credit where it belongs."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np

from stridewise.analysis.agreement import Estimate, correlations, estimate, overlap, step_means
from stridewise.analysis.truth import Truth, estimate_truth
from stridewise.commands.options import AuditOptions, Function, MoreSettings
from stridewise.config.configs import AuditConfig
from stridewise.config.resolve import read_assignment, recipe_values, resolve
from stridewise.core.arrays import Floats
from stridewise.core.problems import Problem
from stridewise.core.protocols import Actor
from stridewise.core.rollouts import Group, Rollout, rollouts_of
from stridewise.jobs.data import answer_probe_for, fitting_problems, gradable_problems, task_for
from stridewise.jobs.models import sources_for
from stridewise.jobs.samplers import actors_for, check_sampler, with_sampler
from stridewise.methods.losses import LossSettings, build_loss
from stridewise.methods.registry import AUDITED, EntropyControl, MethodSettings
from stridewise.methods.spec import NamedModel
from stridewise.tasks.graders.manager import RewardManager
from stridewise.trainer.context import RolloutContext, StepContext
from stridewise.trainer.data_order import Order
from stridewise.trainer.metrics import why_no_signal
from stridewise.trainer.plan import Phase, with_bonuses, with_credit
from stridewise.trainer.play import Sampling
from stridewise.trainer.reward_failures import RewardFailures
from stridewise.utils import console
from stridewise.utils.errors import InputError, RunError
from stridewise.utils.paths import PathLike

CONTROL = EntropyControl.name


@dataclass(frozen=True)
class Entropies:
    """A comparison of the entropies of tokens in right and in wrong responses."""

    right: float
    wrong: float
    token_overlap: float
    """1 if no threshold on a token's entropy distinguishes the two, and 0 if one does so perfectly."""
    response_overlap: float
    """The same for a response's mean entropy."""


@dataclass(frozen=True)
class Audit:
    """Agreement is a correlation over steps, inside responses. Intervals are 95%, over problems."""

    problems: int
    responses: int
    """Only responses with two steps or more count."""
    steps: int
    sampled_tokens: int
    ceiling: Estimate
    """The agreement of two independent estimates of the truth."""
    agreement: Mapping[str, Estimate]
    """The agreement with the mean of both estimates, for each method and for the control."""
    over_control: Mapping[str, Estimate]
    """Each method's agreement minus the control's."""
    entropy: Entropies | None


def audit(
    recipe: PathLike | None = None,
    *,
    methods: Sequence[Function] = AUDITED,
    method: Function | None = None,
    settings: MoreSettings = None,
    **options: Unpack[AuditOptions],
) -> Audit:
    """Compare each method's credit with the true advantage of each step, on the same rollouts of a model.

    A method may carry settings of its own, as in `"NAME,KEY=VALUE"`. A function is listed under its name.
    `method` names one, in place of `methods`.
    """
    values = recipe_values(recipe) if recipe else {}
    values.pop("out", None)
    config = resolve(AuditConfig, values, settings or {}, options, origin=recipe)
    check_sampler(config)
    arms = {
        name: resolve(AuditConfig, values, settings or {}, options, arm)
        for name, arm in _arms(method or methods).items()
    }
    for name, arm in arms.items():
        needs = resolve(MethodSettings, {"method": arm.method.method}).needs
        if needs.local_logits or needs.schedule:
            raise InputError(
                f"An audit compares credits on the same plain rollouts, and {name} needs its own. Leave it out."
            )
    models = _named_models(arms)
    with RewardManager(config.task.grading) as reward_manager, ExitStack() as stack:
        found = gradable_problems(
            config.batches.data, config.task, reward_manager, held_out=True, limit=config.audit.limit
        )

        from stridewise.engine.model.source import ModelSource

        source = ModelSource(config.model)
        source.tokenizer.template.refuse_unread_kwargs()
        sources = sources_for(source, config.model, models)
        env = stack.enter_context(task_for(config.task, source.tokenizer, reward_manager))
        problems = fitting_problems(found, config.task, config.sampling.max_new_tokens, env).problems
        probes = [answer_probe_for(arm, env, problems) for arm in arms.values()]
        phases = {name: arm.method.plan().phase(1) for name, arm in arms.items()}
        phases[CONTROL] = Phase(EntropyControl(), build_loss(LossSettings(), config.sampling.max_new_tokens))
        order = Order(problems, config.batches.prompts, config.seed)
        sampling = Sampling(
            config.sampling.group_size, config.sampling.max_new_tokens, config.sampling.temperature, keep=True
        )
        rollouts = RolloutContext(
            env,
            env.tokenizer,
            order,
            sampling,
            config.seed,
            answer_probe=next(filter(None, probes), None),
            steps=math.ceil(len(problems) / config.batches.prompts),
        )
        with actors_for(with_sampler(config, source), sources) as actors:
            return _audit(config, rollouts, actors, problems, phases)


def _named_models(arms: Mapping[str, AuditConfig]) -> dict[str, NamedModel]:
    """Return the models that any of the methods scores with. They are loaded once, so each name means one model."""
    models: dict[str, NamedModel] = {}
    for arm in arms.values():
        for name, model in arm.method.needs.models.items():
            if models.setdefault(name, model) != model:
                raise InputError(f"Two methods set models.{name} to different models. Give each a name of its own.")
    return models


def _arms(methods: Any) -> dict[str, Mapping[str, Any]]:
    """Return each method's settings by its name. Functions of one name are numbered."""
    arms: dict[str, Mapping[str, Any]] = {}
    for method in [methods] if isinstance(methods, str) or callable(methods) else methods:
        if isinstance(method, str):
            arms[method] = _arm(method)
        else:
            name = getattr(method, "__name__", type(method).__name__)
            arms[f"{name} {len(arms) + 1}" if name in arms else name] = {"method": method}
    return arms


def _arm(name: str) -> dict[str, Any]:
    method, *assignments = name.split(",")
    if not all("=" in assignment for assignment in assignments):
        raise InputError(
            f"'{name}' is not one method. Repeat --method, and give a method's own settings as NAME,KEY=VALUE."
        )
    return {"method": method, **dict(map(read_assignment, assignments))}


def _audit(
    config: AuditConfig,
    rollouts: RolloutContext,
    actors: Mapping[str, Actor],
    problems: Sequence[Problem],
    phases: Mapping[str, Phase],
) -> Audit:
    """Problems go in batches the size of a training step, since some credits look across a step."""
    seen: list[Group] = []
    truths: list[Truth | None] = []
    credits: dict[str, list[Floats]] = {name: [] for name in phases}
    sampled = 0
    failures = RewardFailures()
    common = replace(phases[CONTROL], bonuses=_common_bonuses(phases))
    with console.Progress("problem", len(problems), log_every=10) as progress:
        for step, start in enumerate(range(0, len(problems), config.batches.prompts), 1):
            context = StepContext(rollouts, actors, step)
            groups = context.roll_out(problems[start : start + config.batches.prompts], "rollout")
            failures.count([[r.verdict for r in group.rollouts] for group in groups], start)
            groups = context.with_entropies(groups)
            probed: dict[Any, list[Group]] = {}  # Methods that probe in the same way share their probes.
            for name, phase in phases.items():
                if (key := (phase.prober, phase.bonuses)) not in probed:
                    context.bonuses = phase.bonuses
                    rewarded = with_bonuses(groups, phase)
                    probed[key] = phase.prober.probe(rewarded, context)[0] if phase.prober else rewarded
                credited, _ = with_credit(probed[key], phase)
                credits[name] += [
                    r.advantage * (1 if r.weight is None else r.weight)
                    for r in rollouts_of(credited)
                    if r.advantage is not None
                ]
            context.bonuses = common.bonuses
            truths += estimate_truth(with_bonuses(groups, common), context, config.audit.continuations)
            seen += groups
            sampled += context.sampled_tokens
            progress.update(len(seen), f"{sampled:,} tokens sampled")
    return _summary(seen, truths, credits, sampled)


def _common_bonuses(phases: Mapping[str, Phase]) -> tuple[Callable[[Rollout], float], ...]:
    """All methods are held to one truth, so its reward includes only the bonuses that every one of them has."""
    each = [phase.bonuses for name, phase in phases.items() if name != CONTROL] or [()]
    return tuple(bonus for bonus in each[0] if all(bonus in bonuses for bonuses in each))


def _summary(
    groups: Sequence[Group], truths: Sequence[Truth | None], credits: Mapping[str, Sequence[Floats]], sampled: int
) -> Audit:
    known = {place: truth for place, truth in enumerate(truths) if truth}
    if not known:
        raise RunError("No response has two steps, so there is nothing to agree on. A step is a turn or a sentence.")
    if not any(truth.advantages.any() for truth in known.values()):
        raise RunError(f"Every continuation earned the same, so no step has an advantage. {why_no_signal(groups)}")
    owners = [number for number, group in enumerate(groups) for _ in group.rollouts]
    problems = [owners[place] for place in known]
    first, second = ([truth.advantages[half] for truth in known.values()] for half in (0, 1))
    both = [truth.advantages.mean(axis=0) for truth in known.values()]
    masks = [rollout.mask for rollout in rollouts_of(groups)]
    agreement = {
        name: correlations([step_means(values[p], masks[p], truth.cuts) for p, truth in known.items()], both, problems)
        for name, values in credits.items()
    }
    return Audit(
        problems=len(groups),
        responses=len(known),
        steps=sum(len(truth.cuts) for truth in known.values()),
        sampled_tokens=sampled,
        ceiling=estimate(correlations(first, second, problems)),
        agreement={name: estimate(values) for name, values in agreement.items()},
        over_control={
            name: estimate(values - agreement[CONTROL]) for name, values in agreement.items() if name != CONTROL
        },
        entropy=_entropies(groups),
    )


def _entropies(groups: Sequence[Group]) -> Entropies | None:
    right, wrong = ([r.entropy[r.mask] for r in rollouts_of(groups) if r.correct is side] for side in (True, False))
    if not right or not wrong:
        return None
    tokens = [np.concatenate(side) for side in (right, wrong)]
    means = [np.array([entropy.mean() for entropy in side]) for side in (right, wrong)]
    return Entropies(float(tokens[0].mean()), float(tokens[1].mean()), overlap(*tokens), overlap(*means))
