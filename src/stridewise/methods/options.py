"""The keyword arguments and flags that methods add to commands.

They lie apart from the registry, which is slow to import, so that the main `--help` stays quick.
"""

from typing import TypedDict

from stridewise.utils.paths import PathLike


class MethodOptions(TypedDict, total=False):
    teacher: PathLike
    verifier: PathLike


class RetryOptions(TypedDict, total=False):
    verifier: PathLike
    retries: int


class TeachingOptions(TypedDict, total=False):
    teach: str
