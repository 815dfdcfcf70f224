"""Reinforcement learning with verifiable rewards that shows which tokens got the credit.

What is named here is the whole public interface; every submodule is private. Names load on first use, so that
importing the package costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stridewise.analysis.comparison import Comparison as Comparison
    from stridewise.analysis.evaluation import Evaluation as Evaluation
    from stridewise.errors import InputError as InputError
    from stridewise.errors import RunError as RunError
    from stridewise.jobs.auditing import Audit as Audit
    from stridewise.jobs.auditing import audit as audit
    from stridewise.jobs.checking import CheckReport as CheckReport
    from stridewise.jobs.checking import check as check
    from stridewise.jobs.comparing import compare as compare
    from stridewise.jobs.evaluation import evaluate as evaluate
    from stridewise.jobs.exporting import export as export
    from stridewise.jobs.grading import grade as grade
    from stridewise.jobs.grounding import ground as ground
    from stridewise.jobs.imitating import sft as sft
    from stridewise.jobs.replaying import Credited as Credited
    from stridewise.jobs.replaying import credit as credit
    from stridewise.jobs.reporting import report as report
    from stridewise.jobs.running import Run as Run
    from stridewise.jobs.studying import Study as Study
    from stridewise.jobs.studying import study as study
    from stridewise.jobs.training import train as train
    from stridewise.jobs.verifying import VerifierScore as VerifierScore
    from stridewise.jobs.verifying import verify as verify
    from stridewise.methods.custom import Response as Response
    from stridewise.records import Verdict as Verdict

_HOMES = {
    "Audit": "jobs.auditing",
    "CheckReport": "jobs.checking",
    "Comparison": "analysis.comparison",
    "Credited": "jobs.replaying",
    "Evaluation": "analysis.evaluation",
    "InputError": "errors",
    "Response": "methods.custom",
    "Run": "jobs.running",
    "RunError": "errors",
    "Study": "jobs.studying",
    "Verdict": "records",
    "VerifierScore": "jobs.verifying",
    "audit": "jobs.auditing",
    "check": "jobs.checking",
    "compare": "jobs.comparing",
    "credit": "jobs.replaying",
    "evaluate": "jobs.evaluation",
    "export": "jobs.exporting",
    "grade": "jobs.grading",
    "ground": "jobs.grounding",
    "report": "jobs.reporting",
    "sft": "jobs.imitating",
    "study": "jobs.studying",
    "train": "jobs.training",
    "verify": "jobs.verifying",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:  # so that a type checker still catches a misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'stridewise' has no attribute '{name}'")
        return getattr(importlib.import_module(f"stridewise.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
