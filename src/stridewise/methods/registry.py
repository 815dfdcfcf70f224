"""A method is a preset of settings, and settings choose the parts. So methods combine with no new code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import field_validator

from stridewise.core.loss import Loss
from stridewise.core.protocols import AnswerProbe, Credit, Guide, Method, Phase, Stateful, Tokenizer
from stridewise.core.settings import Role, Settings
from stridewise.core.types import Rollout
from stridewise.methods.ctrl_r.baselines import PhraseBonus
from stridewise.methods.ctrl_r.settings import CtrlRSettings
from stridewise.methods.ctrl_r.weights import ImportanceWeighted
from stridewise.methods.custom import FunctionCredit
from stridewise.methods.dapo import DapoSettings, OverlongPenalty, Refill
from stridewise.methods.feedback.schedule import Cast, with_verifier
from stridewise.methods.feedback.settings import FeedbackSettings
from stridewise.methods.grpo import GrpoCredit, GrpoSettings
from stridewise.methods.het import HetCredit, HetSettings
from stridewise.methods.ngram.credit import NgramCredit, NgramSettings
from stridewise.methods.ngram.table import PatternTable
from stridewise.methods.shape.credit import MrtCredit, ShapeCredit, ShapeSettings
from stridewise.methods.shape.potentials import PotentialProber
from stridewise.utils.errors import suggest
from stridewise.utils.user_code import load_function

_HIGHER_CLIP = {"loss.clip_high": 0.28}
_REGULARISED = {"loss.kl": 0.001, "loss.entropy": 0.001}
PRESETS: Mapping[str, Mapping[str, Any]] = {
    "grpo": {"credit": "grpo"},
    "dapo": {"credit": "grpo", **_HIGHER_CLIP, "dapo.refills": 3, "dapo.overlong": 0.2},
    "het": {"credit": "het", **_HIGHER_CLIP},
    "stride-ngram": {"credit": "stride-ngram"},
    "shape": {"credit": "shape", **_HIGHER_CLIP},
    "mrt": {"credit": "mrt", **_HIGHER_CLIP},
    "ctrl-r": {"credit": "grpo", "ctrl_r.guide": "hmm"},
    "ctrl-r-learned": {"credit": "grpo", "ctrl_r.guide": "learned"},
    "stride-feedback": {"credit": "grpo", "feedback.use": "redirect", **_REGULARISED},
    "tango": {"credit": "grpo", "feedback.use": "step-rewards", **_REGULARISED},
}


@dataclass(frozen=True)
class CreditKind:
    build: Callable[["MethodSettings", int], Credit]
    """From the settings and the length limit."""
    tables: tuple[str, ...]
    """The tables of settings that it reads."""
    needs: tuple[str, ...] = ()
    """What it reads of a rollout, besides the tokens and the reward."""

    @property
    def probes(self) -> bool:
        return "potentials" in self.needs


def _with_patterns(settings: "MethodSettings", base: Credit) -> Credit:
    return NgramCredit(settings.ngram, base, PatternTable(settings.ngram.n))


def _shape_ngram(settings: "MethodSettings", limit: int) -> Credit:
    """SHAPE's segments, with pattern scores in place of its token weights."""
    return _with_patterns(settings, ShapeCredit(settings.shape.model_copy(update={"token_weight": 0.0}), limit))


CREDITS: Mapping[str, CreditKind] = {
    "grpo": CreditKind(lambda s, _: GrpoCredit(s.grpo), ("grpo",)),
    "het": CreditKind(lambda s, _: HetCredit(s.het, s.grpo), ("grpo", "het"), ("entropy",)),
    "stride-ngram": CreditKind(lambda s, _: _with_patterns(s, GrpoCredit(s.grpo)), ("grpo", "ngram"), ("entropy",)),
    "shape": CreditKind(lambda s, limit: ShapeCredit(s.shape, limit), ("shape",), ("entropy", "cuts", "potentials")),
    "shape-ngram": CreditKind(_shape_ngram, ("shape", "ngram"), ("entropy", "cuts", "potentials")),
    "mrt": CreditKind(lambda s, _: MrtCredit(s.shape), ("shape",), ("cuts", "potentials")),
}
_FUNCTION = CreditKind(lambda s, _: FunctionCredit(s.credit, load_function(s.credit), s.grpo), ("grpo",))


def _is_function(name: str) -> bool:
    return ".py" in name


def preset(method: str) -> Mapping[str, Any]:
    """A user's function is grpo with that credit."""
    return {"credit": method} if _is_function(method) else PRESETS.get(method.strip().lower(), {})


class MethodSettings(Settings):
    method: Annotated[str, Role.FUNCTION] = "grpo"
    """A preset of the other settings. `file.py:function` is grpo with your own credit."""
    credit: Annotated[str, Role.FUNCTION] = "grpo"
    """How rewards become advantages. The method sets it; it can be another method's, a function, or `shape-ngram`."""
    loss: Loss = Loss()
    grpo: GrpoSettings = GrpoSettings()
    dapo: DapoSettings = DapoSettings()
    het: HetSettings = HetSettings()
    ngram: NgramSettings = NgramSettings()
    shape: ShapeSettings = ShapeSettings()
    ctrl_r: CtrlRSettings = CtrlRSettings()
    feedback: FeedbackSettings = FeedbackSettings()

    @field_validator("method", "credit")
    @classmethod
    def _known(cls, name: str, info: Any) -> str:
        if _is_function(name):
            return name
        name, known = name.strip().lower(), PRESETS if info.field_name == "method" else CREDITS
        if name not in known:
            raise ValueError(f"there is no such {info.field_name}. {suggest(name, known)}")
        return name

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return super().implied(given) | dict(preset(str(given.get("method", "grpo"))))

    @property
    def credit_kind(self) -> CreditKind:
        return CREDITS.get(self.credit, _FUNCTION)

    @property
    def needs_one_turn(self) -> str | None:
        """The part of the method, if any, that works only on a question with one answer."""
        if self.credit_kind.probes:
            return "its forced answers"
        return "its guide" if self.ctrl_r.guide else "its hint" if self.ctrl_r.hint else self.needs_text

    @property
    def needs_text(self) -> str | None:
        """The part of the method, if any, that cannot be shown images."""
        return "its verifier" if self.feedback.use else None

    def warnings(self) -> list[str]:
        idle = {table for kind in CREDITS.values() for table in kind.tables} - set(self.credit_kind.tables)
        reasons = dict.fromkeys(sorted(idle), f"the credit is {self.credit}")
        reasons |= {} if self.ctrl_r.uses_patterns else {"ctrl_r": "the method has no guide"}
        reasons |= {} if self.feedback.use else {"feedback": "the method has no verifier"}
        return [
            f"The '{table}' settings have no effect, since {reason}."
            for table, reason in reasons.items()
            if getattr(self, table).model_dump(exclude_defaults=True)
        ] + (self.shape.voided_guarantees() if self.credit == "shape" else [])


def build_method(
    settings: MethodSettings,
    max_new_tokens: int,
    probing: tuple[AnswerProbe, Tokenizer] | None = None,
    guide: Guide | None = None,
    cast: Cast | None = None,
) -> Method:
    """The last three need a model. Without them, rollouts must bring their potentials, log-ratios and critiques."""
    credit, dapo = settings.credit_kind.build(settings, max_new_tokens), settings.dapo
    parts: dict[str, Stateful] = {"patterns": credit.table} if isinstance(credit, NgramCredit) else {}
    if isinstance(guide, Stateful):
        parts["guide"] = guide
    bonuses: list[Callable[[Rollout], float]] = (
        [OverlongPenalty(max_new_tokens, dapo.overlong)] if dapo.overlong else []
    )
    bonuses += [PhraseBonus(settings.ctrl_r.bonus)] if settings.ctrl_r.bonus else []
    phase = Phase(
        ImportanceWeighted(credit, settings.ctrl_r) if settings.ctrl_r.guide else credit,
        settings.loss,
        explorer=Refill(dapo.refills) if dapo.refills else None,
        prober=PotentialProber(settings.shape, *probing) if probing and settings.credit_kind.probes else None,
        bonus=(lambda rollout: sum(bonus(rollout) for bonus in bonuses)) if bonuses else None,
        guide=guide,
    )
    if not settings.feedback.use:
        return Method(lambda _: phase, parts)
    method = with_verifier(phase, settings.feedback, GrpoCredit(settings.grpo), cast)
    return replace(method, parts={**parts, **method.parts})
