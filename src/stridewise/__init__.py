"""Reinforcement learning with verifiable rewards that shows which tokens got the credit.

What is named here is the whole public interface; every submodule is private. Names load on first use, so that
importing the package costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stridewise.analysis.evaluation import Evaluation as Evaluation
    from stridewise.errors import InputError as InputError
    from stridewise.errors import RunError as RunError
    from stridewise.jobs.evaluation import evaluate as evaluate
    from stridewise.jobs.exporting import export as export
    from stridewise.jobs.running import Run as Run
    from stridewise.jobs.training import train as train

_HOMES = {
    "Evaluation": "analysis.evaluation",
    "InputError": "errors",
    "Run": "jobs.running",
    "RunError": "errors",
    "evaluate": "jobs.evaluation",
    "export": "jobs.exporting",
    "train": "jobs.training",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:  # so that a type checker still catches a misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'stridewise' has no attribute '{name}'")
        return getattr(importlib.import_module(f"stridewise.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
