"""From a record's value to the bytes of a sound image file. Nothing is ever fetched."""

import base64
import io
import re
import unicodedata
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy as np

from stridewise.tasks.data.fields import Unusable, nested
from stridewise.tasks.data.readers.cells import cell_text
from stridewise.utils.errors import brief, quoted

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES, MAX_PIXELS, MAX_ASPECT = 2**25, 2**26, 200

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_SUFFIX = r"\.(?:png|jpe?g|webp|gif|bmp|tiff?)"
_BETWEEN_PATHS = re.compile(rf"(?i)({_SUFFIX}\"?) *[\n|;,]\s*")
_BASE64 = re.compile(r"data:image/[\w.+-]+;base64,|(?=iVBORw0KGgo|/9j/[\w+/]{8}|R0lGOD|UklGR)")
_ADDRESS = re.compile(r"(?i)(?!file:)[a-z][a-z\d+.-]+://")


def is_image_name(value: Any) -> bool:
    return isinstance(value, str) and bool(re.search(rf"(?i){_SUFFIX}\s*$", value))


def images_in(value: Any, folder: Path) -> list[bytes]:
    """None, one or several: paths from `folder`, bytes, base64, or the objects in which `datasets` keeps them."""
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
    """The file, also if Windows wrote its path or macOS spelt its accents."""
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
        raise Unusable(f"{what} is no file. Mend the path, which starts at {folder.resolve()} unless it is absolute.")
    try:
        with path.open("rb") as file:
            return _checked(file.read(min(path.stat().st_size, MAX_BYTES + 1)), what)
    except OSError as error:
        raise Unusable(f"{what} cannot be read: {error.strerror}. Check its permissions.") from None


def _checked(image: bytes, what: str) -> bytes:
    """It is decoded once now, so that no run stops at it hours later."""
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
            picture.draft(None, (1, 1))  # a JPEG is then read to its end, but at an eighth of its size
            upright = ImageOps.exif_transpose(picture)
            return _in_eight_bits(upright) if picture.mode[0] in "IF" else image
    except Unusable:
        raise
    except Image.DecompressionBombError:
        raise Unusable(too_many) from None
    except UnidentifiedImageError:
        raise Unusable(f"{what} is no PNG, JPEG, WebP, GIF, BMP or TIFF file. Save it as one of those.") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise Unusable(f"{what} is damaged ({brief(error)}). Copy or save it again.") from None


def _in_eight_bits(picture: "Image") -> bytes:
    """Deeper greys are stretched from their darkest to their lightest. Pillow would clip them, nearly all to white."""
    from PIL import Image

    values = np.nan_to_num(np.asarray(picture, np.float32))
    values -= values.min()
    file = io.BytesIO()
    Image.fromarray((values * (255 / (values.max() or 1))).round().astype(np.uint8)).save(file, "PNG")
    return file.getvalue()
