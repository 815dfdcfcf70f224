"""SHAPE's probes force an answer at each cut of a response, and see how likely it is to be right.

Where no answer can be forced, a probe plays the episode from the cut to its end, and the potential is the mean reward.

A sampled probe names its response as the parent, so a sampler that keeps its KV cache computes no prefix again. The
likelihoods of a response's probes are scored together, by a pass that shares their prefixes.

The cue follows a `</think>` if the reasoning is open, and the grader alone judges a forced answer, even under a reward
function. Equal prefixes in a group are probed once. A likelihood counts only the gold answer's own spelling and tokens,
so it is a lower bound on the expected sampled potential.

Over several turns each turn starts a segment, and no cut falls inside a call or its result, so the probe after a call
forces the answer in the next turn.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from stridewise.core.arrays import Floats, Metrics, Tokens, common_length
from stridewise.core.columns import Column, read_cuts, read_numbers
from stridewise.core.diagnostics import IdleCheck
from stridewise.core.env import Env
from stridewise.core.protocols import ProbePrompt
from stridewise.core.rollouts import Group, Rollout, rollouts_of
from stridewise.core.samples import Request
from stridewise.methods.shape.settings import ShapeSettings
from stridewise.methods.values import continuations_from, episode_cuts, known_or_next, token_text
from stridewise.trainer.context import StepContext
from stridewise.trainer.metrics import mean
from stridewise.utils import console
from stridewise.utils.errors import InputError

_PROBED = "Only rollouts of shape or mrt have been probed."
CUTS: Column[Tokens] = Column("cuts", [int], partial(read_cuts, "cuts"), _PROBED)
"""A cut is the index of a segment's first token, and the first cut is 0."""
POTENTIALS: Column[Floats] = Column(
    "potentials", [float], lambda value, r: read_numbers("potentials", value, len(CUTS.of(r)), "cut"), _PROBED
)
"""A potential is the chance of a right forced answer before a segment, or the mean reward of continuations from it."""
LAST_POTENTIAL: Column[float] = Column(
    "last_potential", float, lambda value, _: float(read_numbers("last_potential", [value])[0]), optional=True
)
"""The potential after the last segment. Only rollout potentials store it, as they are in the reward's own units."""

ZERO_POTENTIALS = IdleCheck(
    "The potentials are all 0",
    "their mean was under 0.001, so the probes showed no progress and the credit came from the outcome alone.",
    "If whole responses are sometimes right, the model does not answer after the cue: raise shape.probe_tokens, "
    "teach it the cue with sft, or set shape.potential=rollout. Otherwise use easier problems or a stronger model.",
    "potential",
    lambda line: abs(line["potential"] or 0) < 0.001 if line["segments"] else None,
)

Place = tuple[int, bytes]
"""A probe's group number and its prefix. Responses that begin the same share a probe, as all do at first."""
Found = list[float | None]
"""The result of each distinct probe, or None if it could not be judged."""


def cut(rollout: Rollout, settings: ShapeSettings, text_of: Callable[[int], str], env: Env) -> Tokens:
    chosen = np.flatnonzero(rollout.mask)
    if settings.cuts == "entropy":
        entropy = rollout.entropy[chosen]
        candidates = chosen[entropy > np.percentile(entropy, settings.percentile)]
    elif settings.cuts == "newline":
        ends_a_line = [settings.separator in text_of(token) for token in rollout.tokens[chosen[:-1]].tolist()]
        candidates = chosen[[True, *ends_a_line]]
    else:
        candidates = chosen
    return episode_cuts(rollout, candidates, settings.segments, env)


@dataclass(frozen=True, eq=False)
class _Probe:
    """A demand for an answer at one cut of a response."""

    group: Group
    forced: ProbePrompt
    prompt: Tokens
    """What the policy saw at the cut, and then the cue."""
    parent: Tokens
    """The whole row that the cut lies in."""
    seed: int

    @classmethod
    def at(cls, group: Group, rollout: Rollout, index: int, context: StepContext, seed: int) -> "_Probe":
        assert context.rollouts.answer_probe
        index = max(index, rollout.revealed)
        turn_start = max((start for start, _ in rollout.turn_spans[1:] if start <= index), default=0)
        forced = context.rollouts.answer_probe.prompt(group.problem, group.prompt, rollout.tokens[:index], turn_start)
        prompt = np.concatenate([rollout.context_at(group.prompt, index), forced.cue])
        return cls(group, forced, prompt, rollout.row_around(group.prompt, index), seed)


@dataclass(frozen=True)
class PotentialProber:
    settings: ShapeSettings

    def with_cuts(self, groups: Sequence[Group], context: StepContext) -> list[Group]:
        text_of = token_text(context.tokenizer)

        def with_cuts(rollout: Rollout) -> Rollout:
            if rollout.reward is None:
                return rollout
            return CUTS.put(rollout, cut(rollout, self.settings, text_of, context.rollouts.env))

        return [group.with_rollouts(map(with_cuts, group.rollouts)) for group in groups]

    def probe(self, groups: Sequence[Group], context: StepContext) -> tuple[list[Group], Metrics]:
        groups = self.with_cuts(groups, context)
        if self._forces_answers(context):
            groups, found = self._by_forced_answers(groups, context)
        else:
            groups, found = self._by_continuations(groups, context)
        segments = mean(len(CUTS.of(r)) for r in rollouts_of(groups) if r.reward is not None)
        return groups, {"segments": segments, "probes": len(found), "potential": mean(found)}

    def _forces_answers(self, context: StepContext) -> bool:
        settings = self.settings
        if context.rollouts.answer_probe:
            return settings.potential != "rollout"
        if settings.must_force_answers:
            raise InputError(
                f"shape.potential={settings.potential} forces an answer in the middle of a response, and this task "
                "allows none. Leave that setting out, or make it rollout."
            )
        if context.step == 1 and not settings.potential:
            console.note(
                f"No answer can be forced here, so a potential is the mean reward of {settings.probes} whole "
                "continuations. shape.probes and shape.segments set their cost."
            )
        return False

    def _by_continuations(self, groups: Sequence[Group], context: StepContext) -> tuple[list[Group], Found]:
        cuts = {r: CUTS.of(r) for r in rollouts_of(groups) if r.reward is not None}
        continued = continuations_from(groups, cuts, self.settings.probes, context, "potential")
        distinct = dict.fromkeys(group for at_cuts in continued.values() for group in at_cuts)
        found = {group: mean(r.verdict.reward for r in group.rollouts if r.verdict) for group in distinct}

        def with_potentials(rollout: Rollout) -> Rollout:
            """No potential includes a bonus."""
            if rollout.reward is None:
                return rollout
            last = rollout.reward - rollout.bonus
            values = known_or_next([found[group] for group in continued[rollout]], last)
            return LAST_POTENTIAL.put(POTENTIALS.put(rollout, values), last)

        return [group.with_rollouts(map(with_potentials, group.rollouts)) for group in groups], list(found.values())

    def _by_forced_answers(self, groups: Sequence[Group], context: StepContext) -> tuple[list[Group], Found]:
        probes = _distinct_probes(groups, context)
        if self.settings.potential == "likelihood":
            found = _likelihoods(probes, context)
        else:
            found = self._shares_right(probes, context)

        def with_potentials(number: int, rollout: Rollout) -> Rollout:
            """Where the context has no room for a probe, or the grader fails, the potential stays as it was."""
            if rollout.reward is None:
                return rollout
            values = [0.0]
            for index in CUTS.of(rollout):
                value = found.get((number, rollout.tokens[:index].tobytes()))
                values.append(values[-1] if value is None else value)
            return POTENTIALS.put(rollout, np.array(values[1:]))

        groups = [g.with_rollouts(with_potentials(number, r) for r in g.rollouts) for number, g in enumerate(groups)]
        return groups, list(found.values())

    def _shares_right(self, probes: Mapping[Place, _Probe], context: StepContext) -> dict[Place, float | None]:
        """Sample and grade answers after each probe that leaves room for one."""
        probes = {place: probe for place, probe in probes.items() if len(probe.prompt) < context.tokenizer.context}
        answers = context.sample([self._request(probe, context) for probe in probes.values()])
        to_grade = [
            (probe.group.problem, sample.tokens)
            for probe, samples in zip(probes.values(), answers, strict=True)
            for sample in samples
        ]
        verdicts = iter(context.grade_forced(to_grade))
        return {place: mean([next(verdicts) for _ in samples]) for place, samples in zip(probes, answers, strict=True)}

    def _request(self, probe: _Probe, context: StepContext) -> Request:
        return Request(
            probe.prompt,
            count=self.settings.probes,
            max_new_tokens=min(self.settings.probe_tokens, context.tokenizer.context - len(probe.prompt)),
            temperature=context.temperature,
            seed=probe.seed,
            stop_ids=context.tokenizer.stop_ids,
            until=probe.forced.ended,
            parent=probe.parent,
            images=probe.group.problem.images,
        )


def _distinct_probes(groups: Sequence[Group], context: StepContext) -> dict[Place, _Probe]:
    probes: dict[Place, _Probe] = {}
    for number, group in enumerate(groups):
        for rollout in group.rollouts:
            for index in () if rollout.reward is None else CUTS.of(rollout):
                place = (number, rollout.tokens[:index].tobytes())
                if place not in probes:
                    probes[place] = _Probe.at(group, rollout, index, context, context.seed("probe", len(probes)))
    return probes


def _likelihoods(probes: Mapping[Place, _Probe], context: StepContext) -> dict[Place, float | None]:
    """Score the gold answer after each probe that leaves room for it.

    A group's probes stay one group, with those of a response side by side, so that the pass shares their prefixes.
    """
    answered: dict[Group, dict[Place, Rollout]] = {}
    for place, probe in probes.items():
        if len(probe.prompt) + len(probe.forced.gold) <= context.tokenizer.context:
            answered.setdefault(probe.group, {})[place] = _with_gold(probe)
    scores = context.score([group.with_rollouts(rollouts.values()) for group, rollouts in answered.items()])
    places = [place for rollouts in answered.values() for place in rollouts]
    return {place: float(np.exp(score.logprobs.sum())) for place, score in zip(places, scores, strict=True)}


def _with_gold(probe: _Probe) -> Rollout:
    """Return the probe and its gold answer as a response in its group, with only that answer under the mask."""
    prompt = probe.group.prompt
    if common_length(prompt, probe.prompt) == len(prompt):
        before = Rollout.unsampled(probe.prompt[len(prompt) :])
    else:
        before = Rollout.unsampled(probe.prompt, row_starts=(0,))
    gold = probe.forced.gold
    return before.followed_by(Rollout.unsampled(gold, np.ones(len(gold), bool)))
