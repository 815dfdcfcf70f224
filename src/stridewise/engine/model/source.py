"""Find a model and read its small files, so that a wrong name or a bad prompt is found before the weights load."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file, logging

from stridewise.core.ranks import ALONE, Ranks
from stridewise.engine.bitsandbytes_extra import bitsandbytes
from stridewise.engine.learner.checkpoint import common_name, stored_names
from stridewise.engine.model.deferred import DeferredModel, restore_precision
from stridewise.engine.model.image_processor import FAMILIES, ImageProcessor
from stridewise.engine.model.quantization import adopt_4_bit_layers, quantize, stored_in_4_bits
from stridewise.engine.model.tokenizer import HfTokenizer
from stridewise.engine.model.trained import LOCAL, base_settings, find_trained, sampled_hash, weights_damage
from stridewise.engine.model.vision import has_tower, tower_modules
from stridewise.engine.settings import ModelSettings, is_jinja
from stridewise.runs.bases import Base
from stridewise.runs.folder import STAMP
from stridewise.utils import console
from stridewise.utils.errors import InputError, brief, quoted
from stridewise.utils.text import read_text

PROCESSOR_TEMPLATE = "chat_template.json"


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


def _template_in(setting: str) -> str | None:
    if setting.lower() == "none":
        return None
    template = setting if is_jinja(setting) else read_text(Path(setting).expanduser())
    if "messages" not in template or not is_jinja(template) or re.match(r'\s*\{\s*"', template):
        name = quoted(setting) if is_jinja(setting) else setting
        raise InputError(f"{name} is no chat template. Give Jinja that renders `messages`, its file, or none.")
    return template


class ModelSource:
    commit: str | None
    template_hash: str | None
    config: Any
    tokenizer: HfTokenizer
    image_processor: ImageProcessor | None
    quantized = False
    """Whether `load` gives linear layers in 4 bits. A checkpoint or an adapter is merged into a dequantized base."""
    unexpected: Sequence[str] = ()
    """After `load`, these are the stored weights that the model's class does not know."""
    missing: Sequence[str] = ()
    """After `load`, these are the weights that were not stored. Nothing reads them, or a checkpoint replaces them."""
    stored: Collection[str] = ()
    """After `continue_from`, these are the names of that checkpoint's weights."""

    def __init__(
        self, settings: ModelSettings, commit: str | None = None, tokenizer_of: tuple[str, str | None] | None = None
    ) -> None:
        """`commit` holds a hub model to the revision with which a run began. An adapter may bring its own tokenizer."""
        self.name = settings.model
        commit, _, base_commit = (commit or "").partition("+")
        self._trained, self._verified = find_trained(self.name, commit or settings.revision), False
        self.base: ModelSource | None = None
        """A checkpoint or an adapter is applied to this model."""
        if trained := self._trained:
            if settings.quantize:
                raise InputError(
                    f"{self.name} is a checkpoint or an adapter, and quantizing it would round its update away. Leave "
                    "quantize out, and it is loaded as it was trained. To go on with a 4-bit run, fork it with --from."
                )
            base = base_source(trained.base, self.name, settings, base_commit, tokenizer_of or trained.tokenizer)
            self.base, self.commit, self.template_hash = base, trained.commit, base.template_hash
            self.config, self.tokenizer, self.image_processor = base.config, base.tokenizer, base.image_processor
        else:
            self._read(settings, commit, tokenizer_of)

    def _read(self, settings: ModelSettings, commit: str, tokenizer_of: tuple[str, str | None] | None) -> None:
        path = Path(self.name)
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
            self._stored_in_4_bits = stored_in_4_bits(self.config, self.name)
            name, revision = tokenizer_of or (self.name, wanted)
            tokenizer = AutoTokenizer.from_pretrained(name, config=self.config, **self._where | {"revision": revision})
        if not tokenizer.encode("a 1", add_special_tokens=False):
            raise InputError(f"The model {self.name} has no tokenizer. Save one beside it with save_pretrained.")
        self.quantized = self._stored_in_4_bits or bool(settings.quantize)
        if self.quantized:
            bitsandbytes()  # Without it, the command stops here.
        if settings.quantize and (path / STAMP).is_file():
            console.warn(f"{self.name} is an export, and rounding it to 4 bits may undo much of what it has learnt.")
        self.image_processor = None
        if family := FAMILIES.get(self.config.model_type):
            with self._reading():
                self.image_processor = family(self.name, self._where, self.config, tokenizer, settings.image_size)
            tokenizer.chat_template = self.image_processor.template or tokenizer.chat_template
        elif self.has_tower and not tokenizer.chat_template:
            with self._reading():
                legacy = self.file(PROCESSOR_TEMPLATE)
                tokenizer.chat_template = legacy and json.loads(legacy.read_bytes())["chat_template"]
        self.template_hash = None
        if settings.chat_template != "auto":
            tokenizer.chat_template = _template_in(settings.chat_template)
            self.template_hash = hashlib.sha256((tokenizer.chat_template or "").encode()).hexdigest()
        generation = None
        with suppress(OSError):
            generation = GenerationConfig.from_pretrained(self.name, revision=wanted)
        self.tokenizer = HfTokenizer(
            tokenizer,
            self.config,
            generation,
            settings.chat_template_kwargs,
            self.image_processor,
            settings.stop,
            today=settings.template_date,
        )

    @property
    def has_tower(self) -> bool:
        """A model with a vision tower is loaded whole. Without an `image_processor`, it reads only text."""
        return bool(self.image_processor) or has_tower(self.config)

    def file(self, name: str) -> Path | None:
        """Return one of the model's own files, or its base's, if it has that file."""
        if self.base:
            return self.base.file(name)
        found = cached_file(self.name, name, revision=self.commit, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    @property
    def revision(self) -> str:
        """A commit, or a hash of a folder's weights, distinguishes this model from another of the same name."""
        if self._trained and self.base:
            return f"{self._trained.revision}+{self.base.revision}"
        return self.commit or sampled_hash(f for f in Path(self.name).iterdir() if f.suffix in (".safetensors", ".bin"))

    def verify(self, ranks: Ranks = ALONE) -> None:
        """Check the weights against their checksums, if they have any. Only the first rank does, and only once."""
        if self.base:
            self.base.verify(ranks)
        check = self._trained.damage if self._trained else lambda: weights_damage(Path(self.name))
        if not self._verified and (damage := ranks.lead(check)):
            raise InputError(f"{damage}. Restore it from a copy. If you changed it yourself, remove checksums.json.")
        self._verified = True

    def continue_from(self, checkpoint: Path) -> None:
        """Note that the weights in this folder of a checkpoint will be loaded into the model."""
        self.stored = stored_names(checkpoint)

    def load(self, dtype: torch.dtype, **options: Any) -> Any:
        if self.base:  # A model makes some of its buffers in the dtype in which it is loaded.
            return _cast(self.load_deferred(as_stored=False, **options).whole(), dtype)
        self.verify()
        if self._stored_in_4_bits:
            module = self._from_pretrained(dtype, device_map="cpu", **options)
            adopt_4_bit_layers(module, dtype)
            return module
        if not self.quantized:
            return self._from_pretrained(dtype, **options)
        # The stored values are what is rounded, so that the result does not depend on `dtype`.
        module = self._from_pretrained(dtype, **options) if dtype == torch.float32 else self._as_stored(**options)
        quantize(module, dtype)
        return _cast(module, dtype)

    def load_deferred(self, as_stored: bool = True, **options: Any) -> DeferredModel:
        """Load the model with no weight rounded. Its base is held as its files store it, or else in float32."""
        self.verify()
        if self._trained and self.base:
            self.base.stored = [*self.stored, *self._trained.names]
            with self._reading():
                model = self.base.load_deferred(as_stored, **options)
                self._trained.apply_to(model, self.has_tower)
            self.unexpected, self.missing = self.base.unexpected, self.base.missing
            return model
        if self._stored_in_4_bits or not as_stored:
            return DeferredModel(self.load(torch.float32, **options))
        module = self._as_stored(**options)
        if self.quantized:
            quantize(module, torch.float32)
        return DeferredModel(module)

    def _as_stored(self, **options: Any) -> Any:
        """Load the weights in the dtype of their files, which are then mapped into memory and not copied."""
        module = self._from_pretrained("auto", **options)
        config = self.file("config.json")
        if module.config.dtype == torch.float32 or (config and restore_precision(module, config.parent)):
            return module
        del module
        return self._from_pretrained(torch.float32, **options)

    def _from_pretrained(self, dtype: torch.dtype | str, **options: Any) -> Any:
        kind = AutoModelForImageTextToText if self.has_tower else AutoModelForCausalLM
        with self._reading(), no_progress_bars():
            try:
                module, report = kind.from_pretrained(
                    self.name,
                    dtype=dtype,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,
                    **self._where,
                    **options,
                )
            except RuntimeError as error:
                if "conversion of the weights" not in str(error):
                    raise
                raise InputError(
                    f"The stored weights of {self.name} cannot be joined as its architecture needs, as when part of an "
                    "expert is missing, so some would be initialised at random. Save or download the whole model again."
                ) from None
        self.unexpected, self.missing = sorted(report["unexpected_keys"]), sorted(report["missing_keys"])
        self._refuse_random_weights(module, sorted(report["mismatched_keys"]))
        return module

    def _refuse_random_weights(self, module: Any, mismatched: Sequence[tuple[str, Any, Any]]) -> None:
        """transformers initialises each weight that the files lack, or have in another shape, at random."""
        if mismatched:
            name, found, wanted = mismatched[0]
            raise InputError(
                f"The model {self.name} stores {len(mismatched)} of its weights in another shape than its config.json "
                f"gives, so they would be initialised at random: {name} is {list(found)}, and not {list(wanted)}. "
                "Put back the config.json that belongs to these weights."
            )
        unread_tower = tower_modules(module) if self.has_tower and not self.image_processor else ()
        unread = tuple(f"{name}." for name, _ in unread_tower)
        replaced = set(map(common_name, self.stored))
        tied = getattr(module, "all_tied_weights_keys", {})
        replaced |= {common_name(name) for name, first in tied.items() if common_name(first) in replaced}
        missing = [name for name in self.missing if not name.startswith(unread) and common_name(name) not in replaced]
        if missing:
            unknown = f" Its files have other names, such as {self.unexpected[0]}." if self.unexpected else ""
            raise InputError(
                f"The model {self.name} lacks {len(missing)} of the weights of a {type(module).__name__}, such as "
                f"{missing[0]}, so they would be initialised at random.{unknown} Save the whole model with "
                "save_pretrained, without a wrapper such as torch.compile's or DDP's, and check its config.json."
            )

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


def _cast(module: Any, dtype: torch.dtype) -> Any:
    for weight in module.parameters():  # Buffers, such as rotary frequencies, keep their precision.
        weight.data = weight.data.to(dtype)
    return module


def base_source(
    base: Base,
    user: str,
    settings: ModelSettings,
    commit: str = "",
    tokenizer_of: tuple[str, str | None] | None = None,
    replaced: bool = False,
) -> ModelSource:
    """Find the base of `user`, which must be as it was unless all its weights are `replaced`."""
    try:
        if base.revision.startswith(LOCAL) and not Path(base.model).is_dir():
            raise InputError("That folder is gone. Put it back.")
        source = ModelSource(base_settings(base, settings), commit or base.revision, tokenizer_of)
    except InputError as error:
        raise InputError(f"{user} needs its base model, {base.model}. {error}") from None
    if base.revision not in ("", source.revision) and not (replaced and not source.has_tower):
        raise InputError(
            f"{base.model} has changed since {user} was trained from it, so the two do not fit. Put it back."
        )
    return source
