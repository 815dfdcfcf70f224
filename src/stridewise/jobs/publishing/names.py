"""Name a run's models, data and functions for strangers: with no local path, no address and no secret."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from stridewise.engine.settings import is_jinja
from stridewise.jobs.recorded import split_source
from stridewise.tasks.data.readers.rows import exists
from stridewise.utils.secrets import redacted

ADDRESS = "<address>"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_ENDING = re.compile(
    r"\.(py|toml|jinja2?|safetensors|jsonl?|ndjson|[ct]sv|txt|parquet|arrow|feather|xls[xm]?|gz)$", re.I
)
_IN_HUB_CACHE = re.compile(r".*/(?:models|datasets)--(?P<id>[\w.-]+)/snapshots/[0-9a-f]{40}/?")
_URL = re.compile(r"\b[a-z][a-z0-9+]{0,15}://[^\s#'\"]+")
_ROOT = r"(?:~[\w.-]*|\.\.?|/[\w.@+-]+)/"
_PATH_IN_TEXT = re.compile(rf"(?<![\w/.<>~)\]}}]){_ROOT}[\w.@+~/-]*[\w/]")


def last_name(path: str) -> str:
    """Return the last part of a path. That of a home folder is its user's name, and is left out too."""
    place = PurePosixPath(path)
    is_home = place == PurePosixPath(Path.home()) or str(place.parent) in ("/home", "/Users")
    return "~" if is_home or place.name.startswith("~") else place.name or "."


def cached_id(path: str) -> str | None:
    """Return the id of the repository, if a path is that of its snapshot in the Hugging Face cache."""
    found = _IN_HUB_CACHE.fullmatch(path)
    return found["id"].replace("--", "/") if found else None


def public_model(model: str) -> str:
    """A run records a local model by its absolute path, so any other name is an id on the hub."""
    return cached_id(model) or (last_name(model) if Path(model).is_absolute() else model)


def hub_id(source: str, directory: Path) -> str | None:
    """Return the repository that a source names, if it is not a path from this directory."""
    place = split_source(source)[1].partition(":")[0]
    is_id = _HUB_ID.fullmatch(place) and not _FILE_ENDING.search(place) and not exists(str(directory / place))
    return place if is_id else cached_id(place)


def public_source(source: str, directory: Path) -> str:
    """Return the name of a model, a data set or a function, without the folders above it."""
    kind, place, function = split_source(redacted(source))
    if _URL.match(place):
        return public_text(source)
    if repository := hub_id(source, directory):
        return f"{kind}{repository}{function}" if cached_id(place) else source
    return f"{kind}{last_name(place)}{function}" if "/" in place else redacted(source)


def public_text(text: str) -> str:
    """Shorten the paths in any text, and leave out its addresses."""
    text = _URL.sub(ADDRESS, redacted(text))
    if re.match(_ROOT, text) and "\n" not in text:  # A path that is the whole text may have spaces.
        return last_name(text)
    return _PATH_IN_TEXT.sub(lambda path: last_name(path[0]), text)


def public_setting(name: str, value: Any, directory: Path, is_source: bool) -> Any:
    """Return a setting's stored value as it may be shown. `is_source` says that it may name a file or a function."""
    if isinstance(value, list):
        return [public_setting(name, inner, directory, is_source) for inner in value]
    if isinstance(value, Mapping):
        return {
            key: public_setting(key, inner, directory, is_source and not key.endswith(("_prompt", "_template")))
            for key, inner in value.items()
        }
    if not isinstance(value, str):
        return value
    if name == "chat_template" and is_jinja(value):
        return "chat_template.jinja"  # The export holds it under this name.
    if name.endswith(("sampler", "server")):
        return ADDRESS if ":" in value or "." in value else value
    return public_source(value, directory) if is_source else public_text(value)


def without_paths(config: Any, key: str = "") -> Any:
    """Return the JSON of a model's config, or of its stamp, with the last name in place of each absolute path."""
    if isinstance(config, dict):
        return {name: without_paths(value, name) for name, value in config.items()}
    names_a_path = key in ("model", "chat_template") or key.endswith(("_path", "_file", "_dir"))
    return public_model(config) if names_a_path and isinstance(config, str) else config
