"""Keep thumbnails of the problems' images for the report. Each is named by its content, and so is stored once."""

import hashlib
from pathlib import Path

from stridewise.utils import files
from stridewise.utils.images import upright

LONGEST_SIDE = 384


def image_name(image: bytes) -> str:
    return f"{hashlib.sha256(image).hexdigest()[:24]}.jpg"


def keep_thumbnail(folder: Path, image: bytes) -> None:
    if (file := folder / image_name(image)).exists():
        return
    picture = upright(image)
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    with files.atomic_write(file) as scratch:
        picture.save(scratch, "JPEG")
