"""A checkpoint holds only what trained. Its base is the model with which the run began, and holds the rest."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from stridewise.core.protocols import POLICY
from stridewise.runs.manifest import revision_key

_CARRIED = ("lora", "lora_alpha", "lora_targets", "image_size", "chat_template")


@dataclass(frozen=True)
class Base:
    """A checkpoint's stamp stores these fields."""

    model: str
    revision: str
    settings: Mapping[str, Any]
    """These settings of the run say how the weights fit the base, and how the model is prompted."""

    @classmethod
    def recorded(cls, manifest: Mapping[str, Any], model: str = POLICY, name: str | None = None) -> Self:
        """Return the base of one of a run's models. `name` is given if that is not the policy's."""
        settings = manifest["settings"]
        carried = {key: settings[key] for key in _CARRIED}
        return cls(name or settings["model"], manifest[revision_key(model)], carried)
