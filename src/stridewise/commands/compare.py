"""The `compare` command."""

from pathlib import Path

from stridewise.analysis.arms import compare_folders
from stridewise.analysis.comparison import Comparison
from stridewise.utils.paths import PathLike


def compare(*folders: PathLike, baseline: str | None = None) -> Comparison:
    """Compare arms with a baseline, which is the first unless it is named.

    A study gives its arms. A run or an output of `evaluate` is one arm, and so is a folder of either, one per seed.
    """
    return compare_folders([Path(folder).expanduser() for folder in folders], baseline)
