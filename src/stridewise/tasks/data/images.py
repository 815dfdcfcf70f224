"""Finds a record's images, checks them, and places them in its messages. Nothing is ever fetched."""

import base64
import io
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy as np

from stridewise.core.problems import Message
from stridewise.tasks.data.conversations import image_parts
from stridewise.tasks.data.fields import Unusable, nested
from stridewise.tasks.data.readers.cells import Row, cell_text, plain_name
from stridewise.utils.errors import brief, quoted
from stridewise.utils.images import MARK

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES, MAX_PIXELS, MAX_ASPECT = 2**25, 2**26, 200

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_SUFFIX = r"\.(?:png|jpe?g|webp|gif|bmp|tiff?)"
_BETWEEN_PATHS = re.compile(rf"(?i)({_SUFFIX}\"?) *[\n|;,]\s*")
_BASE64 = re.compile(r"data:image/[\w.+-]+;base64,|(?=iVBORw0KGgo|/9j/[\w+/]{8}|R0lGOD|UklGR)")
_ADDRESS = re.compile(r"(?i)(?!file:)[a-z][a-z\d+.-]+://")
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
    """Return the image columns by rank, and in order within a rank: left before right, and 2 before 10."""
    ordered = sorted(keys, key=lambda key: (_number(key) or 0, plain_name(key)))
    ranks = ([key for key in ordered if re.fullmatch(rank, plain_name(key))] for rank in _RANKS)
    return list(filter(None, ranks))


def illustrated(messages: tuple[Message, ...], row: Row) -> tuple[tuple[Message, ...], tuple[bytes, ...]]:
    """Return the messages with a plain mark at each image's place, and the images in the order shown."""
    ranks = image_columns(tuple(row.columns))
    marked = any(MARK in message.content for message in messages)
    parts = [part for value in row.columns.values() for part in image_parts(value)] if marked else []
    if not (ranks or parts):
        return messages, ()
    inline = [image for part in parts for image in images_in(part, row.folder)]
    images = dict(enumerate(inline, 1)) or next(filter(None, (_numbered(row, rank) for rank in ranks)), {})

    marks = Counter(_marks(message.content for message in messages))
    plain = marks.pop(None, 0)
    if missing := [number for number in marks if number not in images]:
        raise Unusable(f"its text has <image {missing[0]}>, but it has no such image. Add it or delete the mark.")
    # An image that only another column mentions, such as the solution, is not shown.
    elsewhere = set(_marks(value for value in row.columns.values() if isinstance(value, str)))
    free = [image for number, image in images.items() if number not in marks and number not in elsewhere]
    if plain > len(free):
        raise Unusable(f"its text has places for {plain} images, but it has {len(free)}. Add them or delete a {MARK}.")
    shown, waiting = free[: len(free) - plain], iter(free[len(free) - plain :])

    def place(mark: re.Match[str]) -> str:
        """Show an image at its first mention, and only name it at later ones."""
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
        if plain_name(key).startswith("file") and not re.search(rf"(?i){_SUFFIX}\s*$", str(row.columns[key])):
            continue
        first = max(_number(key) or 0, max(images, default=-1) + 1) if images or _number(key) is not None else 1
        images.update(enumerate(images_in(row.columns[key], row.folder), first))
    return images


def _number(key: str) -> int | None:
    found = re.search(r"\d{1,4}$", plain_name(key))
    return int(found[0]) if found else None


def _marks(texts: Iterable[str]) -> list[int | None]:
    """Return each mark's number, or None for a plain mark."""
    return [int(number) if number else None for text in texts for number in _MARKS.findall(text)]


def images_in(value: Any, folder: Path) -> list[bytes]:
    """Read a value's images: paths from `folder`, bytes, base64, or the objects in which `datasets` keeps them."""
    value = nested(value)
    if isinstance(value, list):
        return [image for part in value for image in images_in(part, folder)]
    if isinstance(value, Mapping):
        keys = [key for key in ("bytes", "path", "image", "image_url", "url") if key in value]
        if not keys:
            raise Unusable(f"{quoted(cell_text(value))} is no image. Give a path, or an object with 'bytes' or 'path'.")
        return images_in(next((value[key] for key in keys if value[key]), None), folder)
    if isinstance(value, bytes):
        return [_checked(value, "its image")]
    text = cell_text(value)
    if start := _BASE64.match(text):
        try:
            decoded = base64.b64decode(text[start.end() :])
        except ValueError:
            raise Unusable("its image is not whole base64. Encode it again, or give a file's path.") from None
        return [_checked(decoded, "its image")]
    names = [text] if text and _located(text, folder) else _BETWEEN_PATHS.sub("\\1\n", text).splitlines()
    return [_read(name, folder) for name in names]


def _located(name: str, folder: Path) -> Path | None:
    """Find the file, also if Windows wrote its path or macOS spelt its accents."""
    plain = name.strip('"').replace("\\", "/")
    if plain.startswith("file://"):
        plain = re.sub(r"^/(?=[A-Za-z]:)", "", unquote(plain.removeprefix("file://")))
    for spelling in dict.fromkeys([name, plain, *(unicodedata.normalize(form, plain) for form in ("NFC", "NFD"))]):
        try:
            if (path := folder / Path(spelling).expanduser()).is_file():
                return path
        except (OSError, RuntimeError):
            continue
    return None


def _read(name: str, folder: Path) -> bytes:
    if _ADDRESS.match(name):
        raise Unusable(
            f"its image {quoted(name)} is an address, and none is fetched. Download it and give its path, "
            "or rename the column if the model is not to see it."
        )
    path, what = _located(name, folder), f"its image {quoted(name, 200)}"
    if path is None:
        raise Unusable(f"{what} is no file. Fix the path, which starts at {folder.resolve()} unless it is absolute.")
    try:
        with path.open("rb") as file:
            return _checked(file.read(min(path.stat().st_size, MAX_BYTES + 1)), what)
    except OSError as error:
        raise Unusable(f"{what} cannot be read: {error.strerror}. Check its permissions.") from None


def _checked(image: bytes, what: str) -> bytes:
    """Decode the image once now, so that no run stops at it hours later."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    too_many = f"{what} has over {MAX_PIXELS:,} pixels. Scale it down."
    if len(image) > MAX_BYTES:
        raise Unusable(f"{what} is larger than {MAX_BYTES >> 20} MiB. Scale it down, or save it as JPEG.")
    if image.startswith(b"version https://git-lfs"):
        raise Unusable(f"{what} is only a Git LFS pointer. Fetch the file with `git lfs pull`.")
    try:
        with warnings.catch_warnings(action="ignore"):
            picture = Image.open(io.BytesIO(image), formats=_FORMATS)
            if picture.width * picture.height > MAX_PIXELS:
                raise Unusable(too_many)
            if max(picture.size) > MAX_ASPECT * min(picture.size):
                raise Unusable(f"{what} is over {MAX_ASPECT} times as long as it is wide. Crop or pad it.")
            picture.draft(None, (1, 1))  # A JPEG is then read to its end, but at an eighth of its size.
            upright = ImageOps.exif_transpose(picture)
            return _in_eight_bits(upright) if picture.mode[0] in "IF" else image
    except Unusable:
        raise
    except Image.DecompressionBombError:
        raise Unusable(too_many) from None
    except UnidentifiedImageError:
        raise Unusable(f"{what} is no PNG, JPEG, WebP, GIF, BMP or TIFF file. Save it as one of those.") from None
    except Exception as error:  # Pillow's decoders raise many kinds of error.
        raise Unusable(f"{what} is damaged ({brief(error)}). Copy or save it again.") from None


def _in_eight_bits(picture: "Image") -> bytes:
    """Stretch a deeper greyscale image over 8 bits. Pillow would clip it, nearly all to white."""
    from PIL import Image

    values = np.nan_to_num(np.asarray(picture, np.float32))
    values -= values.min()
    file = io.BytesIO()
    Image.fromarray((values * (255 / (values.max() or 1))).round().astype(np.uint8)).save(file, "PNG")
    return file.getvalue()
