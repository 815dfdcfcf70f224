"""Which of a record's columns hold images, and where in its messages each one goes."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from stridewise.core.types import Message
from stridewise.tasks.data.conversations import image_parts
from stridewise.tasks.data.fields import Unusable
from stridewise.tasks.data.images import images_in, is_image_name
from stridewise.tasks.data.readers.cells import Row, plain_name
from stridewise.utils.images import MARK

_RANKS = (
    r"decoded_image",
    r"images",
    r"(?:(?:left|right)_)?(?:image|img|picture|photo)(?:_?\d+)?",
    r"(?:image|img)_?(?:path|file|filename|file_name)s?(?:_?\d+)?",
    r"file_?name",
    r"image_urls?",
)
"""A row's images are in the first rank that it fills, since many sets give one image in several ways."""
_MARKS = re.compile(r"<image(?:[ _]?(\d{1,4}))?>")


@lru_cache(maxsize=256)
def image_columns(keys: tuple[str, ...]) -> list[list[str]]:
    """By rank, and within one in order: left before right, and 2 before 10."""
    ordered = sorted(keys, key=lambda key: (_number(key) or 0, plain_name(key)))
    ranks = ([key for key in ordered if re.fullmatch(rank, plain_name(key))] for rank in _RANKS)
    return list(filter(None, ranks))


def illustrated(messages: tuple[Message, ...], row: Row) -> tuple[tuple[Message, ...], tuple[bytes, ...]]:
    """The messages with a plain mark for each image that has a place in them, and the images in the order shown."""
    ranks = image_columns(tuple(row.columns))
    parts = (
        [p for v in row.columns.values() for p in image_parts(v)] if any(MARK in m.content for m in messages) else []
    )
    if not (ranks or parts):
        return messages, ()
    inline = [image for part in parts for image in images_in(part, row.folder)]
    images = dict(enumerate(inline, 1)) or next(filter(None, (_numbered(row, rank) for rank in ranks)), {})

    marks = Counter(_marks(message.content for message in messages))
    plain = marks.pop(None, 0)
    if missing := [number for number in marks if number not in images]:
        raise Unusable(f"its text has <image {missing[0]}>, but it has no such image. Add it or delete the mark.")
    elsewhere = set(_marks(value for value in row.columns.values() if isinstance(value, str)))  # as in a solution
    free = [image for number, image in images.items() if number not in marks and number not in elsewhere]
    if plain > len(free):
        raise Unusable(f"its text has places for {plain} images, but it has {len(free)}. Add them or delete a {MARK}.")
    shown, waiting = free[: len(free) - plain], iter(free[len(free) - plain :])

    def place(mark: re.Match[str]) -> str:
        """An image that is spoken of again is named, and shown only the first time."""
        if not mark[1]:
            shown.append(next(waiting))
            return MARK
        if (number := int(mark[1])) not in images:
            return f"image {number}"
        shown.append(images.pop(number))
        return MARK if marks[number] == 1 else f"image {number} {MARK}"

    placed = tuple(replace(message, content=_MARKS.sub(place, message.content)) for message in messages)
    return placed, tuple(shown)


def _numbered(row: Row, columns: Iterable[str]) -> dict[int, bytes]:
    images: dict[int, bytes] = {}
    for key in columns:
        if plain_name(key).startswith("file") and not is_image_name(row.columns[key]):
            continue
        first = max(_number(key) or 0, max(images, default=-1) + 1) if images or _number(key) is not None else 1
        images.update(enumerate(images_in(row.columns[key], row.folder), first))
    return images


def _number(key: str) -> int | None:
    found = re.search(r"\d{1,4}$", plain_name(key))
    return int(found[0]) if found else None


def _marks(texts: Iterable[str]) -> list[int | None]:
    """Each mark's number. A plain one has none."""
    return [int(number) if number else None for text in texts for number in _MARKS.findall(text)]
