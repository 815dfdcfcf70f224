"""Small copies of the problems' images, for the report. Each is named by its content, and so is kept once."""

import hashlib
import io
from pathlib import Path

from stridewise.runs import files

LONGEST_SIDE = 384


def image_name(image: bytes) -> str:
    return f"{hashlib.sha256(image).hexdigest()[:24]}.jpg"


def keep_thumbnail(folder: Path, image: bytes) -> None:
    from PIL import Image, ImageOps

    if (file := folder / image_name(image)).exists():
        return
    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(image))).convert("RGBA")
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    with files.whole(file) as scratch:
        Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB").save(scratch, "JPEG")
