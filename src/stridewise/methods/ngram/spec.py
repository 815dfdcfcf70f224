"""The specs of the two credits that add n-gram scores to another credit."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from stridewise.core.diagnostics import IdleCheck
from stridewise.core.rollouts import Assignment, Group
from stridewise.methods.grpo import GrpoCredit, GrpoSettings
from stridewise.methods.ngram.credit import NO_SHARED_PATTERN, NgramCredit, NgramSettings
from stridewise.methods.ngram.table import PatternTable
from stridewise.methods.shape.credit import ShapeCredit
from stridewise.methods.shape.settings import ShapeSettings
from stridewise.methods.spec import CreditMethod, Needs, Resources
from stridewise.trainer.plan import Plan


@dataclass
class _WithPatterns(CreditMethod):
    ngram: NgramSettings

    reads_entropy = True
    reads_tokens = True

    @abstractmethod
    def base(self) -> CreditMethod: ...

    @cached_property
    def _credit(self) -> NgramCredit:
        return NgramCredit(self.ngram, self.base(), PatternTable(self.ngram.n))

    @property
    def needs(self) -> Needs:
        return self.base().needs

    def idle_checks(self) -> Sequence[IdleCheck]:
        return [*self.base().idle_checks(), *([NO_SHARED_PATTERN] if self.ngram.frequency else [])]

    def assign(self, groups: Sequence[Group]) -> Assignment:
        return self._credit.assign(groups)

    def build(self, plan: Plan, resources: Resources | None) -> Plan:
        return replace(self.base().build(plan, resources), state={"patterns": self._credit.table})


@dataclass
class StrideNgram(_WithPatterns):
    grpo: GrpoSettings

    name = "stride-ngram"
    presets = {name: {"credit": name}}

    def base(self) -> CreditMethod:
        return GrpoCredit(self.grpo)


@dataclass
class ShapeNgram(_WithPatterns):
    """SHAPE's segments, with n-gram scores in place of its token weights."""

    shape: ShapeSettings
    max_new_tokens: int

    name = "shape-ngram"
    columns = ShapeCredit.columns

    def base(self) -> CreditMethod:
        return ShapeCredit(self.shape.model_copy(update={"token_weight": 0.0}), self.max_new_tokens)
