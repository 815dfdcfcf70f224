"""Find a model and read its small files, so that a wrong name or a bad prompt is found before the weights load."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file, logging

from stridewise.engine.model.image_processor import FAMILIES
from stridewise.engine.model.tokenizer import HfTokenizer
from stridewise.engine.settings import ModelSettings
from stridewise.utils.errors import InputError, brief
from stridewise.utils.text import read_text


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """Disable the progress bars of transformers, which draws them even into a log."""
    enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            logging.enable_progress_bar()


def _template_in(name: str) -> str | None:
    if name.lower() == "none":
        return None
    template = read_text(Path(name).expanduser())
    if "messages" not in template or not re.search(r"\{[{%]", template) or re.match(r'\s*\{\s*"', template):
        raise InputError(f"{name} is no chat template. Give a Jinja file that renders `messages`, or none.")
    return template


class ModelSource:
    def __init__(self, settings: ModelSettings, commit: str | None = None) -> None:
        """`commit` pins a hub model to the version with which a run began."""
        self.name, path = settings.model, Path(settings.model)
        if path.is_dir() and not (path / "config.json").is_file():
            inner = f" Did you mean {path / 'model'}?" if (path / "model").is_dir() else ""
            raise InputError(f"{path} is not a model: it has no config.json.{inner}")
        if not path.is_dir() and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.name):
            raise InputError(f"The model {self.name} is no folder. Check the path, or give a Hugging Face id.")
        with self._reading():
            wanted = None if path.is_dir() else commit or settings.revision
            folder = Path(cached_file(self.name, "config.json", revision=wanted)).parent
            self.commit = None if path.is_dir() else folder.name
            self._where = {"revision": wanted, "trust_remote_code": False}
            self.config = AutoConfig.from_pretrained(self.name, **self._where)
            tokenizer = AutoTokenizer.from_pretrained(self.name, **self._where)
        if not tokenizer.encode("a 1", add_special_tokens=False):
            raise InputError(f"The model {self.name} has no tokenizer. Save one beside it with save_pretrained.")
        self.image_processor = None
        if family := FAMILIES.get(self.config.model_type):
            with self._reading():
                self.image_processor = family(self.name, self._where, self.config, tokenizer, settings.image_size)
            tokenizer.chat_template = self.image_processor.template or tokenizer.chat_template
        self.template_hash = None
        if settings.chat_template != "auto":
            tokenizer.chat_template = _template_in(settings.chat_template)
            self.template_hash = hashlib.sha256((tokenizer.chat_template or "").encode()).hexdigest()
        generation = None
        with suppress(OSError):
            generation = GenerationConfig.from_pretrained(self.name, revision=wanted)
        self.tokenizer = HfTokenizer(
            tokenizer, self.config, generation, settings.chat_template_kwargs, self.image_processor, settings.stop
        )

    @property
    def revision(self) -> str:
        """A commit, or a hash of a folder's weights, distinguishes this model from another of the same name."""
        if self.commit:
            return self.commit
        digest = hashlib.sha256()
        for file in sorted(file for file in Path(self.name).iterdir() if file.suffix in (".safetensors", ".bin")):
            size = file.stat().st_size
            with file.open("rb") as stream:
                for block in range(256):  # Only evenly spread blocks are read, so a large model costs no more time.
                    stream.seek(size * block // 256)
                    digest.update(stream.read(16384))
        return f"sha256:{digest.hexdigest()}"

    def load(self, dtype: torch.dtype, **options: Any) -> Any:
        kind = AutoModelForImageTextToText if self.image_processor else AutoModelForCausalLM
        with self._reading(), no_progress_bars():
            return kind.from_pretrained(self.name, dtype=dtype, **self._where, **options)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(
                f"The model {self.name} cannot be loaded: {brief(error)}\n"
                "Give --model a folder that save_pretrained wrote, or the Hugging Face id of a causal language model."
            ) from None
