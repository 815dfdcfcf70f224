"""Put data, style and script into one HTML file that needs nothing else."""

import base64
import hashlib
import html
import json
import math
import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from stridewise.utils.console import printable

STYLES = ("vendor/uPlot.min.css", "report.css", "turns.css", "print.css")
SCRIPTS = (
    "vendor/uPlot.iife.min.js",
    "dom.js",
    "place.js",
    "charts.js",
    "saving.js",
    "rates.js",
    "curves.js",
    "verdict.js",
    "overview.js",
    "study.js",
    "tokens.js",
    "turns.js",
    "responses.js",
    "browser.js",
    "held_out.js",
    "patterns.js",
    "segments.js",
    "guide.js",
    "critiques.js",
    "audit.js",
    "main.js",
    "watch.js",
)
"""They are joined in this order, and share one scope."""

_HEAD = re.compile(
    r"<!doctype html>.*content=\"default-src 'none'; img-src data:;.*<title>[^<]* · Stridewise</title>", re.S
)
"""The page of every release begins so."""


def is_report(file: Path) -> bool:
    with file.open(encoding="utf-8", errors="replace") as stream:
        return bool(_HEAD.match(stream.read(4096)))


def render(title: str, content: Any, version: str = "") -> str:
    """Return the HTML. Its content security policy lets only its own script run, and forbids all requests.

    A page that is watched has a `version`, and may ask its own server for the latest one.
    """
    script = "\n".join([f"/* {_asset('vendor/uPlot.LICENSE')} */", *map(_asset, SCRIPTS)])
    return Template(_asset("page.html")).substitute(
        title=html.escape(printable(title)),
        style="\n".join(map(_asset, STYLES)),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        content=encode(content),
        version=version,
        connections="'self'" if version else "'none'",
    )


def encode(value: Any) -> str:
    """Return JSON that is safe in a script element: no text in it can close the element or open a comment."""
    return json.dumps(_plain(value), ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def encoded_size(value: Any) -> int:
    return len(encode(value).encode())


def _plain(value: Any) -> Any:
    """Convert to JSON types. Control characters are escaped, and arrays, which are per token, keep three decimals."""
    if isinstance(value, str):
        return value if value.isprintable() else printable(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, np.ndarray):
        numbers = value.astype(np.float64).round(3).astype(object)
        numbers[~np.isfinite(value)] = None
        return numbers.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {printable(str(key)): _plain(item) for key, item in value.items()}
    if is_dataclass(value):
        return {f.name: _plain(item) for f in fields(value) if (item := getattr(value, f.name)) is not None}
    return value


def _asset(name: str) -> str:
    return files(__package__).joinpath("assets", *name.split("/")).read_text(encoding="utf-8")
