"""SHAPE's probes: at each cut, demand the answer at once, and see how likely it is to be right.

Every probe names its response as the parent, so a sampler that keeps its cache computes no prefix again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np

from stridewise.core.protocols import AnswerProbe, StepContext, Tokenizer
from stridewise.core.types import Group, Metrics, Problem, Request, Rollout, Tokens, as_tokens, rollouts_of
from stridewise.methods.shape.credit import ShapeSettings
from stridewise.methods.shape.segments import cut
from stridewise.trainer.metrics import mean

Place = tuple[int, bytes]
"""A group's number and a prefix. Responses that begin alike share the probe, as all do for the empty prefix."""


@dataclass(frozen=True)
class PotentialProber:
    settings: ShapeSettings
    answer_probe: AnswerProbe = field(compare=False)
    tokenizer: Tokenizer = field(compare=False)

    def probe(self, groups: Sequence[Group], context: StepContext) -> tuple[list[Group], Metrics]:
        piece = cache(lambda token: self.tokenizer.decode(as_tokens([token])))
        groups = [
            g.having(replace(r, cuts=cut(r, self.settings, piece)) if r.reward is not None else r for r in g.rollouts)
            for g in groups
        ]
        probes: dict[Place, Request] = {}
        for number, group in enumerate(groups):
            for rollout in group.rollouts:
                for prefix in _prefixes(rollout):
                    if (place := (number, prefix.tobytes())) not in probes:
                        probes[place] = self._request(
                            group, rollout, prefix, context, context.seed("probe", len(probes))
                        )
        probes = {place: request for place, request in probes.items() if request.max_new_tokens > 0}
        problems = [groups[number].problem for number, _ in probes]
        found = dict(zip(probes, self._potentials(problems, [*probes.values()], context), strict=True))

        def with_potentials(number: int, rollout: Rollout) -> Rollout:
            """Where the context has no room for a probe, or the grader fails, the potential stays as it was."""
            values = [0.0]
            for prefix in _prefixes(rollout):
                value = found.get((number, prefix.tobytes()))
                values.append(values[-1] if value is None else value)
            return rollout if rollout.cuts is None else replace(rollout, potentials=np.array(values[1:]))

        groups = [g.having(with_potentials(number, r) for r in g.rollouts) for number, g in enumerate(groups)]
        segments = mean(len(r.cuts) for r in rollouts_of(groups) if r.cuts is not None)
        return groups, {"segments": segments, "probes": len(probes), "potential": mean(found.values())}

    def _request(self, group: Group, rollout: Rollout, prefix: Tokens, context: StepContext, seed: int) -> Request:
        demand = self.answer_probe.prompt(group.problem, group.prompt, prefix)
        prompt = np.concatenate([group.prompt, prefix, demand.cue])
        room, parent = self.tokenizer.context - len(prompt), np.concatenate([group.prompt, rollout.tokens])
        ask = partial(
            Request, prompt, temperature=context.temperature, seed=seed, parent=parent, images=group.problem.images
        )
        if self.settings.potential == "likelihood":
            return ask(1, len(demand.gold) if len(demand.gold) <= room else 0, given=demand.gold)
        limit = min(self.settings.probe_tokens, room)
        return ask(self.settings.probes, limit, stop_ids=self.tokenizer.stop_ids, until=demand.ended)

    def _potentials(
        self, problems: Sequence[Problem], requests: Sequence[Request], context: StepContext
    ) -> list[float | None]:
        answers = context.sample(requests)
        if self.settings.potential == "likelihood":
            return [float(np.exp(gold.logprobs.sum())) for [gold] in answers]
        verdicts = iter(
            self.answer_probe.judge(
                [(p, s.tokens) for p, samples in zip(problems, answers, strict=True) for s in samples]
            )
        )
        return [mean([next(verdicts) for _ in samples]) for samples in answers]


def _prefixes(rollout: Rollout) -> list[Tokens]:
    return [] if rollout.cuts is None else [rollout.tokens[:place] for place in rollout.cuts]
