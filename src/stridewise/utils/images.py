"""Holds the conventions for images that readers, models and reports share."""

import io
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

MARK = "<image>"
"""In a message, this marks where the next image goes. Images with no mark open the user's first message."""


def upright(image: bytes) -> "Image":
    """Return the image in RGB, rotated as its EXIF data says, and on white where it is transparent."""
    from PIL import Image, ImageOps

    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(image)))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
