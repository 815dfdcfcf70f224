"""The `compare` command."""

from pathlib import Path

from stridewise.analysis.arms import compare_folders
from stridewise.analysis.comparison import Comparison
from stridewise.utils.paths import PathLike


def compare(*folders: PathLike, baseline: str | None = None) -> Comparison:
    """Compare arms with a baseline, which is the first unless it is named.

    A study gives its arms. A run, a folder of runs that differ in their seed, or the output of `evaluate` is one arm.
    """
    return compare_folders([Path(folder).expanduser() for folder in folders], baseline)
