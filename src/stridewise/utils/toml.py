"""Recipes, studies and pattern libraries are TOML files."""

import tomllib
from pathlib import Path
from typing import Any

from stridewise.utils.errors import InputError
from stridewise.utils.paths import PathLike
from stridewise.utils.text import read_text


def read_toml(file: PathLike) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(Path(file).expanduser()))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{file} is not valid TOML: {error}. Write key = value, with text in straight quotes, "
            "and a Windows path in single ones."
        ) from None
