"""Reinforcement learning with verifiable rewards that shows which tokens got the credit.

What is named here is the whole public interface; every submodule but `trl` is private. Names load on first use, so
that importing the package costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stridewise import trl as trl
    from stridewise.analysis.comparison import Comparison as Comparison
    from stridewise.analysis.evaluation import Evaluation as Evaluation
    from stridewise.commands.advantages import advantages as advantages
    from stridewise.commands.audit import Audit as Audit
    from stridewise.commands.audit import audit as audit
    from stridewise.commands.check.command import check as check
    from stridewise.commands.check.report import CheckReport as CheckReport
    from stridewise.commands.compare import compare as compare
    from stridewise.commands.credit import Credited as Credited
    from stridewise.commands.credit import credit as credit
    from stridewise.commands.evaluate import evaluate as evaluate
    from stridewise.commands.export import export as export
    from stridewise.commands.grade import grade as grade
    from stridewise.commands.ground import ground as ground
    from stridewise.commands.report import report as report
    from stridewise.commands.sft import sft as sft
    from stridewise.commands.study import Study as Study
    from stridewise.commands.study import study as study
    from stridewise.commands.train import train as train
    from stridewise.commands.verify import VerifierScore as VerifierScore
    from stridewise.commands.verify import verify as verify
    from stridewise.core.verdicts import Verdict as Verdict
    from stridewise.methods.response import Context as Context
    from stridewise.methods.response import Continuation as Continuation
    from stridewise.methods.response import Response as Response
    from stridewise.proving_ground.grammar import prefix_values as prefix_values
    from stridewise.run import Run as Run
    from stridewise.utils.errors import InputError as InputError
    from stridewise.utils.errors import RunError as RunError

_HOMES = {
    "Audit": "commands.audit",
    "CheckReport": "commands.check.report",
    "Comparison": "analysis.comparison",
    "Context": "methods.response",
    "Continuation": "methods.response",
    "Credited": "commands.credit",
    "Evaluation": "analysis.evaluation",
    "InputError": "utils.errors",
    "Response": "methods.response",
    "Run": "run",
    "RunError": "utils.errors",
    "Study": "commands.study",
    "Verdict": "core.verdicts",
    "VerifierScore": "commands.verify",
    "advantages": "commands.advantages",
    "audit": "commands.audit",
    "check": "commands.check.command",
    "compare": "commands.compare",
    "credit": "commands.credit",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "grade": "commands.grade",
    "ground": "commands.ground",
    "prefix_values": "proving_ground.grammar",
    "report": "commands.report",
    "sft": "commands.sft",
    "study": "commands.study",
    "train": "commands.train",
    "verify": "commands.verify",
}
__all__ = list(_HOMES)
_CALLS = [name for name, home in _HOMES.items() if name.islower() and home.startswith("commands.")]

if not TYPE_CHECKING:  # so that a type checker still catches a misspelt name

    def __getattr__(name: str) -> Any:
        if name == "trl":  # It is not in __all__, since it needs TRL.
            return importlib.import_module("stridewise.trl")
        if name not in _HOMES:
            raise AttributeError(f"module 'stridewise' has no attribute '{name}'")
        public = getattr(importlib.import_module(f"stridewise.{_HOMES[name]}"), name)
        if name in _CALLS:
            public = importlib.import_module("stridewise.commands.calls").python_call(public, _CALLS)
            public.__module__ = __name__  # where pickle finds it
            globals()[name] = public
        return public

    def __dir__() -> list[str]:
        return __all__
