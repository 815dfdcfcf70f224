"""The spec of Ctrl-R and of its two baselines, which pay for a phrase or ask for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stridewise.core.diagnostics import IdleCheck
from stridewise.core.problems import Problem, with_question
from stridewise.core.protocols import Stateful, Tokenizer
from stridewise.core.rollouts import Rollout
from stridewise.core.seeds import generator
from stridewise.methods.ctrl_r.diagnostics import guide_checks
from stridewise.methods.ctrl_r.settings import CtrlRSettings
from stridewise.methods.ctrl_r.weights import ImportanceWeighted
from stridewise.methods.phrases import Library
from stridewise.methods.spec import Extension, Needs, Resources
from stridewise.trainer.plan import Phase, Plan


@dataclass
class CtrlR(Extension):
    ctrl_r: CtrlRSettings

    presets = {
        "ctrl-r": {"ctrl_r.guide": "hmm", "loss.mini_batches": 4},
        "ctrl-r-learned": {"ctrl_r.guide": "learned", "loss.mini_batches": 4},
    }
    when_off = "the method has no guide"

    @property
    def on(self) -> bool:
        return bool(self.ctrl_r.guide or self.ctrl_r.bonus or self.ctrl_r.hint)

    @property
    def needs(self) -> Needs:
        guide = self.ctrl_r.guide
        return Needs(local_logits=bool(guide), hidden_states=guide == "learned", phrases=True)

    def idle_checks(self) -> Sequence[IdleCheck]:
        return guide_checks(self.ctrl_r)

    def check(self, tokenizer: Tokenizer) -> None:
        if self.ctrl_r.guide == "hmm" and self.ctrl_r.hmm:
            from stridewise.methods.ctrl_r.guides import read_hmm

            read_hmm(self.ctrl_r.hmm, tokenizer)

    def prepare(self, problems: Sequence[Problem], library: Library, seed: int) -> list[Problem]:
        """With a hint, each problem draws a pattern and one of its phrases."""
        rng = generator(seed, "hints")
        patterns = list(library.values())

        def hinted(problem: Problem) -> Problem:
            if not self.ctrl_r.hint or rng.random() < self.ctrl_r.unguided:
                return problem
            phrases = patterns[rng.integers(len(patterns))]
            hint = self.ctrl_r.hint.replace("{phrase}", phrases[rng.integers(len(phrases))])
            messages = with_question(problem.messages, f"{problem.question}\n\n{hint}")
            return replace(problem, messages=messages, hint=hint)

        return [hinted(problem) for problem in problems]

    def build(self, plan: Plan, resources: Resources | None) -> Plan:
        if self.ctrl_r.bonus:
            plan = plan.changed(lambda phase: replace(phase, bonuses=(*phase.bonuses, self._bonus)))
        if not self.ctrl_r.guide:
            return plan
        from stridewise.methods.ctrl_r.guides import build_guide  # it imports SciPy

        guide = build_guide(self.ctrl_r, resources) if resources else None

        def guided(phase: Phase) -> Phase:
            return replace(phase, credit=ImportanceWeighted(phase.credit, self.ctrl_r), guide=guide)

        return plan.changed(guided, guide=guide) if isinstance(guide, Stateful) else plan.changed(guided)

    def _bonus(self, rollout: Rollout) -> float:
        return self.ctrl_r.bonus if rollout.correct and rollout.phrases else 0.0
