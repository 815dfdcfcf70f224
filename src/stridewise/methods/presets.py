"""A method is a preset of settings, and settings choose the parts. So methods combine with no new code."""

from collections.abc import Mapping
from typing import Any

from pydantic import field_validator

from stridewise.errors import suggest
from stridewise.functions import load_function
from stridewise.methods.custom import FunctionCredit
from stridewise.methods.dapo import DapoSettings, OverlongPenalty, Refill
from stridewise.methods.grpo import GrpoCredit, GrpoSettings
from stridewise.methods.ngram import NgramCredit, NgramSettings
from stridewise.methods.patterns import PatternTable
from stridewise.seams import Credit, Loss, Method, Phase, Stateful
from stridewise.settings import Settings

PRESETS: Mapping[str, Mapping[str, Any]] = {
    "grpo": {"credit": "grpo"},
    "dapo": {"credit": "grpo", "loss.clip_high": 0.28, "dapo.refills": 3, "dapo.overlong": 0.2},
    "stride-ngram": {"credit": "stride-ngram"},
}

CREDITS: Mapping[str, tuple[str, ...]] = {"grpo": ("grpo",), "stride-ngram": ("grpo", "ngram")}
"""Each credit, and the tables of settings that it reads."""


def _is_function(name: str) -> bool:
    return ".py" in name


def preset(method: str) -> Mapping[str, Any]:
    """A user's function is grpo with that credit."""
    return {"credit": method} if _is_function(method) else PRESETS.get(method.strip().lower(), {})


class MethodSettings(Settings):
    method: str = "grpo"
    """A preset of the other settings: see the methods' page. `file.py:function` is grpo with your own credit."""
    credit: str = "grpo"
    """How rewards become advantages. The method sets it."""
    loss: Loss = Loss()
    grpo: GrpoSettings = GrpoSettings()
    dapo: DapoSettings = DapoSettings()
    ngram: NgramSettings = NgramSettings()

    @field_validator("method")
    @classmethod
    def _known_method(cls, name: str) -> str:
        if _is_function(name):
            return name
        name = name.strip().lower()
        if name not in PRESETS:
            raise ValueError(f"there is no such method. {suggest(name, PRESETS)}")
        return name

    @field_validator("credit")
    @classmethod
    def _known_credit(cls, name: str) -> str:
        if name not in CREDITS and not _is_function(name):
            raise ValueError(f"there is no such credit. {suggest(name, CREDITS)}")
        return name

    def warnings(self) -> list[str]:
        idle = {table for tables in CREDITS.values() for table in tables} - set(CREDITS.get(self.credit, ["grpo"]))
        return [
            f"The '{table}' settings have no effect, since the credit is {self.credit}."
            for table in sorted(idle)
            if getattr(self, table).model_dump(exclude_defaults=True)
        ]


def build_method(settings: MethodSettings, max_new_tokens: int) -> Method:
    parts: dict[str, Stateful] = {}
    credit: Credit = GrpoCredit(settings.grpo)
    if settings.credit == "stride-ngram":
        parts["patterns"] = table = PatternTable(settings.ngram.n)
        credit = NgramCredit(settings.ngram, settings.grpo, table)
    elif _is_function(settings.credit):
        credit = FunctionCredit(settings.credit, load_function(settings.credit), settings.grpo)
    dapo = settings.dapo
    phase = Phase(
        credit,
        settings.loss,
        explorer=Refill(dapo.refills) if dapo.refills else None,
        bonus=OverlongPenalty(max_new_tokens, dapo.overlong) if dapo.overlong else None,
    )
    return Method([phase], parts)
