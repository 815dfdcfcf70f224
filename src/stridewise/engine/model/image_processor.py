"""Turn an image into placeholders and pixels, as each family of vision-language models expects.

transformers' image processors make the pixels. Its full processors are not used: some need torchvision for their
videos, and all must resize an image before they can say how many tokens it takes.
"""

import io
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import ExifTags, Image
from transformers import AutoImageProcessor, ProcessorMixin

from stridewise.core.arrays import Tokens
from stridewise.utils.errors import InputError
from stridewise.utils.images import upright

TRAINED_SIZE = "stridewise_image_size"
"""An exported config keeps its run's `image_size` under this key, and that is then the default."""


class ImageProcessor(ABC):
    """Each family has a subclass."""

    inputs: ClassVar[tuple[str, ...]]
    """`get_image_features` takes these outputs of the image processor, in order."""

    def __init__(self, name: str, where: Mapping[str, Any], config: Any, tokenizer: Any, size: int | None) -> None:
        self._config, self.size = config, size or getattr(config, TRAINED_SIZE, None)
        try:
            self._processor = AutoImageProcessor.from_pretrained(name, backend="pil", **where)
        except ImportError:
            raise InputError(
                f"{name} is a vision model, which needs transformers 5.18 or torchvision. "
                'Run: python -m pip install "transformers>=5.18"'
            ) from None
        self._saved: dict[str, Any] = ProcessorMixin.get_processor_dict(name, revision=where["revision"])[0]
        self.template: str | None = self._saved.pop("chat_template", None)
        """The processor has its own chat template, since the tokenizer's may know nothing of images."""
        self.placeholder_id: int = config.image_token_id
        self.placeholder: str = tokenizer.convert_ids_to_tokens(self.placeholder_id)
        self._resize()

    @abstractmethod
    def text(self, image: bytes) -> str:
        """Return the text that replaces the chat template's single placeholder for this image."""

    def offsets(self, image: bytes) -> Tokens | None:
        """Return the placeholders' positions in time, height and width, or None if they are numbered like text."""
        return None

    def count(self, image: bytes) -> int:
        return self.text(image).count(self.placeholder)

    def pixels(self, image: bytes) -> list[Any]:
        made = self._processor([upright(image)], return_tensors="pt", input_data_format="channels_last")
        return [made[name] for name in self.inputs]

    def save(self, folder: Path) -> None:
        """Save a processor that treats images as this run did."""
        self._processor.save_pretrained(folder)
        saved = self._saved | {"image_processor": json.loads(self._processor.to_json_string())}
        (folder / "processor_config.json").write_text(json.dumps(saved, indent=2))

    def processor_settings(self) -> str:
        """Return, as JSON, the settings with which another program's processor treats images as this one does."""
        settings = json.loads(self._processor.to_json_string())
        return json.dumps({name: settings[name] for name in ("size", "do_image_splitting") if name in settings})

    @abstractmethod
    def _resize(self) -> None:
        """Set the processor to `size`."""


class TiledImageProcessor(ImageProcessor):
    """Idefics3 and SmolVLM see square tiles: the whole image in one, and if it is split, its parts in more."""

    inputs = ("pixel_values", "pixel_attention_mask")
    MOST_TILES = 6
    """A side has at most this many tiles, since there are no tokens for further rows and columns."""

    def text(self, image: bytes) -> str:
        _, rows, columns = self._processor.get_number_of_image_patches(*upright_size(image), {})
        tile, edge = self.placeholder * self._per_tile, "<fake_token_around_image>"
        lines = ["".join(f"{edge}<row_{r + 1}_col_{c + 1}>{tile}" for c in range(columns)) for r in range(rows)]
        whole = f"{edge}<global-img>{tile}{edge}"
        return "\n".join([*lines, "", whole]) if lines else whole

    def _resize(self) -> None:
        processor, tile = self._processor, self._processor.max_image_size["longest_edge"]
        size = self.size or tile
        # A smaller tile leaves the model nearly blind. Between multiples, the processor miscounts its own tiles.
        if size % tile or size > self.MOST_TILES * tile:
            raise InputError(
                f"This model cannot take image_size={size}. Give {tile} for one tile, "
                f"or a multiple up to {self.MOST_TILES * tile} for several."
            )
        processor.do_image_splitting, processor.size.longest_edge = size > tile, size
        step = self._config.vision_config.patch_size * self._config.scale_factor
        self._per_tile = self._saved["image_seq_len"] = (tile // step) ** 2


class GridImageProcessor(ImageProcessor):
    """Qwen2.5-VL sees a grid of patches in the image's own proportions, and knows each one's row and column."""

    inputs = ("pixel_values", "image_grid_thw")

    def text(self, image: bytes) -> str:
        rows, columns = self._grid(image)
        return self.placeholder * (rows * columns)

    def offsets(self, image: bytes) -> Tokens:
        return np.indices((1, *self._grid(image))).reshape(3, -1)

    def _grid(self, image: bytes) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        step, limits = self._processor.patch_size * self._processor.merge_size, self._processor.size
        height, width = smart_resize(*upright_size(image), step, limits.shortest_edge, limits.longest_edge)
        return height // step, width // step

    def _resize(self) -> None:
        if self.size:
            limits = self._processor.size  # Despite their names, these limits count pixels.
            limits.shortest_edge, limits.longest_edge = min(limits.shortest_edge, self.size**2), self.size**2


FAMILIES: Mapping[str, type[ImageProcessor]] = {
    "idefics3": TiledImageProcessor,
    "smolvlm": TiledImageProcessor,
    "qwen2_5_vl": GridImageProcessor,
}
"""The keys are model types. A test compares each family with its own processor and a plain forward pass."""


@lru_cache(maxsize=256)  # Every probe asks for the size, and a PNG must be decoded to find its EXIF.
def upright_size(image: bytes) -> tuple[int, int]:
    """Return the height and width of `upright(image)`."""
    picture = Image.open(io.BytesIO(image))
    turned = picture.format != "TIFF" and picture.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return picture.size if turned else (picture.height, picture.width)
